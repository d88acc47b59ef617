"""A family's inputs, raw and processed. `media` has the other input types: video and image features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Raster:
    """A piece of a scene."""

    values: Any
    """An array of reflectance: (bands, frames, height, width)."""
    dates: Sequence[tuple[int, int]] | None = None
    """Each frame's year and day of the year."""
    location: tuple[float, float] | None = None
    """Latitude and longitude."""


@dataclass(eq=False)
class Visual:
    """One item's images, on their way through a family."""

    pixels: Mapping[str, Any] = field(default_factory=dict)
    """The vision tower's input."""
    layout: Mapping[str, Any] = field(default_factory=dict)
    """What `prompt` must know about the images, as plain JSON data."""
    features: "Tensor | None" = None
    """The tower's output, (positions, width), once `encode` has run."""


@dataclass(eq=False)
class Prompt:
    ids: list[int]
    """One id for every position, those of the images included."""
    visual: Visual
    text: str = ""
    """The marked-up text, for a family that needs it again."""
    awaited_marker: str = ""
    """Where the prompt ends inside the model's reasoning: the text that will close that."""

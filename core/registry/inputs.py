"""The types of input that mmtool defines, and what images become inside a family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """What a model's vision tower and projector made of an item's images."""

    values: Any
    """A tensor or array: (positions, width) or (images, positions, width)."""
    layout: Mapping[str, Any] | None = None
    """The features table's `layout`. Needed only where the number of positions varies with the image."""
    width: int | None = None
    height: int | None = None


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

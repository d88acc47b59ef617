"""Image features, as an input in place of pixels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """The output of a model's vision tower and projector for an item's images."""

    values: Any
    """A tensor or array: (positions, width) or (images, positions, width)."""
    layout: Mapping[str, Any] | None = None
    """The features table's `layout`. Needed only where the number of positions varies with the image."""
    width: int | None = None
    height: int | None = None

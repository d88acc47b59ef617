"""The inputs for deciding a scene's scale and offset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.band_names import VISIBLE
from mmtool.core.rasters.scene import Scene


@dataclass(frozen=True)
class Evidence:
    scene: Scene
    """The scene, with the model's bands already chosen."""
    path: str
    names: Sequence[str]
    """The common names of the chosen bands."""
    sample: NDArray[Any]
    """Raw values, as (chosen bands, pixels)."""
    cirrus: Callable[[], NDArray[Any] | None]
    """Reads a sample of the cirrus band, or returns None if the scene has none."""

    @property
    def is_visible(self) -> NDArray[np.bool_]:
        return np.isin(self.names, VISIBLE)

"""What a scene's scale and offset are decided from."""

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
    """With the model's bands chosen."""
    path: str
    names: Sequence[str]
    """The common names of those bands."""
    sample: NDArray[Any]
    """(those bands, pixels)."""
    cirrus: Callable[[], NDArray[Any] | None]
    """Reads a sample of that band, where the scene has it."""

    @property
    def is_visible(self) -> NDArray[np.bool_]:
        return np.isin(self.names, VISIBLE)

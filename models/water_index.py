"""The standard water indices: (green - infrared) / (green + infrared), with water where that is above 0."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.segment_family import PixelRule


class WaterIndex(PixelRule):
    presets: ClassVar[Mapping[str, str | Mapping[str, Any]]] = {
        "mndwi": {"model_type": "water_index", "infrared": "SWIR_1"},
        "ndwi": {"model_type": "water_index", "infrared": "NIR_BROAD"},
    }
    class_names = ("no water", "water")
    is_index = True

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "water_index"

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        super().__init__(checkpoint, trained_with)
        self.bands = ("GREEN", checkpoint.config["infrared"])

    def logits(self, bands: NDArray[np.float32]) -> NDArray[np.float32]:
        green, infrared = bands
        # Over dark water, surface reflectance can be below 0. A negative sum would turn the sign over.
        with np.errstate(invalid="ignore"):
            index = np.nan_to_num((green - infrared) / (np.abs(green) + np.abs(infrared)), copy=False)
        return np.stack([np.zeros_like(index), index])

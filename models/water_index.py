"""The standard water indices: (green - infrared) / (green + infrared), with water where that is above 0."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mmtool.core.compute.runtime import Runtime
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.segment_family import SegmentFamily, TileInput


class WaterIndex(SegmentFamily):
    presets: ClassVar[Mapping[str, str | Mapping[str, Any]]] = {
        "mndwi": {"model_type": "water_index", "infrared": "SWIR_1"},
        "ndwi": {"model_type": "water_index", "infrared": "NIR_BROAD"},
    }
    class_names = ("no water", "water")
    per_pixel = True
    is_index = True

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "water_index"

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        super().__init__(checkpoint, trained_with)
        self.bands = ("GREEN", checkpoint.config["infrared"])

    def load(self, runtime: Runtime) -> None:
        """There are no weights, and the arithmetic is quicker than a copy to any device."""

    def predict(self, tiles: Sequence[TileInput]) -> Tensor:
        green, infrared = torch.stack([tile.pixels[:, 0] for tile in tiles], dim=1)
        # Over dark water, surface reflectance can be below 0. A negative sum would turn the sign over.
        index = ((green - infrared) / (green.abs() + infrared.abs())).nan_to_num_(0)
        return torch.stack([torch.zeros_like(index), index], dim=1)

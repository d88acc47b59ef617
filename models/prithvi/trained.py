"""What every model trained with TerraTorch shares: its task, bands, classes and normalisation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import MmtoolError, describe
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.rasters.band_names import OPTICAL
from mmtool.core.rasters.reflectance import LEAST_LANDSAT_COUNT
from mmtool.core.registry.segment_family import SegmentFamily, TileInput
from mmtool.models.prithvi.config import TaskConfig


class TerraTorchTrained(SegmentFamily):
    runtime: Runtime

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return TaskConfig.parse(config) is not None

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        super().__init__(checkpoint, trained_with)
        self.config = config = _with_data_section(checkpoint)
        if config.task != "SemanticSegmentationTask":
            raise MmtoolError(
                f"{checkpoint.name} is a {config.task}. `mmtool segment` runs semantic segmentation only."
            )
        try:
            self.bands, self.layout, self.frames = config.bands, config.file_bands, config.frames
            self.class_names = config.class_names
            means, stds = config.statistics(checkpoint.name)
            scale = float(config.data.get("constant_scale") or 1)
        except (KeyError, TypeError, ValueError) as error:
            raise MmtoolError(f"The config of {checkpoint.name} lacks or misstates {describe(error)}.") from error
        is_before_1_2 = trained_with is not None and trained_with < (1, 2)
        self.band_major = bool(config.data.get("temporal_channel_major", is_before_1_2))
        self.trained_with_coords = bool(config.data.get("use_metadata"))
        # The means show the scale of the training data. Means between 1.5 and 300 are 8-bit images, not reflectance.
        typical = max(means) or (max(stds) if max(stds) > 300 else 0)  # a transform may only divide by 10000
        unit = 1 if 0 < typical <= 1.5 else 10000 if typical > 300 else None
        if unit is None or not set(self.bands) <= OPTICAL:
            unit, self.raw_scale = 1, scale
        elif not any(math.isclose(unit / scale, in_files) for in_files in (1, 10000)):  # such as 8 bits over 255
            self.raw_scale = scale / unit
        elif min(means) / unit > LEAST_LANDSAT_COUNT / 10000:
            self.raw_scale, self.least_value = scale / unit, 0.5
        self.means, self.stds = [mean / unit for mean in means], [std / unit for std in stds]

    def batched(self, tiles: Sequence[TileInput]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Pixels, dates and locations on the device."""
        dates = [tile.dates for tile in tiles if tile.dates is not None]
        locations = [tile.location for tile in tiles if tile.location is not None]
        return (
            self.runtime.send(torch.stack([tile.pixels for tile in tiles])).to(self.runtime.dtype),
            self.runtime.send(torch.stack(dates)) if dates else None,
            self.runtime.send(torch.stack(locations)) if locations else None,
        )


def _with_data_section(checkpoint: Checkpoint) -> TaskConfig:
    """The hub's config.json may leave out the data section that the YAML beside it has."""
    config = TaskConfig.parse(checkpoint.config)
    assert config is not None
    for other in map(TaskConfig.parse, [] if config.data else checkpoint.yaml_configs()):
        if other and other.data:
            return replace(config, data=other.data, is_flood=other.is_flood)
    return config

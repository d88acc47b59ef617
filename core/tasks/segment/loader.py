"""Loading a segmentation model within the memory budget."""

import logging
from dataclasses import dataclass

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import Budget
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.rasters.reflectance import LARGEST_REFLECTANCE
from mmtool.core.registry.registry import registry
from mmtool.core.registry.resolving import ResolvedModel
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.tasks.segment.memory import REMEDY, segment_memory
from mmtool.core.tasks.segment.options import NODATA, SegmentOptions
from mmtool.core.tasks.segment.predicting import Predictor
from mmtool.core.tasks.segment.results import SceneResults
from mmtool.core.tasks.segment.settings import SegmentSettings
from mmtool.core.tasks.segment.worker import SegmentWorker

log = logging.getLogger(__name__)


def segment_family(checkpoint: Checkpoint, options: SegmentOptions) -> SegmentFamily:
    """Not yet loaded, and checked against the options."""
    family = registry.family_for(checkpoint, SegmentFamily)(checkpoint, options.trained_with)  # type: ignore[type-abstract]
    family.tile = options.tile
    require(len(family.class_names) <= NODATA, f"A mask holds at most {NODATA} classes.")
    require(family.takes_coords or not options.coords, f"--coords: {checkpoint.name} takes no time or location.")
    if family.raw_scale is None:
        require((options.scale or 1) <= 100, "--scale multiplies the values. For 0..10000, write --scale 0.0001.")
        require(
            (options.offset or 0) <= LARGEST_REFLECTANCE,
            "--offset is added to the values. To remove Sentinel-2's offset, write --offset -1000 or -0.1.",
        )
    if options.bands and options.bands[0].isdecimal():
        require(
            len(options.bands) in (len(family.bands), len(family.bands) * family.frames),
            f"--bands has {len(options.bands)} numbers, and the model needs {', '.join(family.bands)}.",
        )
    return family


@dataclass(frozen=True)
class SegmentLoader:
    settings: SegmentSettings
    model: ResolvedModel[SegmentFamily]
    hardware: Hardware
    mask_key: str
    """A digest of all that changes a mask."""

    def __call__(self) -> SegmentWorker:
        settings, checkpoint = self.settings, self.model.checkpoint
        runtime, family = self.hardware.runtime(self.model.precision), segment_family(checkpoint, settings.options)
        budget, weights = Budget.of(self.hardware, runtime.backend), family.weight_bytes(runtime)
        budget.check_weights(weights, "a smaller model or a lower --precision")
        memory = segment_memory(family, runtime, budget.used + weights.resident)
        batch = budget.batch(memory, self.hardware.batch_size, runtime.backend.limits.tiles, REMEDY)
        settings.outputs.create_folder()
        if not family.per_pixel:
            log.info("Loading %s (%s on %s).", checkpoint.name, runtime.precision, runtime.device)
        family.load(runtime)
        results = SceneResults(
            family, settings.outputs, self.mask_key, settings.options.bands, settings.labels, settings.polygons
        )
        return SegmentWorker(family, settings.options, results, Predictor(family, runtime.backend, batch))

"""Loading a segmentation model within the memory budget."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import MIB, SLACK, Budget, MemoryModel
from mmtool.core.errors import flag_of, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.rasters.gdal import CACHE_BYTES
from mmtool.core.rasters.reflectance import LARGEST_REFLECTANCE
from mmtool.core.registry.precision import ResolvedModel
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import PhotoFamily, PixelRule, SceneReader, Segmenter, SegmentFamily
from mmtool.core.run.task import Worker
from mmtool.core.tasks.segment.extras import Extras
from mmtool.core.tasks.segment.options import NODATA, SegmentOptions
from mmtool.core.tasks.segment.reading import READ_BYTES
from mmtool.core.tasks.segment.settings import SegmentSettings
from mmtool.core.tasks.segment.worker import PhotoWorker, Predictor, RulePredictor, SegmentWorker
from mmtool.core.tasks.segment.writing import SceneResults

if TYPE_CHECKING:
    from mmtool.core.compute.runtime import Runtime

REMEDY = "a smaller --tile or a lower --precision"
LARGE_SCENE = (10980, 10980)
_MAX_RETAINED = 224 * MIB
"""The allocator retains the smaller blocks that a forward pass frees. A larger batch does not add to them."""


def segment_family(checkpoint: Checkpoint, settings: SegmentSettings) -> Segmenter:
    """The model's family, checked against the flags but not yet loaded."""
    family = registry.family_for(checkpoint, Segmenter)(checkpoint, settings.options.trained_with)  # type: ignore[type-abstract]
    require(len(family.class_names) <= NODATA, f"A mask holds at most {NODATA} classes.")
    if isinstance(family, SegmentFamily):
        family.tile = settings.options.tile
        _check_for_scenes(family, settings)
    else:
        _check_for_photos(checkpoint.name, settings)
    return family


def check_reading(family: SceneReader, options: SegmentOptions, name: str) -> None:
    require(family.takes_coords or not options.coords, f"--coords: {name} takes no time or location.")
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


def _check_for_scenes(family: SegmentFamily, settings: SegmentSettings) -> None:
    refinements, name, count = settings.refinements, family.checkpoint.name, len(family.class_names)
    check_reading(family, settings.options, name)
    combining = settings.combining
    for flag, is_given in {
        "--baseline": refinements.baseline,
        "--before": combining.has_before,
        "--combine max": combining.takes_largest,
    }.items():
        require(count == 2 or not is_given, f"{flag} needs a model of two classes, and {name} has {count}.")
    if refinements.threshold and family.reads_decibels:
        level = refinements.threshold.level
        require(level is None or -35 < level < -5, f"For {name}, --threshold is in decibels, such as -20.")
    elif refinements.threshold:
        refinements.threshold.bound(family.class_names, family.is_index)


def _check_for_photos(name: str, settings: SegmentSettings) -> None:
    usual, refinements = SegmentOptions().footer(), settings.refinements
    given = {
        **{flag: value != usual[flag] for flag, value in settings.options.footer().items()},
        **{flag: getattr(refinements, flag) for flag in ("cloud_mask", "aoi", "baseline", "threshold", "min_area")},
        "probabilities": settings.outputs.probabilities,
        "polygons": settings.polygons or settings.polygon_file,
        "zones": settings.zones,
    }
    require(not settings.combining.asked_by, f"{settings.combining.asked_by} is for scenes, and {name} is for photos.")
    for flag, value in given.items():
        require(not value, f"{flag_of(flag)} is for scenes, and {name} is a model for photos.")


@dataclass(frozen=True)
class SegmentLoader:
    settings: SegmentSettings
    model: ResolvedModel[Segmenter]
    hardware: Hardware
    mask_key: str
    """A digest of all that changes a mask."""

    def __call__(self) -> AbstractContextManager[Worker[Any]]:
        settings, checkpoint = self.settings, self.model.checkpoint
        family = segment_family(checkpoint, settings)
        if isinstance(family, PixelRule) and self.hardware.memory is None:  # a budget is kept through a back end
            settings.outputs.create_folder()
            return nullcontext(SegmentWorker(SceneResults(settings, family, self.mask_key), RulePredictor(family)))
        runtime = self.hardware.runtime(self.model.precision, self.model.kernels)
        budget, weights = Budget.of(self.hardware, runtime.backend), family.weight_bytes(runtime)
        budget.check_weights(weights, "a smaller model or a lower --precision")
        worker: Worker[Any]
        if isinstance(family, SegmentFamily):
            memory = segment_memory(family, runtime, budget.used + weights.resident)
            batch = budget.batch(memory, self.hardware.batch_size, runtime.backend.limits.tiles, REMEDY)
            worker = SegmentWorker(
                SceneResults(settings, family, self.mask_key), Predictor(family, runtime.backend, batch)
            )
        else:
            assert isinstance(family, PhotoFamily)
            worker = PhotoWorker(family, runtime.backend, Extras(settings, family), self.mask_key)
        settings.outputs.create_folder()
        if not family.per_pixel:
            self.model.announce(runtime)
        family.load(runtime)
        return nullcontext(worker)


def segment_memory(
    family: SegmentFamily, runtime: Runtime, resident: int, scene: tuple[int, int] = LARGE_SCENE
) -> MemoryModel:
    """`resident` is the process's bytes with the weights loaded. `scene` is the largest height and width."""
    tile = registry.process(family, [family.dummy_input()])
    classes, bands = len(family.class_names), len(family.bands) * family.frames
    per_tile = family.working_bytes(tile, runtime) + 3 * tile.pixels.nbytes + 12 * classes * family.tile**2
    if not runtime.backend.uses_host_memory:
        return MemoryModel(resident + SLACK, per_tile)
    height, width = scene
    reading = 2 * min(READ_BYTES, 4 * bands * family.tile * width) + min(CACHE_BYTES, 32 * height * width)
    overlaps = 4 * classes * family.tile * width if height > family.tile else 0
    return MemoryModel(resident + SLACK + min(2 * per_tile, _MAX_RETAINED) + reading + overlaps, per_tile)

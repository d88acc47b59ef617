"""Estimating the memory that segmentation needs."""

from mmtool.core.compute.memory import MIB, SLACK, MemoryModel
from mmtool.core.compute.runtime import Runtime
from mmtool.core.rasters.gdal import CACHE_BYTES
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.tasks.segment.reading import READ_BYTES

REMEDY = "a smaller --tile or a lower --precision"
LARGE_SCENE = (10980, 10980)
_MAX_RETAINED = 224 * MIB
"""The allocator retains the smaller blocks that a forward pass frees. A larger batch does not add to them."""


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

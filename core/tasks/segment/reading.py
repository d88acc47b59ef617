"""From an item to the tiles that a model sees. All that is decided about a scene is decided here, once."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.bands import BandMatch, BandNeeds, match_bands
from mmtool.core.rasters.dates import dates_of
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.reflectance import Scaling, sample_of, to_reflectance
from mmtool.core.rasters.scene import Pixels, Scene
from mmtool.core.rasters.tiling import Tile, Tiling
from mmtool.core.registry.inputs import Raster
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.sources.deliveries import band_label
from mmtool.core.sources.items import Item
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.options import SegmentOptions
from mmtool.core.tasks.segment.outputs import rasters_of

READ_BYTES = 80 << 20
"""Tiles are read many at a time, because a file in strips is decoded over its whole width for each read."""
FAR_DEVIATIONS = 5


@dataclass(frozen=True)
class ScenePlan:
    item: Item
    grid: Grid
    tiling: Tiling
    bands: BandMatch
    scaling: Scaling
    dates: list[tuple[int, int]] | None
    located: bool
    """Whether the model gets each tile's latitude and longitude."""
    facts: Row
    """The columns that record these decisions."""


def open_scene(item: Item) -> Scene:
    return Scene(rasters_of(item), [band_label(path) for path in item.fields.get("files", [])])


def plan_scene(item: Item, family: SegmentFamily, options: SegmentOptions) -> ScenePlan:
    with gdal_settings(), closing(open_scene(item)) as scene:
        needs = BandNeeds(family.bands, family.frames, family.layout, family.band_major)
        bands = match_bands([band.description for band in scene.bands], item.name, needs, options.bands)
        scene.choose(bands.indexes)
        sample = sample_of(scene)
        scaling = _scaling(scene, sample, item, family, options)
        warnings = [*bands.warnings, *scaling.warnings, *_far_from_training(scaling.apply(sample), family)]
        coords = family.trained_with_coords if options.coords is None else options.coords
        dates = dates_of(scene, item.name, family.frames) if coords else None
        if coords and dates is None:
            warnings.append("no date is in the name or the tags, so the model gets none")
        if not scene.grid.is_placed:
            warnings.append("the scene has no place on the Earth, so it has no footprint, areas or location")
        names = [band.description or str(index + 1) for band, index in zip(scene.chosen, bands.indexes, strict=True)]
    grid = scene.grid
    overlap = options.overlap if options.overlap is not None else 0 if family.per_pixel else options.tile // 8
    facts = {
        "bands": names,
        "bands_from": bands.how,
        "scale": scaling.scale,
        "offset": scaling.offset,
        "scale_from": scaling.how,
        "warnings": warnings,
    }
    tiling = Tiling(grid.height, grid.width, options.tile, overlap)
    return ScenePlan(item, grid, tiling, bands, scaling, dates, coords and grid.is_placed, facts)


def _scaling(scene: Scene, sample: NDArray[Any], item: Item, family: SegmentFamily, options: SegmentOptions) -> Scaling:
    if family.raw_scale is None:
        ratios_only = family.means is None
        return to_reflectance(scene, sample, item.name, options.scale, options.offset, ratios_only=ratios_only)
    count, how = len(scene.chosen), "--scale" if options.scale else "the model's config"
    return Scaling([options.scale or family.raw_scale] * count, [options.offset or 0.0] * count, how)


def _far_from_training(sample: NDArray[np.float32], family: SegmentFamily) -> list[str]:
    if family.means is None or family.stds is None or sample.size == 0:
        return []
    means, stds = (np.tile(values, family.frames) for values in (family.means, family.stds))
    deviations = (np.median(sample, axis=1) - means) / stds
    worst = int(np.abs(deviations).argmax())
    advice = "check --bands, --scale and --offset"
    if abs(deviations[worst]) > FAR_DEVIATIONS:
        name = family.bands[worst % len(family.bands)]
        return [f"{name} is {deviations[worst]:+.0f} standard deviations from what the model was trained on; {advice}"]
    # Values that are far too small end up only two deviations away, all in one spot.
    if (np.abs(sample).max(axis=1) / stds).max() < 0.1:
        return [f"the values are far smaller than what the model was trained on; {advice}"]
    return []


def read_runs(plan: ScenePlan) -> Generator[tuple[list[Tile], Pixels]]:
    """Runs of tiles in one row, each with the pixels under it."""
    with closing(open_scene(plan.item)) as scene:
        scene.choose(plan.bands.indexes)
        tile_bytes = plan.tiling.rows.length * plan.tiling.columns.length * len(scene.chosen) * scene.dtype.itemsize
        for _, row in groupby(plan.tiling, key=lambda tile: tile.row):
            while run := list(islice(row, max(1, READ_BYTES // tile_bytes))):
                first, last = run[0], run[-1]
                yield run, scene.read(first.top, first.left, first.height, last.left + last.width - first.left)
    try:
        for part in plan.item.parts:
            part.check_unchanged()
    except OSError as error:
        raise ItemError("the file was removed during the run") from error


def raster_of(plan: ScenePlan, tile: Tile, pixels: Pixels, frames: int) -> tuple[Raster | None, NDArray[np.bool_]]:
    """The model's input, or None if the tile has no data, and which pixels are valid in every band."""
    valid = pixels.valid()
    whole = np.logical_and.reduce(valid)
    if not whole.any():
        return None, whole
    values = plan.scaling.apply(pixels.values)
    values[~valid] = 0  # as in training
    location = None
    if plan.located:
        lon, lat = plan.grid.lon_lat(np.array([tile.left + tile.width / 2]), np.array([tile.top + tile.height / 2]))
        location = (float(lat[0]), (float(lon[0]) + 180) % 360 - 180)
    return Raster(values.reshape(frames, -1, *whole.shape).swapaxes(0, 1), plan.dates, location), whole

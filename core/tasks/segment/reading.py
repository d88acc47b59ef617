"""From a planned scene to the tiles that a model sees."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby, islice

import numpy as np
import shapely
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.clouds import Clouds, Cover
from mmtool.core.rasters.grid import Box
from mmtool.core.rasters.placing import pixels_in
from mmtool.core.rasters.radar import read_decibels
from mmtool.core.rasters.scene import Pixels, Scene
from mmtool.core.rasters.tiling import Tile
from mmtool.core.registry.inputs import Raster
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.tasks.segment.planning import ScenePlan

READ_BYTES = 64 << 20
"""Tiles are read many at a time, because a file in strips is decoded over its whole width for each read."""


class View(IntEnum):
    """A pixel's visibility. Pixels with a value of `CLEAR` or higher get a class."""

    OUTSIDE = 0
    NO_DATA = 1
    CLOUD = 2
    SNOW = 3
    CLEAR = 4
    BRIGHT = 5


Views = NDArray[np.uint8]


@dataclass(frozen=True)
class Run:
    """Consecutive tiles of one row, with their pixels and cloud cover. Both are None outside the area of interest."""

    tiles: list[Tile]
    pixels: Pixels | None = None
    clouds: NDArray[np.uint8] | None = None
    filtered: NDArray[np.float32] | None = None
    """What the plan's filter makes of the pixels, if it has one."""


def open_scene(plan: ScenePlan) -> Scene:
    return Scene(acquisitions_of(plan.item), plan.grid)


def is_wanted(plan: ScenePlan, tile: Tile) -> bool:
    centres = shapely.box(tile.left + 0.5, tile.top + 0.5, tile.left + tile.width - 0.49, tile.top + tile.height - 0.49)
    return plan.area is None or bool(plan.area.intersects(centres))


def read_runs(plan: ScenePlan, start: int = 0) -> Generator[Run]:
    """Read the scene's tiles in runs, beginning at tile number `start`."""
    with closing(open_scene(plan)) as scene, closing(Clouds(plan.clouds, plan.grid)) as clouds:
        scene.choose(plan.indexes)
        tile_bytes = plan.tiling.rows.length * plan.tiling.columns.length * len(scene.chosen) * scene.dtype.itemsize
        rest = islice(plan.tiling, start, None)
        for (_, wanted), row in groupby(rest, key=lambda tile: (tile.row, is_wanted(plan, tile))):
            while tiles := list(islice(row, max(1, READ_BYTES // tile_bytes))):
                first, last = tiles[0], tiles[-1]
                box = Box(first.top, first.left, first.height, last.left + last.width - first.left)
                yield _read(plan, scene, clouds, tiles, box) if wanted else Run(tiles)
    check_unchanged(plan.item)


def _read(plan: ScenePlan, scene: Scene, clouds: Clouds, tiles: list[Tile], box: Box) -> Run:
    filtered = None
    if plan.filter:
        around = box.grown(plan.filter.margin)
        filtered = plan.filter.apply(read_decibels(scene, clouds, plan.scaling, around))[:, *box.slices_in(around)]
    return Run(tiles, scene.read(*box), clouds.read(box) if plan.clouds else None, filtered)


def check_unchanged(item: Item) -> None:
    try:
        for part in item.parts:
            part.check_unchanged()
    except OSError as error:
        raise ItemError("the file was removed during the run") from error


def raster_of(plan: ScenePlan, run: Run, tile: Tile, frames: int) -> tuple[Raster | None, Views]:
    """The model's input, or None if no pixel of the tile gets a class; and each pixel's `View`."""
    if run.pixels is None:
        return None, np.zeros((tile.height, tile.width), np.uint8)
    start = tile.left - run.tiles[0].left
    pixels = run.pixels.columns(start, tile.width)
    valid = pixels.valid(len(acquisitions_of(plan.item)))
    views = np.logical_and.reduce(valid) * np.uint8(View.CLEAR - View.NO_DATA) + np.uint8(View.NO_DATA)
    if run.clouds is not None:
        cover = run.clouds[:, start : start + tile.width]
        views[(cover == Cover.CLOUD) & (views == View.CLEAR)] = View.CLOUD
        views[(cover == Cover.SNOW) & (views == View.CLEAR)] = View.SNOW
        views[cover == Cover.FILL] = View.NO_DATA
    if plan.area is not None:
        views *= pixels_in(plan.area, tile.box)
    if not (is_clear := views == View.CLEAR).any():
        return None, views
    if run.filtered is None:
        values = plan.scaling.apply(pixels.values)
        values[~valid] = 0  # as in training
    else:
        values = run.filtered[:, :, start : start + tile.width]
    for bands, level in plan.cloud_levels:
        views[is_clear & np.logical_and.reduce([values[band] > level for band in bands])] = View.BRIGHT
    location = None
    if plan.located:
        lon, lat = plan.grid.lon_lat(np.array([tile.left + tile.width / 2]), np.array([tile.top + tile.height / 2]))
        location = (float(lat[0]), (float(lon[0]) + 180) % 360 - 180)
    return Raster(values.reshape(frames, -1, *views.shape).swapaxes(0, 1), plan.dates, location), views

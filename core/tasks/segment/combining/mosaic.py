"""One site's masks for one day, or for the whole period, as one mask on the site's grid."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import rasterio
import rasterio.warp
import shapely

from mmtool.core.compute.threads import usable_cores
from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.rasters.cog import CogWriter
from mmtool.core.rasters.gdal import gdal_reason, gdal_settings, open_raster
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.regions import Classes
from mmtool.core.storage.names import digest
from mmtool.core.tasks.segment.baseline import NEW, NOT_SEEN_BEFORE, RECEDED, USUAL
from mmtool.core.tasks.segment.combining.sites import Site, StoredMask
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.publishing import mask_writer, specks_in

T = TypeVar("T")

BLOCK_SIDE = 2048
_MOST_THREADS = 4
_MARK = "MMTOOL_MOSAIC_OF"

_CHANGE = np.full((256, 256), NODATA, np.uint8)
"""The class, by a pixel's class now and before."""
_CHANGE[:2, [0, 1, NODATA]] = [[0, RECEDED, 0], [NEW, USUAL, NOT_SEEN_BEFORE]]


@dataclass(frozen=True)
class Rules:
    class_names: tuple[str, ...]
    """Of the mosaic."""
    takes_largest: bool
    before: Sequence[StoredMask] | None
    min_area: float | None


class _Stack:
    """Masks that are read on one grid, as one."""

    def __init__(self, site: Site, grid: Grid, masks: Sequence[StoredMask], takes_largest: bool) -> None:
        self._grid, self._takes_largest = grid, takes_largest
        self.masks = sorted(masks, key=lambda mask: (mask.metres, str(mask.acquired), os.path.basename(mask.path)))
        self._outlines = shapely.STRtree(site.placed([mask.outline for mask in self.masks], grid))

    def touching(self, box: Box) -> list[StoredMask]:
        around = shapely.box(box.left, box.top, box.left + box.width, box.top + box.height)
        return [self.masks[number] for number in sorted(self._outlines.query(around, "intersects"))]

    def read(self, box: Box) -> Classes:
        """The first clear view of each pixel, or the highest class that any view gives it."""
        grid, combined = self._grid.cropped(box), np.full((box.height, box.width), NODATA, np.uint8)
        for mask in self.touching(box):
            if self._takes_largest:
                combined = np.maximum(combined + 1, _warped(mask.path, grid) + 1) - 1  # NODATA wraps to the lowest
            elif (is_unseen := combined == NODATA).any():
                np.copyto(combined, _warped(mask.path, grid), where=is_unseen)
        return combined


@dataclass(frozen=True, eq=False)
class Mosaic:
    site: Site
    day: str | None
    """As in 2024-01-31."""
    masks: Sequence[StoredMask]
    rules: Rules
    path: Path

    @cached_property
    def grid(self) -> Grid:
        return self.site.grid_around(self.masks)

    @cached_property
    def blocks(self) -> list[Box]:
        """Those that any scene touches."""
        return [box for box in self.grid.box.blocks(BLOCK_SIDE) if self._now.touching(box)]

    @cached_property
    def made_of(self) -> str:
        """A digest of all that decides its pixels. A mask's name has a hash of all that decides the mask's."""
        stacks = (self._now, self._before)
        names = [stack and [os.path.basename(mask.path) for mask in stack.masks] for stack in stacks]
        return digest(json.dumps([names, self.rules.takes_largest, self.grid.crs.to_proj4(), *self.grid.transform]))

    def write(self) -> None:
        if mark_of(self.path) == self.made_of:
            return
        tags, min_area = {_MARK: self.made_of, "DATE_ACQUIRED": self.day or ""}, self.rules.min_area
        with ExitStack() as stack:

            def writer(path: Path) -> CogWriter:
                stack.callback((opened := mask_writer(path, self.grid, self.rules.class_names, tags)).discard)
                return opened

            draft = final = writer(self.path)
            if self._before and min_area:
                draft = writer(self.path.with_suffix(".specks"))
            for box, classes in zip(self.blocks, in_threads(self._classes, self.blocks), strict=True):
                draft.write(box.top, box.left, classes[None])
            if self._before and min_area:
                for box, classes, specks in specks_in(self.grid.box, draft.read, [NEW, RECEDED], self.grid, min_area):
                    classes[specks] = 0
                    final.write(box.top, box.left, classes[None])
            final.finish(threads=usable_cores())

    def read(self, box: Box, shape: tuple[int, int] | None = None) -> Classes:
        with open_raster(os.fspath(self.path)) as file:
            return np.asarray(file.read(1, window=box.window, out_shape=shape))

    @cached_property
    def _now(self) -> _Stack:
        return _Stack(self.site, self.grid, self.masks, self.rules.takes_largest)

    @cached_property
    def _before(self) -> _Stack | None:
        if self.rules.before is None:
            return None
        covered = shapely.union_all([mask.outline for mask in self.masks])
        near = [mask for mask in self.rules.before if covered.intersects(mask.outline)]
        return _Stack(self.site, self.grid, near, takes_largest=True)

    def _classes(self, box: Box) -> Classes:
        now = self._now.read(box)
        return np.asarray(_CHANGE[now, self._before.read(box)]) if self._before else now


def mark_of(path: Path) -> str | None:
    """What a mosaic was made of. None if the file is no mosaic of mmtool's."""
    with suppress(ItemError), gdal_settings(), open_raster(os.fspath(path)) as file:
        return str(file.tags().get(_MARK, "")) or None
    return None


def in_threads(work: Callable[[Box], T], boxes: Iterable[Box]) -> Iterator[T]:
    """The results in order, of which only a few are held at a time."""

    def with_settings(box: Box) -> T:
        with gdal_settings():
            return work(box)

    threads, pending = min(usable_cores(), _MOST_THREADS), deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for box in boxes:
            pending.append(pool.submit(with_settings, box))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _warped(path: str, grid: Grid) -> Classes:
    classes = np.full(grid.shape, NODATA, np.uint8)
    try:
        with open_raster(path) as mask:
            place = {"dst_crs": grid.crs, "dst_transform": grid.transform, "dst_nodata": NODATA}
            rasterio.warp.reproject(rasterio.band(mask, 1), classes, **place)
    except Exception as error:  # GDAL's error classes are private
        raise MmtoolError(f"Cannot read {path}: {gdal_reason(error)}. Remove it, and run again.") from error
    return classes

"""Polygons on a scene's pixels. A pixel belongs to a polygon if its centre does."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyproj
import rasterio.features
import shapely
from affine import Affine
from numpy.typing import NDArray

from mmtool.core.rasters.geometry import footprint, near_longitude, reprojected
from mmtool.core.rasters.grid import Box, Doubles, Grid
from mmtool.core.rasters.vectors import Features

_STEPS = 1000
"""An edge is straight only in its source coordinate system, so it is split into this many steps across the scene."""


class Placer:
    def __init__(self, features: Features) -> None:
        self.features = features

    def on(self, grid: Grid) -> Iterator[tuple[int, Any]]:
        """Yield the index of each polygon that may touch the grid, and its nearby part in pixel coordinates."""
        shapes, crs = self.features.shapes, self.features.crs
        if (near := self._surroundings(grid)).is_empty:
            return
        is_same = crs.equals(grid.system, ignore_axis_order=True)
        step = max(math.dist(part.bounds[:2], part.bounds[2:]) for part in shapely.get_parts(near)) / _STEPS
        to_grid = pyproj.Transformer.from_crs(crs, grid.system, always_xy=True)

        def to_pixels(x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
            return grid.pixels_at(*((x, y) if is_same else to_grid.transform(x, y)))

        for number in sorted(self._tree.query(near, "intersects")):
            clipped = shapes[number] if near.contains(shapes[number]) else shapes[number] & near
            parts = [part for part in shapely.get_parts(clipped) if part.area]
            parts = parts if is_same and not grid.gcps else list(shapely.segmentize(parts, step))
            if grid.system.is_geographic and not grid.gcps:
                moved = parts if is_same else reprojected(parts, to_grid)
                turns = [turn for part in moved for turn in near_longitude(part, grid)]
                placed = shapely.transform(turns, grid.pixels_at, interleaved=False)
            else:
                placed = shapely.transform(parts, to_pixels, interleaved=False)
            if len(placed):
                yield int(number), shapely.MultiPolygon(list(placed))

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.features.shapes)

    def _surroundings(self, grid: Grid) -> Any:
        """Boxes around the scene, in the polygons' coordinate system.

        Either system may be undefined far from its data.
        """
        crs = self.features.crs
        to_earth = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
        outline = footprint(grid) or shapely.Polygon()
        if not crs.is_geographic:
            west, south, east, north = to_earth.transform_bounds(*shapely.total_bounds(self.features.shapes))
            if all(map(math.isfinite, (west, south, east, north))):
                sides = [(west, east)] if west <= east else [(west, 180), (-180, east)]
                outline &= shapely.union_all([shapely.box(a - 1, south - 1, b + 1, north + 1) for a, b in sides])
        boxes = []
        for part in (part for part in shapely.get_parts(outline) if part.area):
            corners = shapely.get_coordinates(shapely.segmentize(part, math.sqrt(part.area) / 20))
            x, y = to_earth.transform(corners[:, 0], corners[:, 1], direction="INVERSE")
            x, y = (values[np.isfinite(x) & np.isfinite(y)] for values in (x, y))
            if len(x):
                margin = 0.02 * max(np.ptp(x), np.ptp(y))
                turns = (-360, 0, 360) if crs.is_geographic else (0,)
                boxes += [
                    shapely.box(x.min() + turn - margin, y.min() - margin, x.max() + turn + margin, y.max() + margin)
                    for turn in turns
                ]
        return shapely.union_all(boxes)


def box_around(shape: Any, grid: Grid) -> Box | None:
    """The grid's pixels whose centres may lie in a shape in pixel coordinates."""
    inside = shapely.clip_by_rect(shape, 0, 0, grid.width, grid.height)
    if inside.is_empty:
        return None
    left, top, right, bottom = inside.bounds
    left, top = math.floor(left), math.floor(top)
    return Box(top, left, math.ceil(bottom) - top, math.ceil(right) - left) if right > left and bottom > top else None


def pixels_in(shape: Any, box: Box) -> NDArray[np.bool_]:
    near = shapely.clip_by_rect(shape, box.left - 1, box.top - 1, box.left + box.width + 1, box.top + box.height + 1)
    if not (parts := [part for part in shapely.get_parts(near) if part.area]):
        return np.zeros((box.height, box.width), bool)
    place = Affine.translation(box.left, box.top)
    return np.asarray(rasterio.features.geometry_mask(parts, (box.height, box.width), place, invert=True))

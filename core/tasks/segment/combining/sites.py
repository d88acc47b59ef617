"""Where the scenes lie. Those near each other form a site, which has an equal-area grid of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyproj
import rasterio.crs
import shapely
from affine import Affine
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmtool.core.errors import MmtoolError
from mmtool.core.rasters.dates import solar_day
from mmtool.core.rasters.geometry import reprojected
from mmtool.core.rasters.grid import Box, Doubles, Grid
from mmtool.core.rasters.scene import MAX_SIDE

_EARTH = pyproj.Geod(ellps="WGS84")
_LARGEST_GAP_PIXELS = 5000
"""Scenes further apart are separate sites, so that the empty ground between them costs nothing."""
_LARGEST_RADIUS_METRES = 7e6


class TooWide(MmtoolError):
    """No one grid can hold these scenes."""


@dataclass(frozen=True, eq=False)
class StoredMask:
    path: str
    grid: Grid
    outline: Any
    """In longitude and latitude, and within any area of interest."""
    acquired: datetime | None

    @cached_property
    def anchor(self) -> tuple[float, float, float, float]:
        """The longitude and latitude of the central pixel's corner, and its width and height in metres."""
        column, row = self.grid.width // 2, self.grid.height // 2
        lon, lat = self.grid.lon_lat(column + np.array([0.0, 1, 0]), row + np.array([0.0, 0, 1]))
        sides = (float(f"{_EARTH.inv(lon[0], lat[0], lon[n], lat[n])[2]:.2g}") for n in (1, 2))
        return (float(lon[0]) + 180) % 360 - 180, float(lat[0]), next(sides), next(sides)

    @property
    def metres(self) -> float:
        return max(self.anchor[2:])

    @cached_property
    def points(self) -> Doubles:
        """Points along the outline, in metres from the Earth's centre."""
        lon, lat = np.radians(shapely.get_coordinates(shapely.segmentize(self.outline, 1)).T)
        return np.asarray(_EARTH.a * np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], 1))


class Site:
    def __init__(self, masks: Sequence[StoredMask]) -> None:
        """The grid is a Lambert azimuthal one. At its centre it has the pixels of the finest scene."""
        self.masks = masks
        centre, radius = _sphere(np.concatenate([mask.points for mask in masks]))
        finest = min(masks, key=lambda mask: (mask.metres, round(math.dist(_sphere(mask.points)[0], centre))))
        self._longitude, latitude, width, height = finest.anchor
        if radius > min(_LARGEST_RADIUS_METRES, MAX_SIDE * min(width, height) / 2):
            raise TooWide(
                f"The scenes span {2 * radius / 1000:,.0f} km without a gap, which is too wide to combine in pixels "
                f"of {finest.metres:g} m. The masks are saved. Map a part at a time, with --aoi and another -o."
            )
        west, _, east, _ = shapely.total_bounds([mask.outline for mask in masks])
        self._day_longitude = self._longitude % 360 if east - west > 359 else self._longitude
        system = f"+proj=laea +lat_0={latitude:.10f} +lon_0={self._longitude:.10f} +datum=WGS84 +units=m"
        self._to_site = pyproj.Transformer.from_crs(4326, system, always_xy=True)
        self._origin = Grid(0, 0, rasterio.crs.CRS.from_proj4(system), Affine.scale(width, -height))

    def day_of(self, mask: StoredMask) -> str | None:
        """By the site's longitude, so that one pass over the antimeridian is one day: Fiji's."""
        return solar_day(mask.acquired, self._day_longitude).isoformat() if mask.acquired else None

    def grid_around(self, masks: Sequence[StoredMask]) -> Grid:
        outlines = self.placed([mask.outline for mask in masks], self._origin)
        left, top, right, bottom = np.round(shapely.total_bounds(outlines), 1)
        left, top = math.floor(left), math.floor(top)
        return self._origin.cropped(Box(top, left, max(1, math.ceil(bottom) - top), max(1, math.ceil(right) - left)))

    def placed(self, outlines: Sequence[Any], grid: Grid) -> Any:
        """Outlines of this site, from longitude and latitude into the pixels of one of its grids."""
        in_metres = reprojected(shapely.segmentize(outlines, 0.05), self._to_site)
        return shapely.transform(in_metres, grid.pixels_at, interleaved=False)


def sites_of(masks: Sequence[StoredMask]) -> list[Site]:
    """In the order of their first masks."""
    from scipy.spatial import KDTree

    centres, radii = map(np.array, zip(*(_sphere(mask.points) for mask in masks), strict=True))
    reach = radii + [_LARGEST_GAP_PIXELS / 2 * mask.metres for mask in masks]
    pairs = [
        (one, other)
        for one, near in enumerate(KDTree(centres).query_ball_point(centres, 2 * reach))
        for other in np.compress(np.linalg.norm(centres[near] - centres[one], axis=1) <= reach[near] + reach[one], near)
    ]
    count, labels = connected_components(coo_array((np.ones(len(pairs)), np.array(pairs).T)), directed=False)
    return [Site([masks[n] for n in np.flatnonzero(labels == label).tolist()]) for label in range(count)]


def _sphere(points: Doubles) -> tuple[Doubles, float]:
    """The centre and radius of a sphere around the points."""
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    return centre, float(np.linalg.norm(points - centre, axis=1).max())

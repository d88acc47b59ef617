"""Shapes in longitude and latitude, as GeoParquet stores them."""

import json
from functools import cache
from typing import Any

import numpy as np
import pyproj
import shapely
from shapely import affinity

from mmtool.core.rasters.grid import Doubles, Grid

GEO_FOOTER = {
    "geo": json.dumps(
        {
            "version": "1.1.0",
            "primary_column": "geometry",
            # In GeoParquet, an empty list means "unknown". The footer is fixed before any shape exists.
            "columns": {"geometry": {"encoding": "WKB", "geometry_types": []}},
        }
    )
}


def footprint(grid: Grid) -> Any:
    return on_earth(shapely.box(0, 0, grid.width, grid.height), grid)


def on_earth(polygon: Any, grid: Grid) -> Any:
    """Convert a polygon from pixel coordinates to longitude and latitude, split at the antimeridian."""
    rings = map(shapely.get_coordinates, shapely.get_rings(shapely.segmentize(polygon, grid.node_step)))
    whole = _with_holes(*(_ring(*grid.lon_lat(corners[:, 0], corners[:, 1])) for corners in rings))
    return None if whole.is_empty else shapely.orient_polygons(whole)


def all_on_earth(polygons: Any, grid: Grid) -> tuple[Any, Doubles]:
    """`on_earth` and `area_km2` for a whole array, many times faster. A polygon off the Earth becomes None."""
    placed = shapely.transform(shapely.segmentize(polygons, grid.node_step), grid.lon_lat, interleaved=False)
    west, south, east, north = shapely.bounds(placed).T
    with np.errstate(invalid="ignore"):
        is_plain = (east - west < 90) & (west >= -180) & (east <= 180) & (south > -85) & (north < 85)
    is_plain[is_plain] = shapely.is_valid(placed[is_plain])
    areas = np.zeros(len(placed))
    areas[is_plain] = shapely.area(reprojected(placed[is_plain], _to_equal_area())) / 1e6
    for index in np.flatnonzero(~is_plain):
        placed[index] = on_earth(polygons[index], grid) or None
        areas[index] = area_km2(placed[index]) if placed[index] else 0
    return shapely.orient_polygons(placed), areas


def to_lon_lat(shapes: Any, crs: pyproj.CRS) -> Any:
    """Convert an array of polygons from `crs` to longitude and latitude, split at the antimeridian."""
    step = 5000 / crs.axis_info[0].unit_conversion_factor  # 5 km
    to_earth = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    placed = reprojected(shapes if crs.is_geographic else shapely.segmentize(shapes, step), to_earth)
    west, _, east, _ = shapely.bounds(placed).T
    is_wrapped = (west < -180) | (east > 180) if crs.is_geographic else east - west > 180
    for index in np.flatnonzero(is_wrapped):
        placed[index] = shapely.union_all([_cut(part) for part in shapely.get_parts(placed[index])])
    return shapely.orient_polygons(placed)


def reprojected(shapes: Any, transformer: pyproj.Transformer) -> Any:
    return shapely.transform(shapes, transformer.transform, interleaved=False)


def near_longitude(polygon: Any, grid: Grid) -> list[Any]:
    """Copies of the polygon, shifted by -360, 0 or 360 degrees, that overlap a grid whose longitudes may pass 180."""
    corners = [(grid.transform @ (column, row))[0] for column in (0, grid.width) for row in (0, grid.height)]
    west, _, east, _ = polygon.bounds
    turns = (turn for turn in (-360, 0, 360) if west + turn < max(corners) and east + turn > min(corners))
    return [affinity.translate(polygon, turn) if turn else polygon for turn in turns]


@cache
def _to_equal_area() -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(4326, 6933, always_xy=True)


def area_km2(shape: Any) -> float:
    return float(reprojected(shapely.segmentize(shape, 0.01), _to_equal_area()).area) / 1e6


def _cut(polygon: Any) -> Any:
    return _with_holes(*(_ring(*shapely.get_coordinates(ring).T) for ring in shapely.get_rings(polygon)))


def _with_holes(shell: Any, *holes: Any) -> Any:
    return shapely.difference(shell, shapely.union_all(holes)) if holes else shell


def _ring(lon: Doubles, lat: Doubles) -> Any:
    is_finite = np.isfinite(lon) & np.isfinite(lat)
    if is_finite.sum() < 4:
        return shapely.Polygon()
    lon, lat = np.unwrap(lon[is_finite], period=360), lat[is_finite].clip(-90, 90)
    if abs(lon[-1] - lon[0]) > 180:  # the ring encloses a pole
        pole = np.copysign(90, lat.mean())
        lon, lat = np.append(lon, [lon[-1], lon[0]]), np.append(lat, [pole, pole])
    shape = shapely.Polygon(np.stack([lon, lat], axis=1))
    if not shape.is_valid:
        shape = shapely.make_valid(shape, method="structure", keep_collapsed=False)
    if lon.min() >= -180 and lon.max() <= 180:
        return shape
    world = shapely.box(-180, -90, 180, 90)
    pieces = shapely.get_parts([affinity.translate(shape, shift) & world for shift in (-360, 0, 360)])
    return shapely.union_all([piece for piece in pieces if piece.area])

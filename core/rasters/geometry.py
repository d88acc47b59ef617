"""Shapes in longitude and latitude, as GeoParquet stores them."""

import json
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
            # An empty list is the specification's "not known": the footer is fixed before any shape is.
            "columns": {"geometry": {"encoding": "WKB", "geometry_types": []}},
        }
    )
}


def footprint(grid: Grid) -> Any:
    return on_earth(shapely.box(0, 0, grid.width, grid.height), grid)


def on_earth(polygon: Any, grid: Grid) -> Any:
    """From pixel coordinates. A shape that crosses the antimeridian is cut in two there."""
    polygon = shapely.segmentize(polygon, grid.node_step)
    shell, *holes = (_ring(shapely.get_coordinates(ring), grid) for ring in shapely.get_rings(polygon))
    if shell.is_empty:
        return None
    whole = shapely.difference(shell, shapely.union_all(holes)) if holes else shell
    return shapely.orient_polygons(whole)


def area_km2(shape: Any) -> float:
    return abs(pyproj.Geod(ellps="WGS84").geometry_area_perimeter(shapely.segmentize(shape, 0.05))[0]) / 1e6


def _ring(corners: Doubles, grid: Grid) -> Any:
    lon, lat = grid.lon_lat(corners[:, 0], corners[:, 1])
    known = np.isfinite(lon) & np.isfinite(lat)
    if known.sum() < 4:
        return shapely.Polygon()
    lon, lat = np.unwrap(lon[known], period=360), lat[known].clip(-90, 90)
    if abs(lon[-1] - lon[0]) > 180:  # it goes round a pole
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

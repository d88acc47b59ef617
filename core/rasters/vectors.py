"""Reading polygons and their attributes from GeoJSON, GeoPackage, Shapefile or GeoParquet."""

import json
import logging
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import shapely

from mmtool.core.errors import MmtoolError, UsageError, describe, require
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import digest
from mmtool.core.storage.text import decode_text

log = logging.getLogger(__name__)

_JSON, _PARQUET, _OTHERS = (".geojson", ".json"), (".parquet", ".geoparquet"), (".gpkg", ".shp", ".zip")
_POLYGON = 3
"""shapely's type id for a polygon."""


@dataclass(frozen=True, eq=False)
class Features:
    shapes: Any
    """An array of valid polygons. A feature without a polygon has an empty one."""
    crs: pyproj.CRS
    attributes: pa.Table

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the shapes and their coordinate system."""
        return digest(self.crs.to_string(), *shapely.to_wkb(self.shapes, hex=True))


def vector_file(argument: str) -> tuple[str, str | None]:
    """The path and the layer of `FILE` or `FILE#LAYER`."""
    path, mark, layer = os.path.expanduser(argument).rpartition("#")
    return (
        (path, layer) if mark and not fs.exists(os.path.expanduser(argument)) else (os.path.expanduser(argument), None)
    )


def read_features(argument: str, flag: str) -> Features:
    path, layer = vector_file(argument)
    require(fs.is_file(path), f"No such file for {flag}: {path}.")
    require(
        extension_of(path) in (*_JSON, *_PARQUET, *_OTHERS),
        f"{flag} takes GeoJSON, GeoPackage, a Shapefile (.shp or .zip) or GeoParquet, and {path} is none of them.",
    )
    try:
        table, column, crs = _from_parquet(path) if extension_of(path) in _PARQUET else _through_gdal(path, layer)
        require(crs, f"{path} does not state its coordinate system. A Shapefile needs its .prj file beside it.")
        shapes = _polygons(shapely.from_wkb(np.array(table[column].to_pylist(), object), on_invalid="fix"))
        features = Features(shapes, pyproj.CRS(crs).to_2d(), table.drop_columns([column]))
    except MmtoolError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot read {path} for {flag}: {describe(error)}") from error
    _check(features, path)
    return features


def box_features(bounds: Sequence[float]) -> Features:
    """West, south, east and north in degrees. A box whose west is east of its east crosses the antimeridian."""
    west, south, east, north = bounds
    is_valid = -90 <= south < north <= 90 and west != east and all(-180 <= side <= 180 for side in (west, east))
    require(is_valid, "--aoi takes west,south,east,north in degrees, such as 14.9,45.1,15.2,45.3.")
    require(west < east or west - east > 180, f"--aoi has its west, {west:g}, east of its east, {east:g}.")
    sides = [(west, east)] if west < east else [(west, 180), (-180, east)]
    shapes = np.array([shapely.box(left, south, right, north) for left, right in sides])
    return Features(shapes, pyproj.CRS("OGC:CRS84"), pa.table({}))


def _through_gdal(path: str, layer: str | None) -> tuple[pa.Table, str, Any]:
    import pyogrio

    is_json = extension_of(path) in _JSON
    source = decode_text(fs.read_bytes(path)).encode() if is_json else fs.local_path(path)
    require(not is_json or isinstance(json.loads(source), dict), f"{path} is not GeoJSON.")
    with warnings.catch_warnings(action="ignore"):
        names = [name for name, kind in pyogrio.list_layers(source) if kind]
        require(names, f"{path} has no layer with shapes.")
        choice = f"{path} has the layers {', '.join(names)}. Name one, as in {path}#{names[0]}."
        require(layer in names if layer else len(names) == 1, choice)
        metadata, table = pyogrio.read_arrow(source, layer=None if is_json else layer or names[0])
    table.validate(full=True)  # text in an encoding other than the stated one
    return table, metadata["geometry_name"] or "wkb_geometry", metadata["crs"]


def _from_parquet(path: str) -> tuple[pa.Table, str, Any]:
    with fs.open_file(path) as file:
        table = pq.read_table(file)
    require(b"geo" in (table.schema.metadata or {}), f"{path} is Parquet, but not GeoParquet: it has no `geo` footer.")
    geo = json.loads(table.schema.metadata[b"geo"])
    metadata = geo["columns"][column := geo["primary_column"]]
    require(metadata["encoding"] == "WKB", f"{path} holds its shapes as {metadata['encoding']}. Save it with WKB.")
    boxes = {names[0] for names in metadata.get("covering", {}).get("bbox", {}).values()}
    return table.drop_columns(list(boxes)), column, metadata.get("crs", "OGC:CRS84")


def _polygons(shapes: Any) -> Any:
    shapes = shapely.force_2d(shapes)
    for index in np.flatnonzero(~shapely.is_valid(shapes) | ~np.isin(shapely.get_type_id(shapes), [_POLYGON, 6])):
        parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shapes[index], method="structure")))
        areas = parts[shapely.get_type_id(parts) == _POLYGON]
        shapes[index] = shapely.union_all(areas) if len(areas) else shapely.Polygon()
    return shapes


def _check(features: Features, path: str) -> None:
    empty = int(shapely.is_empty(features.shapes).sum())
    require(empty < len(features.shapes), f"{path} holds no polygons.")
    if empty:
        log.warning("%s: %d of its features are not polygons, and so hold no pixels.", path, empty)
    west, south, east, north = shapely.total_bounds(features.shapes)
    require(all(map(math.isfinite, (west, south, east, north))), f"{path} has coordinates that are not numbers.")
    require(
        not features.crs.is_geographic or (max(-west, east) <= 361 and max(-south, north) <= 90.001),
        f"{path} is stated to be in degrees, but reaches {east:g}, {north:g}. Save it with its coordinate system, "
        "and with longitude first.",
    )

"""A mask's regions as polygons, for a table or for a GeoPackage or GeoJSON file."""

import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import rasterio.features
import shapely
from affine import Affine

from mmtool.core.errors import WriteFailure, describe, require
from mmtool.core.rasters.gdal import gdal_settings, open_raster
from mmtool.core.rasters.geometry import all_on_earth
from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.regions import labelled_strips
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside, replacing
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import digest
from mmtool.core.table.journal import batched
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.columns import POLYGONS, class_names_of, has_background
from mmtool.core.tasks.segment.outputs import Outputs

_BATCH = 1024

log = logging.getLogger(__name__)

_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}
_SCHEMA = pa.schema({"path": pa.string(), **POLYGONS})
_MARK = "Made by mmtool from the masks "


def polygon_rows(mask_path: str, class_names: Sequence[str]) -> Iterator[Row]:
    with open_raster(mask_path) as mask:
        if not (grid := Grid.of(mask)).is_placed:
            return
        regions = _regions(mask, grid, range(has_background(class_names), len(class_names)))
        while batch := list(islice(regions, _BATCH)):
            numbers, sizes, shapes = zip(*batch, strict=True)
            placed, areas = all_on_earth(np.array(shapes), grid)
            for number, size, shape, area in zip(numbers, sizes, shapely.to_wkb(placed), areas.tolist(), strict=True):
                if shape:
                    facts = {"class_id": number, "class_name": class_names[number], "pixels": size}
                    yield {**facts, "area_km2": area, "geometry": shape}


def _regions(mask: Any, grid: Grid, wanted: range) -> Iterator[tuple[int, int, Any]]:
    """Yield each region's class, pixel count and outline in pixel coordinates."""
    unfinished: dict[int, list[Any]] = defaultdict(list)
    for strip in labelled_strips(grid.box, lambda box: mask.read(1, window=box.window), wanted):
        if len(strip.sizes) == 1:
            continue
        classes, ending = np.zeros(len(strip.sizes), np.uint8), {}
        classes[strip.labels] = strip.classes
        transform = Affine.translation(0, strip.box.top)
        for outline, value in rasterio.features.shapes(strip.labels, strip.labels > 0, transform=transform):
            piece, (shell, *holes) = int(value), outline["coordinates"]
            facts, shape = (int(classes[piece]), int(strip.sizes[piece])), shapely.Polygon(shell, holes)
            if (region := int(strip.regions[piece])) < 0:
                yield *facts, shape
            else:
                unfinished[region].append(shape)
                if strip.ends_here[piece]:
                    ending[region] = facts
        for region, facts in ending.items():
            pieces = unfinished.pop(region)
            yield *facts, pieces[0] if len(pieces) == 1 else shapely.union_all(pieces)


def is_polygon_file(path: AnyPath) -> bool:
    return extension_of(os.fspath(path)) in _DRIVERS


class PolygonFile:
    def __init__(self, path: AnyPath, overwrite: bool) -> None:
        self._path, self._overwrite = Path(fs.real_path(Path(path).expanduser())), overwrite
        self._driver = _DRIVERS[extension_of(os.fspath(path))]
        require("://" not in os.fspath(path), f"--polygons must be on a mounted file system, and {path} is a URL.")
        if fs.exists(self._path):
            is_replaceable = fs.is_file(self._path) and (overwrite or _MARK in self._description())
            require(
                is_replaceable,
                f"mmtool did not write {path}. Choose another --polygons, or replace it with --overwrite.",
            )
        nearest = fs.nearest_existing(self._path.parent)
        require(fs.is_folder(nearest) and fs.is_writable(nearest), f"Cannot write the polygons in {nearest}.")

    def write(self, scenes: Callable[[], Iterable[Row]], outputs: Outputs) -> None:
        """`scenes` gives the rows of the segments table. The file's description says which masks it was made from."""
        import pyogrio

        names = [row["path"] + os.path.basename(row["mask_path"]) for row in scenes() if row["mask_path"]]
        description = _MARK + digest(*sorted(names))
        if not names or (description in self._description() and not self._overwrite):
            return
        failures: list[BaseException] = []
        batches = pa.RecordBatchReader.from_batches(_SCHEMA, self._batches(scenes(), outputs, failures))
        options = {"DESCRIPTION": description} | ({"COORDINATE_PRECISION": "9"} if self._driver == "GeoJSON" else {})
        kind = "MultiPolygon" if self._driver == "GPKG" else "Unknown"
        try:
            fs.make_folder(self._path.parent)
            draft = hidden_beside(self._path, "tmp" + self._path.suffix)
            with replacing(self._path, draft), gdal_settings(), warnings.catch_warnings(action="ignore"):
                fs.remove(draft)
                shapes = {"geometry_name": "geometry", "geometry_type": kind, "crs": "EPSG:4326"}
                pyogrio.write_arrow(
                    batches, fs.local_path(draft), "polygons", self._driver, layer_options=options, **shapes
                )
                if failures:
                    raise failures[0]
        except Exception as error:
            raise WriteFailure(f"Cannot write {self._path}: {describe(error)}. The masks are saved.") from error

    def _batches(
        self, scenes: Iterable[Row], outputs: Outputs, failures: list[BaseException]
    ) -> Iterator[pa.RecordBatch]:
        try:
            for rows in batched(self._rows(scenes, outputs)):
                yield pa.RecordBatch.from_pylist(rows, _SCHEMA)
        except BaseException as error:  # raised through GDAL, even KeyboardInterrupt would lose its type
            failures.append(error)

    def _rows(self, scenes: Iterable[Row], outputs: Outputs) -> Iterator[Row]:
        for scene in (row for row in scenes if row["mask_path"]):
            if not (path := next(filter(fs.is_file, [outputs.here(scene["mask_path"]), scene["mask_path"]]), None)):
                log.warning("%s is missing, so %s lacks its polygons.", scene["mask_path"], self._path.name)
            for row in polygon_rows(path, class_names_of(scene)) if path else ():
                if self._driver == "GPKG":  # a GeoPackage layer has one geometry type
                    row["geometry"] = shapely.multipolygons(shapely.get_parts(shapely.from_wkb(row["geometry"]))).wkb
                yield {"path": scene["path"], **row}

    def _description(self) -> str:
        import pyogrio

        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            if self._driver == "GeoJSON":
                return fs.read_bytes(self._path, 400).decode(errors="replace")
            if (
                len(pyogrio.list_layers(path := fs.local_path(self._path))) == 1
            ):  # a file with a layer that the user added is not mmtool's to replace
                return str(pyogrio.read_info(path)["layer_metadata"])
        return ""

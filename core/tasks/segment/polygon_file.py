"""`--polygons` as GeoPackage or GeoJSON. Neither can be added to safely, so the file is made again from all masks."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import shapely

from mmtool.core.errors import WriteFailure, describe, require
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside, replacing
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Row
from mmtool.core.table.spill import batched
from mmtool.core.tasks.segment.columns import POLYGONS, class_names_of
from mmtool.core.tasks.segment.outputs import Outputs
from mmtool.core.tasks.segment.polygons import polygon_rows

log = logging.getLogger(__name__)

_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}
_SCHEMA = pa.schema({"path": pa.string(), **POLYGONS})
_MARK = "Made by mmtool from the masks "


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

"""A table that is written whole, as GeoPackage, GeoJSON, GeoParquet or CSV. It replaces only what mmtool wrote."""

import csv
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import shapely

from mmtool.core.errors import MmtoolError, WriteFailure, describe, require
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.geometry import GEO_FOOTER
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside, replacing
from mmtool.core.storage.content import file_sha256
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import extension_of
from mmtool.core.table import parquet
from mmtool.core.table.journal import batched
from mmtool.core.table.spec import Footer, Row, footer_metadata, read_footer
from mmtool.core.table.values import as_text, is_formula
from mmtool.core.tasks.ledger import Ledger

_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}
_MARK = "Made by mmtool from the masks "


class TableFile:
    def __init__(self, path: AnyPath, name: str, extensions: Sequence[str], overwrite: bool) -> None:
        """`name` is both the flag's and the layer's."""
        self.path, self._name = Path(fs.real_path(Path(path).expanduser())), name
        self._extension, self._overwrite = extension_of(os.fspath(path)), overwrite
        require("://" not in os.fspath(path), f"--{name} must be on a mounted file system, and {path} is a URL.")
        require(self._extension in extensions, f"--{name} must end in {' or '.join(extensions)}, unlike {path}.")
        if fs.exists(self.path):
            require(
                fs.is_file(self.path) and (overwrite or self._is_ours()),
                f"mmtool did not write {path}, or it was changed since. Choose another --{name}, or remove it.",
            )
        nearest = fs.nearest_existing(self.path.parent)
        require(fs.is_folder(nearest) and fs.is_writable(nearest), f"Cannot write the {name} in {nearest}.")

    def write(self, columns: Mapping[str, pa.DataType], rows: Iterable[Row], footer: Footer, made_of: str = "") -> None:
        """Rows have a `geometry` too, as WKB. With `made_of`, a file that was made of the same is left as it is."""
        if made_of and _MARK + made_of in self._description() and not self._overwrite:
            return
        metadata = footer_metadata({**footer, "table": self._name, "description": _MARK + made_of}) | GEO_FOOTER
        schema = pa.schema({**columns, "geometry": pa.binary()}, metadata)
        try:
            fs.make_folder(self.path.parent)
            if self._extension == ".csv":
                self._write_csv(list(columns), rows)
            elif self._extension == ".parquet":
                parquet.write_groups(self.path, schema, (pa.Table.from_pylist(own, schema) for own in batched(rows)))
            else:
                self._write_through_gdal(schema.remove_metadata(), rows, _MARK + made_of)
        except MmtoolError:
            raise
        except Exception as error:  # GDAL's error classes are private
            raise WriteFailure(f"Cannot write {self.path}: {describe(error)}. The masks are saved.") from error

    def _write_csv(self, names: list[str], rows: Iterable[Row]) -> None:
        """Excel takes a file for UTF-8 only if it has a byte order mark."""
        entry: dict[str, str] = {}
        with Ledger("").writing(self.path, entry), replacing(self.path) as draft:
            with io.TextIOWrapper(fs.open_file(draft, "wb"), "utf-8-sig", newline="") as file:
                (writer := csv.writer(file)).writerow(map(_cell, names))
                writer.writerows([_cell(row[name]) for name in names] for row in rows)
            entry["sha256"] = file_sha256(os.fspath(draft))

    def _write_through_gdal(self, schema: pa.Schema, rows: Iterable[Row], description: str) -> None:
        import pyogrio

        driver, failures = _DRIVERS[self._extension], list[BaseException]()

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for batch in batched(map(_as_multipolygon, rows) if driver == "GPKG" else rows):
                    yield pa.RecordBatch.from_pylist(batch, schema)
            except BaseException as error:  # raised through GDAL, even KeyboardInterrupt would lose its type
                failures.append(error)

        options = {"DESCRIPTION": description} | ({"COORDINATE_PRECISION": "9"} if driver == "GeoJSON" else {})
        kind = "MultiPolygon" if driver == "GPKG" else "Unknown"
        shapes = {"geometry_name": "geometry", "geometry_type": kind, "crs": "EPSG:4326"}
        draft = hidden_beside(self.path, "tmp" + self.path.suffix)
        with replacing(self.path, draft), gdal_settings(), warnings.catch_warnings(action="ignore"):
            fs.remove(draft)
            reader = pa.RecordBatchReader.from_batches(schema, batches())
            pyogrio.write_arrow(reader, fs.local_path(draft), self._name, driver, layer_options=options, **shapes)
            if failures:
                raise failures[0]

    def _is_ours(self) -> bool:
        if self._extension == ".csv":
            return Ledger("").entry(self.path).get("sha256") == file_sha256(os.fspath(self.path))
        return _MARK in self._description()

    def _description(self) -> str:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            if self._extension == ".parquet":
                footer = read_footer(parquet.read_schema(self.path), self.path) or {}
                return str(footer.get("description", _MARK)) if footer["table"] == self._name else ""
            if self._extension == ".geojson":
                return fs.read_bytes(self.path, 400).decode(errors="replace")
            import pyogrio

            # A file to which the user has added a layer is not mmtool's to replace.
            if pyogrio.list_layers(path := fs.local_path(self.path))[:, 0].tolist() == [self._name]:
                return str(pyogrio.read_info(path)["layer_metadata"])
        return ""


def _cell(value: object) -> object:
    if isinstance(value, int | float | None):
        return value
    return "'" * is_formula(text := as_text(value)) + text


def _as_multipolygon(row: Row) -> Row:
    """A GeoPackage layer has one geometry type."""
    shape = row["geometry"] and shapely.multipolygons(shapely.get_parts(shapely.from_wkb(row["geometry"]))).wkb
    return row | {"geometry": shape}

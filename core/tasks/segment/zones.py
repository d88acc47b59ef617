"""`--zones`: zonal statistics of a finished mask."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from mmtool.core.errors import ItemError, require
from mmtool.core.rasters.gdal import open_raster
from mmtool.core.rasters.geometry import area_km2, to_lon_lat
from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.placing import Placer, box_around, pixels_in
from mmtool.core.rasters.vectors import read_features, vector_file
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table.layout import Output, Remote, layout_of
from mmtool.core.table.spec import RESUME_COLUMNS, Row
from mmtool.core.table.values import widest
from mmtool.core.tasks.segment.baseline import NEW, UNKNOWN, USUAL, has_baseline
from mmtool.core.tasks.segment.columns import ZONES, class_totals
from mmtool.core.tasks.segment.options import NODATA

log = logging.getLogger(__name__)

_NAME = re.compile(r"(?<!var)(?<!nl_)name|^nom|_(en|es|fr|pt)$", re.IGNORECASE)
MAX_REPEATED_BYTES = 1 << 20
"""If all zone outlines together exceed this, a zone's outline is left out of the rows of scenes that it misses."""


def table_beside(output: Output, kind: str, *, in_parts: bool) -> Output:
    """The table for `--zones` or `--before`: KIND.parquet, or NAME.KIND.parquet beside an output of another name."""

    def named(name: str) -> str:
        stem = name[: -len(".parquet")] if name.lower().endswith(".parquet") else name
        return f"{kind}.parquet" if name == "segments.parquet" else f"{stem}.{kind}.parquet"

    if isinstance(output, Remote):
        folder, _, name = output.shown.rstrip("/").rpartition("/")
        require(not folder.endswith("/"), f"--{kind} writes a table beside the output, which cannot be a whole bucket.")
        return layout_of(f"{folder}/{named(name)}" + "/" * in_parts)
    shown = output.shown if output.shown.name not in ("", "..") else output.path
    return layout_of(os.fspath(Path(shown).with_name(named(shown.name))) + os.sep * in_parts)


class Zones:
    def __init__(self, source: AnyPath) -> None:
        self.path = vector_file(os.fspath(source))[0]
        self._features = features = read_features(os.fspath(source), "--zones")
        self._placer, self._has_warned = Placer(features), False
        self._attributes = self.attributes_beside(["path", "error", *RESUME_COLUMNS, *ZONES])
        attribute_types = {
            field.name: widest([getattr(field.type, "storage_type", field.type)]) for field in self._attributes.schema
        }
        self.columns: dict[str, pa.DataType] = {**attribute_types, **ZONES}
        values = json.dumps(self._attributes.to_pydict(), default=str)
        self.setting = f"file {digest(features.fingerprint, values)[:12]}"

    def attributes_beside(self, columns: Iterable[str]) -> pa.Table:
        """The zones' attributes. One whose name is taken gets a prefix."""
        taken, names = set(map(str.casefold, columns)), []
        for name in self._features.attributes.column_names:
            while name.casefold() in taken or name.startswith("_"):
                name = f"zone_{name}"
            taken.add(name.casefold())
            names.append(name)
        return self._features.attributes.rename_columns(names)

    @cached_property
    def shapes(self) -> Any:
        """In longitude and latitude."""
        return to_lon_lat(self._features.shapes, self._features.crs)

    @property
    def names(self) -> list[str]:
        """From the text attribute that tells most zones apart, preferring one that is called a name."""
        columns = self._features.attributes.to_pydict()
        texts = [title for title, values in columns.items() if any(isinstance(value, str) for value in values)]
        best = max(texts, key=lambda title: (bool(_NAME.search(title)), len(set(columns[title]))), default=None)
        return [(best and columns[best][n]) or f"Zone {n}" for n in range(len(self._features.shapes))]

    def rows(self, mask_path: str, class_names: Sequence[str]) -> Iterator[Row]:
        outlines, totals = self._outlines
        repeats_outlines = sum(map(len, outlines)) <= MAX_REPEATED_BYTES
        with open_raster(mask_path) as mask:
            if not (grid := Grid.of(mask)).is_placed:
                raise ItemError("the scene has no place on the Earth, so --zones cannot apply")
            placed = self._placer.on(grid)
            if not (upcoming := next(placed, None)) and not self._has_warned:
                self._has_warned = True
                log.warning("No zone of %s touches %s. Check the file's coordinate system.", self.path, mask_path)
            for number, attributes in enumerate(self._attribute_rows()):
                shape = None
                if upcoming and upcoming[0] == number:
                    shape, upcoming = upcoming[1], next(placed, None)
                pixels, areas = _totals(mask, grid, shape)
                # Where the baseline has a gap, water may be new or usual, so that ground is not known.
                unseen = areas[NODATA] + (areas[UNKNOWN] if has_baseline(class_names) else 0)
                classes = class_totals(class_names, pixels, areas if pixels[:NODATA].any() else None)
                if has_baseline(class_names) and pixels[UNKNOWN] and not pixels[[NEW, USUAL]].any():
                    classes[NEW]["area_km2"] = classes[USUAL]["area_km2"] = None
                yield attributes | {
                    "zone_index": number,
                    "classes": classes,
                    "nodata_pixels": int(pixels[NODATA]),
                    "zone_area_km2": totals[number],
                    "seen_share": _seen_share(shape, grid, pixels, areas, unseen, totals[number]),
                    "geometry": outlines[number] if totals[number] and (shape or repeats_outlines) else None,
                }

    @cached_property
    def _outlines(self) -> tuple[list[bytes], list[float]]:
        """The zones' outlines as WKB in longitude and latitude, and their areas in km2."""
        return list(shapely.to_wkb(self.shapes)), [0.0 if shape.is_empty else area_km2(shape) for shape in self.shapes]

    def _attribute_rows(self) -> Iterator[Row]:
        if not self._attributes.num_columns:
            return ({} for _ in self._features.shapes)
        return (row for batch in self._attributes.to_batches(1024) for row in batch.to_pylist())


def _totals(mask: Any, grid: Grid, shape: Any) -> tuple[Any, Any]:
    """The pixel count and the area in km2 of each mask value within the shape."""
    pixels, areas = np.zeros(256, np.int64), np.zeros(256)
    box = shape and box_around(shape, grid)
    for strip in box.strips() if box else ():
        if (inside := pixels_in(shape, strip)).any():
            classes = mask.read(1, window=strip.window)[inside]
            pixels += np.bincount(classes, minlength=256)
            areas += np.bincount(classes, grid.areas(*strip)[inside], 256)
    return pixels, areas


def _seen_share(shape: Any, grid: Grid, pixels: Any, areas: Any, unseen: float, total: float) -> float:
    """The fraction of the zone's pixels that have a class, times the fraction of the zone that lies on the scene."""
    if not areas.any():
        return 0.0
    on_scene = shapely.clip_by_rect(shape, 0, 0, grid.width, grid.height).area * areas.sum() / pixels.sum() / total
    return float((1 - unseen / areas.sum()) * (1 if on_scene > 0.999 else on_scene))

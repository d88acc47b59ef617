"""The columns of the segments, polygons and zones tables."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from mmtool.core.table.spec import Row

_CLASS = [("id", pa.int32()), ("name", pa.string())]
_COUNTS = [(name, pa.int64()) for name in ("true_positives", "false_positives", "false_negatives")]

SEGMENTS = {
    "mask_path": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
    "crs": pa.string(),
    "geometry": pa.binary(),
    "classes": pa.list_(pa.struct([*_CLASS, ("pixels", pa.int64()), ("area_km2", pa.float64())])),
    "nodata_pixels": pa.int64(),
    "bands": pa.list_(pa.string()),
    "bands_from": pa.string(),
    "scale": pa.list_(pa.float64()),
    "offset": pa.list_(pa.float64()),
    "scale_from": pa.string(),
    "warnings": pa.list_(pa.string()),
    "probabilities_path": pa.string(),
    "preview_path": pa.string(),
    "labels_path": pa.string(),
    "iou": pa.float64(),
    "f1": pa.float64(),
    "scores": pa.list_(pa.struct([*_CLASS, *_COUNTS, ("iou", pa.float64()), ("f1", pa.float64())])),
    "sha256": pa.string(),
}
ADDED_COLUMNS = {
    "cloud_pixels": pa.int64(),
    "cloud_layer": pa.string(),
    "threshold": pa.float64(),
    "snow_pixels": pa.int64(),
    "scored_share": pa.float64(),
}
"""Columns that a stored segments table may lack."""
ZONES = {
    "zone_index": pa.int64(),
    "classes": SEGMENTS["classes"],
    "nodata_pixels": pa.int64(),
    "zone_area_km2": pa.float64(),
    "seen_share": pa.float64(),
    "geometry": pa.binary(),
}
POLYGONS = {
    "class_id": pa.int32(),
    "class_name": pa.string(),
    "pixels": pa.int64(),
    "area_km2": pa.float64(),
    "geometry": pa.binary(),
}


def class_totals(names: Sequence[str], pixels: NDArray[Any], areas: NDArray[Any] | None) -> list[Row]:
    """The `classes` column."""
    return [
        {"id": n, "name": name, "pixels": int(pixels[n]), "area_km2": None if areas is None else float(areas[n])}
        for n, name in enumerate(names)
    ]


def class_names_of(row: Row) -> list[str]:
    return [class_total["name"] for class_total in row["classes"]]

"""The columns of segment's tables, and each class's colour in masks and previews."""

import colorsys
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.baseline import unknown_class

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
    "acquired": pa.timestamp("us", "UTC"),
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

CLOUD, SNOW = (255, 255, 255), (225, 240, 245)
_BACKGROUND = (235, 235, 228)
_CHANGES, _UNKNOWN = [_BACKGROUND, (255, 40, 40), (0, 110, 255), (240, 190, 70)], (190, 90, 255)
_BY_WORD = {"water|flood": (0, 110, 255), "burn|fire": (230, 60, 20)}


def class_totals(names: Sequence[str], pixels: NDArray[Any], areas: NDArray[Any] | None) -> list[Row]:
    """The `classes` column."""
    return [
        {"id": n, "name": name, "pixels": int(pixels[n]), "area_km2": None if areas is None else float(areas[n])}
        for n, name in enumerate(names)
    ]


def class_names_of(row: Row) -> list[str]:
    return [class_total["name"] for class_total in row["classes"]]


def has_background(class_names: Sequence[str]) -> bool:
    """Whether class 0 is only the absence of the others."""
    is_named_so = re.match(r"(no|not|background)\b", class_names[0], re.IGNORECASE) is not None
    return len(class_names) == 2 or is_named_so or unknown_class(class_names) is not None


def class_colours(class_names: Sequence[str]) -> list[tuple[int, int, int]]:
    if unknown := unknown_class(class_names):
        return [*_CHANGES[:unknown], _UNKNOWN]
    colours: list[tuple[int, int, int]] = []
    for number, name in enumerate(class_names):
        red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.75, 0.9))
        named = [c for words, c in _BY_WORD.items() if re.search(words, name, re.IGNORECASE) and c not in colours]
        colours.append(_BACKGROUND if number == 0 and has_background(class_names) else [*named, (red, green, blue)][0])
    return colours

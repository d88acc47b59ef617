"""The columns of the segments and polygons tables."""

import pyarrow as pa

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
POLYGONS = {
    "class_id": pa.int32(),
    "class_name": pa.string(),
    "pixels": pa.int64(),
    "area_km2": pa.float64(),
    "geometry": pa.binary(),
}

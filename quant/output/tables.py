"""A finished calibration's two tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from mmtool.core.errors import UsageError, describe
from mmtool.core.table import parquet
from mmtool.core.table.spec import Footer, Row, footer_metadata, read_footer
from mmtool.quant.formats import Range, quantizers
from mmtool.quant.settings import Scheme

Ranges = Mapping[int, tuple[Range, Range]]
"""Keys and values, for each layer that has a KV cache."""

_FLOATS = pa.list_(pa.float32())
_SCALES = {
    "layer": pa.int32(),
    **dict.fromkeys(("k_scale", "v_scale", "k_zero", "v_zero"), _FLOATS),
    "kv_heads": pa.int32(),
}
_STATS = {
    "layer": pa.int32(),
    "tensor": pa.string(),
    "head": pa.int32(),
    **dict.fromkeys(("min", "max", "absmax"), _FLOATS),
}
_TENSORS = ("key", "value")


def write_tables(folder: Path, settings: Footer, scheme: Scheme, ranges: Ranges) -> None:
    scales: list[Row] = []
    stats: list[Row] = []
    for layer, pair in ranges.items():
        scales.append({"layer": layer, "kv_heads": len(pair[0].low)})
        for name, seen, fitted in zip(_TENSORS, pair, quantizers(scheme, pair, layer), strict=True):
            scales[-1] |= {f"{name[0]}_{part}": getattr(fitted, part).flatten().tolist() for part in ("scale", "zero")}
            for head, values in enumerate(torch.stack([seen.low, seen.high, seen.absmax], dim=1).tolist()):
                stats.append(dict(zip(_STATS, [layer, name, head, *values], strict=True)))
    for name, columns, rows in ("stats", _STATS, stats), ("scales", _SCALES, scales):
        schema = pa.schema(columns.items(), metadata=footer_metadata({**settings, "table": name}))
        parquet.write_groups(folder / f"{name}.parquet", schema, [pa.Table.from_pylist(rows, schema)])


def read_table(path: Path) -> tuple[Footer, list[Row]]:
    try:
        footer = read_footer(parquet.read_schema(path), path)
        rows = [row for group in parquet.row_groups(path) for row in group.to_pylist()]
    except parquet.UNREADABLE as error:
        raise UsageError(f"Cannot read {path}: {describe(error)}. `mmtool calibrate-kv` writes it.") from error
    if footer is None or footer.get("command") != "calibrate-kv":
        raise UsageError(f"`mmtool calibrate-kv` did not write {path}.")
    return footer, rows


def read_ranges(folder: Path) -> Ranges:
    heads: dict[int, dict[str, list[Any]]] = {}
    for row in read_table(folder / "stats.parquet")[1]:
        heads.setdefault(row["layer"], {name: [] for name in _TENSORS})[row["tensor"]].append([row["min"], row["max"]])
    return {
        layer: (Range(*torch.tensor(own["key"]).unbind(1)), Range(*torch.tensor(own["value"]).unbind(1)))
        for layer, own in heads.items()
    }

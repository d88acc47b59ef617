"""A finished calibration's two tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from mmtool.core.errors import UsageError, describe
from mmtool.core.table import parquet
from mmtool.core.table.spec import Footer, Row, footer_metadata, read_footer
from mmtool.quant.formats import Range
from mmtool.quant.settings import Scheme
from mmtool.quant.statistics import LayerStatistics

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


def compared_scales(format: str) -> str:
    return f"scales-{format}.parquet"


def write_scales(
    path: Path, settings: Footer, scheme: Scheme, layers: Mapping[int, LayerStatistics], shared: Mapping[int, int]
) -> None:
    """`shared` maps each layer that reuses keys and values to the layer that caches them."""
    rows: dict[int, Row] = {}
    for layer, statistics in layers.items():
        rows[layer] = {"layer": layer, "kv_heads": len(statistics.ranges[0].low)}
        for letter, fitted, rope in zip("kv", statistics.quantizers(scheme, layer), statistics.ropes, strict=True):
            rows[layer] |= {f"{letter}_{part}": getattr(fitted, part).flatten().tolist() for part in ("scale", "zero")}
            rows[layer][f"{letter}_rope"] = rope
    rows |= {layer: rows[source] | {"layer": layer, "shares_layer": source} for layer, source in shared.items()}
    columns = _SCALES | dict.fromkeys(("k_rope", "v_rope") if scheme.is_rotated else (), pa.string())
    columns |= {"shares_layer": pa.int32()} if shared else {}
    _write(path, {**settings, "table": "scales"}, columns, [rows[layer] for layer in sorted(rows)])


def write_stats(path: Path, settings: Footer, ranges: Ranges) -> None:
    rows = [
        dict(zip(_STATS, [layer, name, head, *values], strict=True))
        for layer, pair in ranges.items()
        for name, value_range in zip(_TENSORS, pair, strict=True)
        for head, values in enumerate(
            torch.stack([value_range.low, value_range.high, value_range.absmax], dim=1).tolist()
        )
    ]
    _write(path, {**settings, "table": "stats"}, _STATS, rows)


def _write(path: Path, settings: Footer, columns: Mapping[str, pa.DataType], rows: list[Row]) -> None:
    schema = pa.schema(columns.items(), metadata=footer_metadata(settings))
    parquet.write_groups(path, schema, [pa.Table.from_pylist(rows, schema)])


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
        layer: (Range(*torch.tensor(by_tensor["key"]).unbind(1)), Range(*torch.tensor(by_tensor["value"]).unbind(1)))
        for layer, by_tensor in heads.items()
    }

"""Type promotion for the columns that come from a user's data: to a wider number, and at the widest to text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import reduce
from typing import Any

import pyarrow as pa

from mmtool.core.storage.names import printable

_MISFIT = (ValueError, TypeError, OverflowError, pa.ArrowException)
_TEXT = pa.string()


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run the text."""
    return re.match(r"(?![-+]?[\d.]+\Z)[-=+@\t\r]", text) is not None


def as_text(value: object) -> str:
    value = str(value) if isinstance(value, date | time | Decimal) else value
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def type_of_values(values: Iterable[object], if_unknown: pa.DataType = _TEXT) -> pa.DataType:
    """The column type for JSON values. Anything mixed or nested is kept as text."""
    return widest({_json_type(value) for value in values if value is not None and value != []}, if_unknown)


def widest(kinds: Iterable[pa.DataType], if_unknown: pa.DataType = _TEXT) -> pa.DataType:
    """A type that each of these can be promoted to."""
    known = sorted({_decoded(kind) for kind in kinds} - {pa.null()}, key=str)
    return reduce(_wider, known) if known else if_unknown


def array_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """An array of type `kind` if every value fits it exactly, and otherwise of a wider type."""
    for candidate in kind, _wider(kind, type_of_values(values)):
        truncates = pa.types.is_integer(candidate) and any(isinstance(value, float) for value in values)
        takes_for_numbers = candidate != pa.bool_() and any(isinstance(value, bool) for value in values)
        splits = pa.types.is_nested(candidate) and any(isinstance(value, str) for value in values)
        if not (truncates or takes_for_numbers or splits):  # pyarrow would do each of these silently
            with suppress(*_MISFIT):
                return pa.array(values, candidate)
    return _texts(values)


def promoted(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    return _texts(column.to_pylist()) if kind == pa.string() else column.cast(kind)


def common_type(columns: Callable[[], Iterator[pa.ChunkedArray]]) -> pa.DataType:
    """The narrowest type that holds every value exactly. A float cannot hold every 64-bit integer."""
    kind = widest(column.type for column in columns() if column.null_count < len(column))
    try:
        for column in columns():
            promoted(column, kind)
    except _MISFIT:
        return pa.string()
    return kind


def _texts(values: Iterable[object]) -> pa.Array:
    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def _wider(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema({"value": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def _decoded(kind: pa.DataType) -> pa.DataType:
    """Strip dictionary encoding at any depth: its index type may be too narrow once batches are joined."""
    if pa.types.is_dictionary(kind):
        return _decoded(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_decoded(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_decoded(kind.key_type), _decoded(kind.item_type))
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and _decoded(kind.value_type) != kind.value_type:
        return pa.list_(_decoded(kind.value_type))
    return kind


def _json_type(value: object) -> pa.DataType:
    if isinstance(value, list) and all(isinstance(inner, str) for inner in value):
        return pa.list_(pa.string())
    if type(value) is int and abs(value) < 1 << 63:
        return pa.int64()
    return pa.bool_() if isinstance(value, bool) else pa.float64() if isinstance(value, float) else pa.string()

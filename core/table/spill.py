"""Spilling an item's rows to an Arrow file when they do not fit in memory. A placeholder row names the file."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import pyarrow as pa

from mmtool.core.storage import fs
from mmtool.core.table.spec import Row

SPILL = "\x1fspill"
"""The placeholder's column for the file's path. The control character keeps it apart from a user's columns."""
BATCH_ROWS = 2048
_BATCH_BYTES = 8 << 20


def spilled(rows: Iterable[Row], columns: Mapping[str, pa.DataType], path: Path) -> list[Row]:
    """Return the rows if they fit in one batch. Otherwise write them to `path`, and return a placeholder row."""
    batches, schema = batched(rows), pa.schema(columns.items())
    first, second = next(batches, []), next(batches, None)
    if second is None:
        return first
    try:
        with fs.open_file(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in chain([first, second], batches):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
    except BaseException:
        fs.remove(path)
        raise
    return [{SPILL: str(path)}]


def unspilled(placeholder: Row) -> Iterator[list[Row]]:
    """Read the rows back in batches, each merged with the placeholder's values, and then remove the file."""
    with fs.open_file(placeholder[SPILL]) as file:
        for batch in pa.ipc.open_stream(file):
            yield [placeholder | row for row in batch.to_pylist()]
    fs.remove(placeholder[SPILL])


def batched(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += len(row.get("geometry") or b"")
        if len(batch) >= BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

"""Reading and writing the Parquet files of a table, one row group at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.journal import Journal

GROUP_ROWS = 8192
GROUP_BYTES = 32 << 20
UNREADABLE = (OSError, pa.ArrowException, UnicodeError)
"""What pyarrow raises for a damaged file."""

Ids = NDArray[np.bytes_]


@contextmanager
def open_parquet(path: AnyPath) -> Iterator[pq.ParquetFile]:
    with fs.open_file(path) as file:
        yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)


def row_groups(path: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """With those of the `columns` that the file has."""
    with open_parquet(path) as file:
        columns = columns and [name for name in columns if name in file.schema_arrow.names]
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def row_group(path: Path, group: int) -> pa.Table:
    with open_parquet(path) as file:
        return file.read_row_group(group, use_threads=False)


def read_schema(path: Path) -> pa.Schema:
    with open_parquet(path) as file:
        return file.schema_arrow


def write_groups(path: Path, schema: pa.Schema, chunks: Iterable[pa.Table], temporary: Path | None = None) -> None:
    """Replace `path` atomically. Chunks are joined but never split, so an item's rows stay in one row group."""
    with (
        replacing(path, temporary) as target,
        fs.open_file(target, "wb") as file,
        pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for group in _joined(_conformed(chunk, schema) for chunk in chunks):
            writer.write_table(group, row_group_size=len(group))


def journal_rows(journal: Journal) -> Iterator[pa.Table]:
    """The journal's rows, put back in listing order within each row group."""
    for group in _joined(pa.table(batch) for batch in journal.batches()):
        yield group.sort_by("_order").select(journal.table_schema.names)


def replaced_ids(journal: Journal) -> Ids:
    """The sorted ids of the stored items that the journal's rows replace."""
    groups = _joined(pa.table(batch).select(["item_id", "_replaces"]) for batch in journal.batches())
    found = [_ids(column.drop_null()) for group in groups for column in group.columns]
    ids = np.concatenate(found) if found else np.empty(0, "S32")
    ids.sort()
    return ids


def among(rows: pa.Table, ids: Ids) -> NDArray[np.bool_]:
    own = _ids(rows["item_id"])
    return np.searchsorted(ids, own, "left") < np.searchsorted(ids, own, "right")


def _conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Rows of an earlier release get nulls in the columns that were added since."""
    columns = [rows[name] if name in rows.column_names else pa.nulls(len(rows)) for name in schema.names]
    return pa.table(columns, schema.names).cast(schema)


def _ids(column: pa.ChunkedArray) -> Ids:
    return np.array(column.to_pylist(), dtype="S32")


def _joined(chunks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = size = 0
    for chunk in chunks:
        if len(chunk):
            held.append(chunk)
            rows, size = rows + len(chunk), size + chunk.nbytes
        if rows >= GROUP_ROWS or size >= GROUP_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, rows, size = [], 0, 0
    if held:
        yield pa.concat_tables(held).combine_chunks()

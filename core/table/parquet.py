"""Reading and writing the Parquet files of a table, one row group at a time."""

import errno
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mmtool.core.errors import Unreachable, WriteFailure, describe
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.journal import ORDER, REPLACES, Journal
from mmtool.core.table.spec import EMBEDDING, read_footer
from mmtool.core.table.values import common_type, promoted

GROUP_ROWS = 8192
GROUP_BYTES = 32 << 20
UNREADABLE = (OSError, pa.ArrowException, UnicodeError)
"""What pyarrow raises for a file that is damaged, or that the system cannot read. See `raise_unless_damage`."""

_ODD_FACTORS = np.array([pow(0x9E3779B97F4A7C15, power, 1 << 64) for power in range(1, 5)], np.uint64)

Ids = NDArray[np.bytes_]


def raise_unless_damage(error: Exception, path: AnyPath) -> None:
    """Raise for an I/O error, which does not mean that the file is corrupt. pyarrow's format errors have no errno."""
    if isinstance(error, Unreachable | MemoryError) or getattr(error, "errno", None) not in (None, errno.ENOENT):
        raise WriteFailure(
            f"Cannot read {path}: {describe(error)}.\nNothing is lost. Put that right and run the same command."
        ) from error


@contextmanager
def open_parquet(path: AnyPath) -> Iterator[pq.ParquetFile]:
    with fs.open_file(path) as file:
        yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)


@contextmanager
def map_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """As `open_parquet`, with no copy of the file's pages. For reading many in several threads."""
    with fs.utf8_local_path(path) as name, pa.memory_map(name) as file:
        yield pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)


def row_groups(path: AnyPath, columns: list[str] | None = None) -> Iterator[pa.Table]:
    """Read each row group. Any of the `columns` that the file lacks are left out."""
    with open_parquet(path) as file:
        columns = columns and [name for name in columns if name in file.schema_arrow.names]
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def row_group(path: Path, group: int) -> pa.Table:
    with open_parquet(path) as file:
        return file.read_row_group(group, use_threads=False)


def read_schema(path: AnyPath) -> pa.Schema:
    with open_parquet(path) as file:
        return file.schema_arrow


def write_groups(path: Path, schema: pa.Schema, chunks: Iterable[pa.Table], temporary: Path | None = None) -> None:
    """Replace `path` atomically. Chunks are joined but never split, so an item's rows stay in one row group."""
    with (
        replacing(path, temporary) as target,
        fs.open_file(target, "wb") as file,
        pq.ParquetWriter(file, schema, write_page_checksum=True, **_encoding(schema)) as writer,
    ):
        for group in _joined(_conformed(chunk, schema) for chunk in chunks):
            writer.write_table(group, row_group_size=len(group))


def _encoding(schema: pa.Schema) -> dict[str, Any]:
    """Vectors hardly compress, and a search reads them in half the time when they are stored plainly."""
    if EMBEDDING not in schema.names or not pa.types.is_fixed_size_list(schema.field(EMBEDDING).type):
        return {"compression": "zstd"}
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    return {"compression": dict.fromkeys(flat, "zstd"), "use_dictionary": flat, "write_statistics": flat}


def journal_rows(journal: Journal, schema: pa.Schema) -> Iterator[pa.Table]:
    """The journal's rows, in listing order within each row group, after the stored rows that were revised."""
    ordered = schema.append(pa.field(ORDER, pa.int64()))
    batches = (pa.table(batch.filter(batch["item_id"].is_valid())) for batch in journal.batches())
    for group in _joined(_conformed(batch, ordered) for batch in batches):
        yield group.take(pc.sort_indices(group[ORDER].fill_null(0))).select(schema.names)


def merged_rows(files: Iterable[Path], journal: Journal, schema: pa.Schema) -> Iterator[pa.Table]:
    """The files' rows that the journal does not replace, then the journal's."""
    for path in files:
        yield from rows_without(path, replaced_ids(journal))
    yield from journal_rows(journal, schema)


def successors(path: Path, journal: Journal, schema: pa.Schema) -> list[pa.Table]:
    """The journal's rows for the items that the file holds under a former id."""
    stored = np.unique(np.concatenate([ids_of(rows) for rows in row_groups(path, ["item_id"])]))
    groups = journal_rows(journal, schema.append(pa.field(REPLACES, pa.string())))
    return [moved for rows in groups if len(moved := rows.filter(among(rows, stored, REPLACES)))]


def widened(schema: pa.Schema, names: Collection[str], files: Sequence[Path], journal: Journal | None) -> pa.Schema:
    """The schema, with types for the named columns that hold the values of the files and of the journal."""

    def columns(name: str) -> Iterator[pa.ChunkedArray]:
        yield from (group[name] for path in files for group in row_groups(path, [name]) if group.num_columns)
        yield from (pa.chunked_array([batch[name]]) for batch in (journal.batches() if journal else ()))

    if not names:
        return schema
    schemas = [*map(read_schema, files), *(batch.schema for batch in (journal.batches() if journal else ()))]
    for name in names:
        kinds = {other.field(name).type for other in (schema, *schemas) if name in other.names}
        if len(kinds) > 1 or pa.null() in kinds:
            schema = schema.set(schema.get_field_index(name), pa.field(name, common_type(partial(columns, name))))
    return schema


def replaced_ids(journal: Journal, columns: Sequence[str] = ("item_id", REPLACES)) -> Ids:
    """The sorted ids of the stored items that the journal's rows replace."""
    groups = _joined(pa.table(batch).select(list(columns)) for batch in journal.batches())
    arrays = [_ids(column.drop_null().unique()) for group in groups for column in group.columns]
    ids = np.concatenate(arrays) if arrays else np.empty(0, "S32")
    ids.sort()
    return ids


def may_overlap(paths: Iterable[Path]) -> bool:
    """Whether two of the files may hold one item. It compares 64-bit hashes, and is far quicker than making sure."""
    hashes = [np.empty(0, np.uint64)]
    for rows in (rows for path in paths for rows in row_groups(path, ["item_id"]) if len(rows)):
        ids = rows["item_id"].unique().cast(pa.binary(32))
        hashes.append(np.frombuffer(ids.buffers()[1], np.uint64, 4 * len(ids)).reshape(-1, 4) @ _ODD_FACTORS)
    everything = np.sort(np.concatenate(hashes))
    return bool((everything[1:] == everything[:-1]).any())


def ids_seen_before(path: Path, seen: sqlite3.Connection) -> Ids:
    """Add the file's ids to the SQLite table `seen`. Returns those that it held already, sorted."""
    keys = sorted({key for rows in row_groups(path, ["item_id"]) for key in rows["item_id"].to_pylist()})
    insert = "INSERT OR IGNORE INTO seen VALUES (?)"
    return np.array([key for key in keys if not seen.execute(insert, (key,)).rowcount], "S32")


def ids_of(rows: pa.Table) -> Ids:
    return _ids(rows["item_id"])


def among(rows: pa.Table, ids: Ids, column: str = "item_id") -> NDArray[np.bool_]:
    """For each row, whether its id is one of the sorted `ids`."""
    row_ids = _ids(rows[column])
    return np.searchsorted(ids, row_ids, "left") < np.searchsorted(ids, row_ids, "right")


def rows_without(path: Path, ids: Ids) -> Iterator[pa.Table]:
    for rows in row_groups(path):
        yield rows.filter(~among(rows, ids))


def count_among(path: Path, ids: Ids) -> tuple[int, int]:
    """How many rows have one of the ids, and how many there are."""
    masks = [among(rows, ids) for rows in row_groups(path, ["item_id"])]
    return sum(int(mask.sum()) for mask in masks), sum(len(mask) for mask in masks)


def is_outdated(part: Path, schema: pa.Schema) -> bool:
    stored = read_schema(part)
    return bool(not stored.equals(schema) or read_footer(stored, part) != read_footer(schema, part))


def _conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Rows of an earlier release get nulls in the columns that were added since."""
    present = set(rows.column_names)
    columns = [promoted(rows[f.name], f.type) if f.name in present else pa.nulls(len(rows), f.type) for f in schema]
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

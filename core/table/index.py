"""An index of stored items. It lives in a temporary SQLite file so that memory stays flat at any size."""

import sqlite3
from itertools import repeat
from typing import NamedTuple

import pyarrow as pa

_COLUMNS = ["item_id", "item_stamp", "work_id", "path", "error"]


def scratch_database() -> sqlite3.Connection:
    """A private database that SQLite spills to disk and deletes. Its 64 MB of memory hold a million keys."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -64000")
    return database


class Entry(NamedTuple):
    key: str
    stamp: str
    error: str | None
    file: int
    chunk: int
    """A row group of a Parquet file, or a frame's offset in a journal."""


class ItemIndex:
    """The latest entry for a key is the one that counts. Callers hold a lock."""

    def __init__(self) -> None:
        self._database = scratch_database()
        self._database.execute("CREATE TABLE items (key, stamp, work, path, error, file, chunk)")
        self._indexed: set[str] = set()

    def add(self, rows: pa.Table | pa.RecordBatch, file: int, chunk: int) -> None:
        columns = (rows[name].to_pylist() for name in _COLUMNS)
        items: dict[str, tuple[object, ...]] = {}
        for values in zip(*columns, repeat(file), repeat(chunk), strict=False):
            if values[0] not in items or values[4] is not None:  # one failed row fails the item
                items[values[0]] = values
        self._database.executemany("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?)", items.values())

    def forget(self, file: int) -> None:
        self._database.execute("DELETE FROM items WHERE file = ?", (file,))

    def by_key(self, key: str) -> Entry | None:
        found = self._select("key", "key = ? ORDER BY rowid DESC LIMIT 1", key)
        return found[0] if found else None

    def by_work(self, work: str) -> list[Entry]:
        """A few items that did this work without error. Any of them may have been replaced since."""
        return self._select("work, path", "work = ? AND error IS NULL LIMIT 4", work)

    def by_work_and_path(self, work: str, path: str) -> list[Entry]:
        return self._select("work, path", "work = ? AND path = ? ORDER BY rowid DESC LIMIT 64", work, path)

    def _select(self, index: str, condition: str, *values: str) -> list[Entry]:
        if index not in self._indexed:  # built on first use: sorting once beats inserting into a tree
            self._database.execute(f"CREATE INDEX index{len(self._indexed)} ON items ({index})")
            self._indexed.add(index)
        query = f"SELECT key, stamp, error, file, chunk FROM items WHERE {condition}"
        return [Entry(*row) for row in self._database.execute(query, values)]

    def close(self) -> None:
        self._database.close()

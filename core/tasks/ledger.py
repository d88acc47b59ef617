"""A record of the files that mmtool wrote into a folder, to tell them from a person's and from another table's.

Each such folder has a hidden file of JSON lines, in which the last line for a name counts. A file with no line is
treated as a person's, so losing the ledger loses no work.
"""

import fcntl
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mmtool.core.storage import fs
from mmtool.core.storage.names import LEDGER, digest
from mmtool.core.storage.urls import is_url
from mmtool.core.table.index import scratch_database

Entry = dict[str, Any]


class Ledger:
    def __init__(self, table: str) -> None:
        """`table` is the real path or the URL of the table that is being exported."""
        self._table = table
        self._lock = threading.Lock()
        self._database = scratch_database()
        self._database.executescript(
            "CREATE TABLE entries (file PRIMARY KEY, entry) WITHOUT ROWID;"
            "CREATE TABLE folders (folder PRIMARY KEY, bytes_read) WITHOUT ROWID"
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Ledger, (self._table,)

    def entry(self, path: Path) -> Entry:
        """The file's entry, or an empty one if it has none."""
        with self._lock:
            self._read_new_lines(path.parent)
            key = digest(str(path.parent), path.name)
            row = self._database.execute("SELECT entry FROM entries WHERE file = ?", (key,)).fetchone()
        return dict(json.loads(row[0])) if row else {}

    def latest(self, path: Path) -> Entry:
        """The last entry that this table made for any file with the same folder and extension as `path`."""
        return self.entry(path.with_name(_latest_name(self.table_id(path), path.name)))

    def table_id(self, path: Path) -> str:
        """A digest of the table's path relative to the file's folder, so it survives moving or copying a project."""
        is_local = self._table and not is_url(self._table)
        return digest(os.path.relpath(self._table, fs.real_path(path.parent)) if is_local else self._table)[:12]

    @contextmanager
    def writing(self, path: Path, entry: Entry) -> Iterator[None]:
        """Lock the folder's ledger while the block writes the file, and then record the entry."""
        with fs.open_to_append(path.parent / LEDGER) as file:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield
            # The line break comes first, so that a line cut short by a killed process cannot corrupt the next.
            file.write(b"\n" + json.dumps({"name": path.name, "table": self.table_id(path), **entry}).encode())

    def _read_new_lines(self, folder: Path) -> None:
        key, path = digest(str(folder)), folder / LEDGER
        row = self._database.execute("SELECT bytes_read FROM folders WHERE folder = ?", (key,)).fetchone()
        if not fs.is_file(path) or fs.size(path) <= (end := row[0] if row else 0):
            return
        with fs.open_file(path) as file:
            file.seek(end)
            for line in file:
                with suppress(ValueError, LookupError, TypeError):
                    entry = json.loads(line)
                    names = entry["name"], _latest_name(entry["table"], entry["name"])
                    keyed = [(digest(str(folder), name), line) for name in names]
                    self._database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", keyed)
                    end = file.tell()
        self._database.execute("INSERT OR REPLACE INTO folders VALUES (?, ?)", (key, end))


def entries_in(folder: str) -> Iterator[Entry]:
    """Every line of the folder's ledger, the oldest first."""
    with suppress(OSError), fs.open_file(os.path.join(folder, LEDGER)) as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError):
                entry = json.loads(line)
                if os.path.basename(entry["name"]) == entry["name"]:
                    yield entry


def _latest_name(table_id: str, name: str) -> str:
    return f"{LEDGER}-{table_id}{os.path.splitext(name)[1]}"

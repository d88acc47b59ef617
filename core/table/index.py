"""An index of stored items. It lives in a temporary SQLite file so that memory stays flat at any size."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from mmtool.core.storage.names import digest
from mmtool.core.table.identity import Stamp

_COLUMNS = ["item_id", "item_stamp", "work_id", "path", "error"]
_PAGE = 4096


def scratch_database() -> sqlite3.Connection:
    """A private database that SQLite spills to disk and deletes. Its 64 MB of memory hold a million keys."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -64000")
    return database


def question_of(prompts: Iterable[str]) -> str:
    return digest(*sorted(prompts))


class Entry(NamedTuple):
    key: str
    stamp: Stamp
    error: str | None
    work: str | None
    path: str
    question: str
    """A digest of the item's prompts, if it is a dataset row with columns. Otherwise empty."""
    file: int
    chunk: int
    """A row group of a Parquet file, or a frame's offset in a journal."""
    is_gone: bool
    is_rejected: bool


class ItemIndex:
    """The latest entry for a key is the one that counts. Callers hold a lock."""

    def __init__(self, question_column: str | None, marks: Sequence[str] | None) -> None:
        self._database = scratch_database()
        self._database.execute(
            "CREATE TABLE items (key, stamp, work, path, error, question, grp, file, chunk, gone, rejected)"
        )
        self._indexed: set[str] = set()
        self._question_column, self._marks = question_column, marks or ("", "")
        self.origins: set[str] = set()
        self.has_groups = self.has_errors = False
        self._good: Counter[str] = Counter()
        self._totals: dict[str, int] = {}
        """By remote partition tag: `_good` counts the items that succeeded, and `_totals` all of its items."""

    def add(self, rows: pa.Table | pa.RecordBatch, file: int, chunk: int) -> None:
        items: dict[str, tuple[str, str, str | None, str, str | None]] = {}
        for values in zip(*(rows[name].to_pylist() for name in _COLUMNS), strict=True):
            if values[0] is not None and (values[0] not in items or values[4] is not None):  # an error row wins
                items[values[0]] = values
        stamps = {key: Stamp.parse(values[1]) for key, values in items.items()}
        questions = self._questions(rows, {key for key, stamp in stamps.items() if stamp.variant})
        for key, stamp in stamps.items():
            if "@" in stamp.content and items[key][4] is None:
                tag, _, total = stamp.content.rpartition("@")[2].partition(":")
                self._good[tag] += 1
                self._totals |= {tag: int(total)} if total else {}
        self.origins.update(stamp.origin for stamp in stamps.values())
        self.has_groups |= any(stamp.group for stamp in stamps.values())
        self.has_errors |= rows["error"].null_count < len(rows)
        gone, rejected = (
            set(rows["item_id"].filter(rows[name]).to_pylist()) if name in rows.column_names else set()
            for name in self._marks
        )
        entries = (
            (
                *(key, stamp, work, _normalized(path), error, questions.get(key, ""), stamps[key].group or None),
                *(file, chunk, key in gone, key in rejected),
            )
            for key, stamp, work, path, error in items.values()
        )
        self._database.executemany("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", entries)

    def finished(self) -> dict[str, int]:
        """The item count of each remote partition whose items are all stored without error."""
        return {tag: total for tag, total in self._totals.items() if self._good[tag] == total}

    def forget(self, file: int) -> None:
        self._good.clear()
        self._database.execute("DELETE FROM items WHERE file = ?", (file,))

    def by_key(self, key: str) -> Entry | None:
        entries = self._select("key", "key = ? ORDER BY rowid DESC LIMIT 1", key)
        return entries[0] if entries else None

    def by_group(self, group: str) -> list[Entry]:
        """The items for one image and question. If there are several, they differ only in their kept columns."""
        first = self.by_key(group)
        others = self._latest(self._select("grp", "grp = ?", group)) if self.has_groups else []
        return [first, *others] if first and not first.stamp.group else others

    def by_path(self, path: str, question: str | None) -> list[Entry]:
        if question is None:
            return self._latest(self._select("path, question", "path = ?", _normalized(path)))
        return self._latest(self._select("path, question", "path = ? AND question = ?", _normalized(path), question))

    def by_work(self, work: str) -> list[Entry]:
        """A few items that did this work without error. Any of them may have been replaced since."""
        return self._select("work", "work = ? AND error IS NULL LIMIT 4", work)

    def all_by_work(self, work: str, files: int) -> list[Entry]:
        """Every entry with this work in the first `files` files, replaced since or not."""
        return self._select("work, file", "work = ? AND file < ?", work, files)

    def keys_after(self, position: int) -> list[tuple[int, str]]:
        """The next page of entries' positions and keys, without those that are marked as gone."""
        query = f"SELECT rowid, key FROM items WHERE rowid > ? AND NOT gone ORDER BY rowid LIMIT {_PAGE}"
        return self._database.execute(query, (position,)).fetchall()

    def by_work_and_path(self, work: str, path: str) -> list[Entry]:
        return self._latest(self._select("work, path", "work = ? AND path = ?", work, _normalized(path)))

    def failed_after(self, key: str) -> list[Entry]:
        """The next page of error entries, in the order of their keys. Any of them may have been replaced since."""
        if not self.has_errors:
            return []
        return self._select("key", f"key > ? AND error IS NOT NULL ORDER BY key LIMIT {_PAGE}", key)

    def _questions(self, rows: pa.Table | pa.RecordBatch, keys: set[str]) -> dict[str, str]:
        prompts = defaultdict(list)
        if keys and self._question_column:
            for key, prompt in zip(rows["item_id"].to_pylist(), rows[self._question_column].to_pylist(), strict=True):
                prompts[key].append(prompt or "")
        return {key: question_of(texts) for key, texts in prompts.items() if key in keys}

    def _latest(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in entries if self.by_key(entry.key) == entry]

    def _select(self, index: str, condition: str, *values: object) -> list[Entry]:
        if index not in self._indexed:  # built on first use: sorting once beats inserting into a tree
            self._database.execute(f"CREATE INDEX index{len(self._indexed)} ON items ({index})")
            self._indexed.add(index)
        query = (
            f"SELECT key, stamp, error, work, path, question, file, chunk, gone, rejected FROM items WHERE {condition}"
        )
        return [Entry(key, Stamp.parse(stamp), *rest) for key, stamp, *rest in self._database.execute(query, values)]

    def close(self) -> None:
        self._database.close()


def _normalized(path: str) -> str:
    return path.removeprefix("./")

"""An open table: what it already holds, and a background thread that saves what is added."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from mmtool.core.table import parquet
from mmtool.core.table.identity import Identity
from mmtool.core.table.index import Entry, ItemIndex
from mmtool.core.table.journal import ORDER, REPLACES, SPILL, Journal, unspilled
from mmtool.core.table.spec import Row, TableSpec
from mmtool.core.table.store import Store

SAVE_SECONDS = 0.5
MAX_UNSAVED_ITEMS = 4096
PART_ROWS = 100_000
PART_BYTES = 512 << 20


class Table:
    """Only the saver thread writes. Signals arrive in the main thread, so they cannot cut a write short."""

    def __init__(self, store: Store, spec: TableSpec) -> None:
        self.schema, self.marks, self.positions = spec.schema, spec.marks, spec.positions
        self._store = store
        self._lock = threading.Condition()
        self._item_index = ItemIndex(spec.question_column, spec.marks)
        self._widening = spec.evolution.widening
        self._has_result = self._saved_result = False
        self._files: list[Path | Journal | None] = []
        self._journal: Journal | None = None
        self._journal_rows = 0
        self._cached: tuple[tuple[int, int], pa.Table | pa.RecordBatch | None] = ((-1, -1), None)
        self._unsaved: list[list[Row]] = []
        self._recent: dict[str, list[Row]] = {}
        self._failure: Exception | None = None
        self._closing = False
        self._wake = threading.Event()
        for path in store.begin(spec):
            self._index(path)
        self.had_rows, self._files_at_start = bool(self._files), len(self._files)
        self.origins = frozenset(self._item_index.origins)
        """The `Stamp.origin` values of the rows that the table held when it was opened."""
        self.finished = self._item_index.finished()
        self._saver = threading.Thread(target=self._keep_saving, name="mmtool-saver", daemon=True)
        self._saver.start()

    def entry(self, key: str) -> Entry | None:
        if not self.had_rows:
            return None
        with self._lock:
            return self._item_index.by_key(key)

    def group(self, group: str) -> list[Entry]:
        with self._lock:
            return self._item_index.by_group(group)

    def at_path(self, path: str, question: str | None) -> list[Entry]:
        with self._lock:
            return self._item_index.by_path(path, question)

    def at_path_with_work(self, path: str, work: str) -> list[Entry]:
        with self._lock:
            return self._item_index.by_work_and_path(work, path)

    def had_work(self, work: str) -> list[Entry]:
        """The entries with this work when the table was opened."""
        with self._lock:
            return self._item_index.all_by_work(work, self._files_at_start)

    def keys(self) -> Iterator[str]:
        """The key of every item that is not gone, at least once."""
        position = 0
        while True:
            with self._lock:
                if not (page := self._item_index.keys_after(position)):
                    return
            yield from (key for _, key in page)
            position = page[-1][0]

    def failed(self) -> Iterator[Entry]:
        last = ""
        while True:
            with self._lock:
                if not (page := self._item_index.failed_after(last)):
                    return
            yield from (entry for entry in page if self.entry(entry.key) == entry)
            last = page[-1].key

    def rows(self, entry: Entry) -> list[Row]:
        """The entry's rows, or none if they have been replaced since. For a spilled item, only the first batch."""
        with self._lock:
            place = (entry.file, entry.chunk)
            if self._cached[0] != place:
                self._cached = (place, self._read(*place))
            chunk = self._cached[1]
        rows = [] if chunk is None else chunk.filter(pc.equal(chunk["item_id"], entry.key)).to_pylist()
        return [dict.fromkeys(self.schema.names) | row for row in rows]

    def same_work(self, work: str) -> list[Row]:
        """The rows of any item that did this work without error."""
        with self._lock:
            if work in self._recent:
                return self._recent[work]
            for entry in self._item_index.by_work(work):
                rows = self.rows(self._item_index.by_key(entry.key) or entry)
                if rows and all(row["work_id"] == work and row["error"] is None for row in rows):
                    return rows
        return []

    def add(
        self, item: Identity, order: int, work: str | None, results: Sequence[Row], *, succeeded: bool = True
    ) -> list[Row]:
        """Store an item's rows, all or none, in place of any that it had. Returns them with every column."""
        identity = {"path": item.path, "item_id": item.key, "item_stamp": str(item.stamp), "work_id": work}
        names = self.schema.names
        rows = [{name: identity.get(name, result.get(name)) for name in names} for result in results]
        with self._lock:
            notes = {ORDER: order, REPLACES: item.replaces, SPILL: results[0].get(SPILL) if results else None}
            self._enqueue([row | notes for row in rows])
            self._has_result |= succeeded
            if work and all(row["error"] is None for row in rows):
                self._recent[work] = rows
        return rows

    def revise(self, key: str, rows: Sequence[Row]) -> None:
        """Store complete rows for an item that this run gives no others. With no rows, the item is removed."""
        with self._lock:
            self._enqueue(list(rows) or [{REPLACES: key}])

    def check(self) -> None:
        """Raise the error that stopped the saver thread, if there is one."""
        if isinstance(self._failure, OSError | sqlite3.Error):
            raise self._store.write_failure(self._failure) from self._failure
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Save and publish everything that was added."""
        self._closing = True
        self._wake.set()
        self._saver.join()
        with self._lock:
            self._item_index.close()
        self.check()

    def _enqueue(self, rows: list[Row]) -> None:
        while len(self._unsaved) >= MAX_UNSAVED_ITEMS and not self._failure:
            self._wake.set()
            self._lock.wait()
        self.check()
        self._unsaved.append(rows)

    def _keep_saving(self) -> None:
        try:
            while not self._closing:
                self._wake.wait(SAVE_SECONDS)
                self._wake.clear()
                self._save()
                if self._journal:
                    self._store.checkpoint(self._journal)
                if self._store.publishes_midway and self._journal_is_full():
                    with self._lock:
                        for path in self._publish():
                            self._index(path)
            self._save()
            self._publish()
        except Exception as error:
            with self._lock:
                self._failure = error
                self._lock.notify_all()

    def _save(self) -> None:
        with self._lock:
            if not self._unsaved:
                return
            rows = [row for item in self._unsaved for row in item]
            is_first_result, self._saved_result = self._has_result and not self._saved_result, self._has_result
            if self._journal is None:
                self._journal = self._store.new_journal(self.schema)
                self._files.append(self._journal)
            appended = [self._journal.append_together(unspilled(row)) for row in rows if row.get(SPILL)]
            if plain := [row for row in rows if not row.get(SPILL)]:
                appended.append(self._journal.append(plain, self._widening))
            for offset, batch in appended:
                self._item_index.add(batch, self._files.index(self._journal), offset)
                self._journal_rows += len(batch)
            self._unsaved, self._recent = [], {}
            self._lock.notify_all()
        self._journal.sync()
        if is_first_result:
            self._store.saved_first_result()

    def _journal_is_full(self) -> bool:
        limit = min(PART_BYTES, self._store.part_bytes)
        return self._journal is not None and (self._journal_rows >= PART_ROWS or self._journal.size >= limit)

    def _publish(self) -> list[Path]:
        with self._lock:
            journal, self._journal, self._journal_rows = self._journal, None, 0
            if journal is None:
                return []
            self._files[self._files.index(journal)] = None
            return self._store.publish(journal)

    def _index(self, path: Path) -> None:
        # Reading a column verifies its checksums. Nested ones can be huge (features), so they are left out.
        plain = [field.name for field in self.schema if not pa.types.is_nested(field.type)]
        self._files.append(path)
        try:
            for number, rows in enumerate(parquet.row_groups(path, plain)):
                self._item_index.add(rows, len(self._files) - 1, number)
        except parquet.UNREADABLE as error:
            self._store.damaged(path, error)
            self._item_index.forget(len(self._files) - 1)

    def _read(self, file: int, chunk: int) -> pa.Table | pa.RecordBatch | None:
        source = self._files[file]
        if not isinstance(source, Path):
            return source and source.read(chunk)
        try:
            return parquet.row_group(source, chunk)
        except (*parquet.UNREADABLE, IndexError) as error:  # rewritten since it was indexed
            parquet.raise_unless_damage(error, source)
            return None

"""A folder of parts in an object store, which has neither locks nor renames.

The parts form a last-writer-wins register for each item: its rows are those in the highest part that has any. A writer
only adds a part, or takes out rows that a higher part has too, so no race loses a row. Each writer ends by taking out
such rows until it finds none, so the last to end leaves none doubled.

A part grows by rolling: the whole journal goes up under a higher number, and then its predecessor is removed.
An --overwrite uploads its first part with a marker that voids all lower ones, and only then removes those.
"""

from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import UsageError
from mmtool.core.storage import fs, object_stores
from mmtool.core.storage.objects import Object
from mmtool.core.table import parquet
from mmtool.core.table.index import scratch_database
from mmtool.core.table.journal import REPLACES, Journal
from mmtool.core.table.layout import Remote
from mmtool.core.table.parts import number_of, part_name
from mmtool.core.table.remote_store import RemoteStore

_CHECKED_PARTS = 4


class RemoteFolderStore(RemoteStore):
    part_bytes = 32 << 20

    def __init__(self, output: Remote, overwrite: bool, sources: str, tag: str) -> None:
        super().__init__(output, overwrite, sources, tag)
        self._number: int | None = None
        """That of this run's latest part."""
        self._rolling: tuple[str, str, Path] | None = None
        """A journal's id, and the URL and the local copy of its part so far."""
        self._removed: set[bytes] = set()

    @property
    def publishes_midway(self) -> bool:
        return not self.keeps_old_table

    def close(self) -> None:
        try:
            if self._number is not None:
                self._settled()
        finally:
            super().close()

    def _published(self) -> list[Path]:
        self._remove_leftovers()
        self._check_remotely(self._output.objects()[:1])
        return self._settled()

    def _upload(self, journal: Journal) -> list[Path]:
        if not self._overwrite:
            self._remove_former(journal)
        schema, path = self._widened([], journal), self._new_path()
        rows = parquet.journal_rows(journal, schema)
        if (first := next(rows, None)) is None:
            return []
        parquet.write_groups(path, schema, chain([first], rows))
        before = self._output.objects() if self._number is None else []
        number = max([self._number or 0, *(number_of(self._name(found)) for found in before)]) + 1
        name = part_name(number, journal.id, self.lane)
        if replaces := self._overwrite and before:
            fs.write_bytes(empty := self._new_path(), b"")
            object_stores.upload(str(empty), self._output.marker_for(name))
        object_stores.upload(str(path), new := self._output.shown + name)
        if replaces:
            self._remove_leftovers()
        if self._number is None:
            self._check_rivals(new)
        if self._rolling and self._rolling[0] == journal.id:
            object_stores.remove(self._rolling[1])
            fs.remove(self._rolling[2])
        self._number, self._rolling = number, (journal.id, new, path)
        return [path]

    def _remove_leftovers(self) -> None:
        for url in self._output.leftovers():
            object_stores.remove(url)

    def _check_rivals(self, own: str) -> None:
        """Of two runs that begin at once with other settings, at least one sees the other here, and withdraws."""
        try:
            self._check_remotely([found for found in self._output.objects() if found.url != own][-_CHECKED_PARTS:])
        except UsageError:
            object_stores.remove(own)
            raise

    def _check_remotely(self, parts: list[Object]) -> None:
        for found in parts:
            with suppress(FileNotFoundError, pa.ArrowException):
                self._check(parquet.read_schema(found.url), found.url)

    def _remove_former(self, journal: Journal) -> None:
        """Rows that go under another id, or for good, go first. Nothing in the parts would show that they should."""
        ids = parquet.replaced_ids(journal, [REPLACES])
        while not self._removed.issuperset(ids):
            holders = [(found, path) for found, path in self._own_files() if parquet.count_among(path, ids)[0]]
            for found, path in holders:
                self._rewrite(found, path, ids, parquet.read_schema(path))
            if not holders:
                self._removed = set(ids)

    def _settled(self) -> list[Path]:
        while True:
            parts, is_changed = self._own_files(), False
            schema = self._widened([path for _, path in parts], None)
            with closing(scratch_database()) as seen:
                seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")
                for found, path in reversed(parts):
                    lost = parquet.ids_seen_before(path, seen)
                    if len(lost) or not parquet.read_schema(path).equals(schema):
                        self._rewrite(found, path, lost, schema)
                        is_changed = True
            if not is_changed:
                return [path for _, path in parts]

    def _rewrite(self, found: Object, path: Path, ids: parquet.Ids, schema: pa.Schema) -> None:
        """It does nothing if another lane has rewritten the part since, and so never brings back that lane's rows."""
        gone, total = parquet.count_among(path, ids)
        if gone == total:
            object_stores.remove(found.url)
        else:
            parquet.write_groups(new := self._new_path(), schema, parquet.rows_without(path, ids))
            object_stores.upload_if_unchanged(str(new), found.url, found)
            fs.remove(new)

    def _name(self, found: Object) -> str:
        return found.url[len(self._output.shown) :]

"""One Parquet file in an object store. Writers merge their rows into it by compare and swap."""

from itertools import chain
from pathlib import Path

from mmtool.core.errors import Unreachable
from mmtool.core.storage import fs, object_stores
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.remote_store import MAX_RACES, RemoteStore


class RemoteFileStore(RemoteStore):
    _first: tuple[Path, ...] = ()

    def _published(self) -> list[Path]:
        self._first = tuple(path for _, path in self._own_files())
        return list(self._first)

    def _upload(self, journal: Journal) -> list[Path]:
        for _ in range(MAX_RACES):
            now = [] if self._overwrite else self._own_files()
            seen = next(iter(self._output.objects() if self._overwrite else (found for found, _ in now)), None)
            old = [path for _, path in now]
            schema, merged, replaced = self._widened(old, journal), self._new_path(), parquet.replaced_ids(journal)
            kept = (rows for path in old for rows in parquet.rows_without(path, replaced))
            parquet.write_groups(merged, schema, chain(kept, parquet.journal_rows(journal, schema)))
            is_swapped = object_stores.upload_if_unchanged(str(merged), self._output.shown, seen)
            fs.remove(merged)
            if seen and old and old != list(self._first):  # the table still reads the first
                fs.remove(self._copies.pop(seen))
            if is_swapped:
                return []
        raise Unreachable("other runs keep replacing it; write side by side into a folder instead")

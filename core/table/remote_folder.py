"""A folder of parts in an object store, which has neither locks nor renames.

The last writer wins: an item's rows are those in the highest-numbered part that has any. A writer only adds rows, or
takes out rows that have been replaced, so no race loses a row. Each writer ends by taking out replaced rows until it
finds none, so the last to end leaves no duplicates.

To grow a part, the whole journal is uploaded under a higher number, and then the earlier upload is removed.
An --overwrite uploads its first part with a marker that voids all lower parts, and only then removes those.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from mmtool.core.errors import UsageError
from mmtool.core.storage import fs, object_stores
from mmtool.core.storage.objects import Object
from mmtool.core.table import parquet
from mmtool.core.table.index import scratch_database
from mmtool.core.table.journal import REPLACES, Journal
from mmtool.core.table.layout import Remote, number_of, part_name
from mmtool.core.table.remote_store import RemoteStore

_CHECKED_PARTS = 4


class RemoteFolderStore(RemoteStore):
    part_bytes = 32 << 20

    def __init__(self, output: Remote, overwrite: bool, sources: str, tag: str) -> None:
        super().__init__(output, overwrite, sources, tag)
        self._number: int | None = None
        """The number of this run's latest part."""
        self._latest: tuple[str, str, Path] | None = None
        """That part's journal id, URL and local copy."""
        self._retired_ids: set[bytes] = set()

    def close(self) -> None:
        try:
            if self._number is not None:
                with self._writing():
                    self._deduplicate()
        finally:
            super().close()

    def _recover(self) -> list[Path]:
        self._remove_leftovers()
        return self._deduplicate()

    def _commit(self, journal: Journal) -> list[Path]:
        if not self._overwrite:
            self._retire_former_ids(journal)
        schema, path = self._widened([], journal), self._new_path()
        rows = parquet.journal_rows(journal, schema)
        if (first := next(rows, None)) is None:
            return []
        parquet.write_groups(path, schema, chain([first], rows))
        earlier = self._output.files() if self._number is None else []
        number = max([self._number or 0, *map(number_of, earlier)]) + 1
        name = part_name(number, journal.id, self.lane)
        if replaces := self._overwrite and earlier:
            self._upload_bytes(b"", self._output.marker_for(name))
        object_stores.upload(str(path), url := self._name + name)
        if replaces:
            self._remove_leftovers()
        if self._number is None:
            self._check_other_writers(url)
        if self._latest and self._latest[0] == journal.id:
            object_stores.remove(self._latest[1])
            fs.remove(self._latest[2])
        self._number, self._latest = number, (journal.id, url, path)
        return [path]

    def _remove_leftovers(self) -> None:
        for url in self._output.leftovers():
            object_stores.remove(url)

    def _check_other_writers(self, uploaded: str) -> None:
        """If two runs with different settings start at once, at least one sees the other here and removes its part."""
        try:
            for url in [url for url in self._output.files() if url != uploaded][-_CHECKED_PARTS:]:
                with suppress(FileNotFoundError, pa.ArrowException):
                    self._check(url, url)
        except UsageError:
            object_stores.remove(uploaded)
            raise

    def _retire_former_ids(self, journal: Journal) -> None:
        """Take out the rows of items that were removed or have a new id, which a higher part would not hide.

        An item's new rows take the place of its old ones in the same upload, so a crash neither loses nor doubles it.
        """
        former = np.setdiff1d(parquet.replaced_ids(journal, [REPLACES]), parquet.replaced_ids(journal, ["item_id"]))
        while not self._retired_ids.issuperset(former):
            holders = {
                part: path for part, path in self._shard_copies().items() if parquet.count_among(path, former)[0]
            }
            for part, path in holders.items():
                schema = self._widened([path], journal)
                successors = parquet.successors(path, journal, schema)
                ids = np.sort(np.concatenate([former, *map(parquet.ids_of, successors)]))
                self._rewrite(part, ids, schema, successors)
            if not holders:
                self._retired_ids = set(former)

    def _deduplicate(self) -> list[Path]:
        """Take out the rows that a higher part replaces, and give all parts one schema. Returns their local copies."""
        while True:
            parts, is_changed = self._shard_copies(), False
            schema = self._widened(list(parts.values()), None)
            with closing(scratch_database()) as seen:
                seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")
                for part, path in reversed(parts.items()):
                    replaced = parquet.ids_seen_before(path, seen)
                    if len(replaced) or not parquet.read_schema(path).equals(schema):
                        self._rewrite(part, replaced, schema)
                        is_changed = True
            if not is_changed:
                return list(parts.values())

    def _rewrite(self, part: Object, without: parquet.Ids, schema: pa.Schema, added: Sequence[pa.Table] = ()) -> None:
        """The upload is conditional, so it never brings back rows that another shard has taken out meanwhile."""
        path = self._copies[part]
        gone, total = parquet.count_among(path, without)
        if gone == total and not added:
            object_stores.remove(part.url)
        else:
            parquet.write_groups(new := self._new_path(), schema, chain(parquet.rows_without(path, without), added))
            object_stores.upload_if_unchanged(str(new), part.url, part)
            fs.remove(new)

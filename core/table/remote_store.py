"""Outputs in an object store. The journal is a local scratch file, and its rows are uploaded twice a minute."""

import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from mmtool.core.errors import Unreachable, UsageError, describe
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.cache import cache_folder, uploading
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.storage.objects import Object
from mmtool.core.table import parquet
from mmtool.core.table.index import scratch_database
from mmtool.core.table.journal import REPLACES, Journal
from mmtool.core.table.layout import Remote, may_overlap, number_of, part_name
from mmtool.core.table.spec import check_resumable
from mmtool.core.table.store import Store, require_footer

UPLOAD_SECONDS = 30.0
MAX_RACES = 50
"""How many races with other writers a run may lose in a row before it gives up."""
_CHECKED_PARTS = 4


class RemoteStore(Store):
    """What a file and a folder share: the upload timer, and local copies of the stored files."""

    folder = Path("/")  # no project moves together with such an output
    _output: Remote

    def __init__(self, output: Remote, overwrite: bool, sources: str, tag: str) -> None:
        super().__init__(output, overwrite, sources, tag)
        self._scratch = tempfile.TemporaryDirectory(prefix="mmtool-")
        self._copies: dict[Object, Path] = {}
        self._uploaded, self._uploaded_at = ("", 0), time.monotonic()
        folder, _, name = output.shown.rpartition("/")
        self._note_path = f"{folder}/.{name or 'mmtool'}.restart"

    def side_file(self, ending: str) -> Path | None:
        with suppress(OSError):
            fs.make_folder(folder := cache_folder("runs"))
            return folder / f"{digest(self._name, self._tag)}.{ending}"
        return None

    def checkpoint(self, journal: Journal) -> None:
        is_due = time.monotonic() - self._uploaded_at >= UPLOAD_SECONDS and (journal.id, journal.size) != self._uploaded
        if is_due and not self.keeps_old_table:
            self._uploaded, self._uploaded_at = (journal.id, journal.size), time.monotonic()
            with self._replacing_old_table():
                self._commit(journal)

    def damaged(self, path: AnyPath, error: Exception) -> None:
        url = next((stored.url for stored, copy in self._copies.items() if copy == path), path)
        parquet.raise_unless_damage(error, url)
        raise UsageError(f"{url} is not readable Parquet ({describe(error)}). Remove it, and its items will be redone.")

    def close(self) -> None:
        self._scratch.cleanup()

    def _shard_copies(self) -> dict[Object, Path]:
        """The files that may hold this shard's items, from the lowest part to the highest, with their local copies."""
        for _ in range(MAX_RACES):
            listed = [stored for stored in self._output.objects() if may_overlap(stored.url, self.lane)]
            with suppress(FileNotFoundError):  # another writer has just removed or replaced one
                return {stored: self._copy(stored) for stored in listed}
        raise Unreachable(f"Other runs keep changing {self._name}. Wait for them.")

    def _copy(self, stored: Object) -> Path:
        """Each file is checked as it is downloaded, because no lock keeps out a run with other settings."""
        if stored not in self._copies:
            with fs.open_file(path := self._new_path(), "wb") as file:
                remote.download(stored.url, file)
            try:
                self._check(path, stored.url)
            except parquet.UNREADABLE as error:
                self.damaged(stored.url, error)
            self._copies[stored] = path
        return self._copies[stored]

    def _check(self, path: AnyPath, url: str) -> None:
        check_resumable(require_footer(parquet.read_schema(path), url), self._spec, self._name)

    def _new_path(self) -> Path:
        return Path(self._scratch.name, f"{uuid.uuid4().hex}.parquet")


class RemoteFileStore(RemoteStore):
    """One Parquet file. Writers merge their rows into it by compare and swap."""

    _indexed: tuple[Path, ...] = ()
    """The copy that the `Table` reads, which must stay until the run ends."""

    def _recover(self) -> list[Path]:
        self._indexed = tuple(self._shard_copies().values())
        return list(self._indexed)

    def _commit(self, journal: Journal) -> list[Path]:
        for _ in range(MAX_RACES):
            copies = {} if self._overwrite else self._shard_copies()
            stored = next(iter(self._output.objects() if self._overwrite else copies), None)
            old = list(copies.values())
            schema, merged = self._widened(old, journal), self._new_path()
            parquet.write_groups(merged, schema, parquet.merged_rows(old, journal, schema))
            is_swapped = object_stores.upload_if_unchanged(str(merged), self._name, stored)
            fs.remove(merged)
            if stored in copies and copies[stored] not in self._indexed:
                fs.remove(self._copies.pop(stored))
            if is_swapped:
                return []
        raise Unreachable("other runs keep replacing it; write side by side into a folder instead")


class RemoteFolderStore(RemoteStore):
    """A folder of parts in an object store, which has neither locks nor renames.

    The last writer wins: an item's rows are those in the highest-numbered part that has any. A writer only adds rows,
    or takes out rows that have been replaced, so no race loses a row. Each writer ends by taking out replaced rows
    until it finds none, so the last to end leaves no duplicates.

    To grow a part, the whole journal is uploaded under a higher number, and then the earlier upload is removed.
    An --overwrite uploads its first part with a marker that voids all lower parts, and only then removes those.
    """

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
            with uploading(self._output.marker_for(name)) as marker:
                fs.write_bytes(marker, b"")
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

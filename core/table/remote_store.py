"""Outputs in an object store. The journal is a local scratch file, and its rows are uploaded twice a minute."""

import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

from mmtool.core.errors import Unreachable, UsageError, describe
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.cache import cache_folder
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.storage.objects import Object
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import Remote, may_overlap
from mmtool.core.table.spec import check_resumable
from mmtool.core.table.store import Store, require_footer

UPLOAD_SECONDS = 30.0
MAX_RACES = 50
"""How many races with other writers a run may lose in a row before it gives up."""


class RemoteStore(Store):
    """What a file and a folder share: the upload timer, the restart note, and local copies of the stored files."""

    folder = Path("/")  # no project moves together with such an output
    _output: Remote
    _note_path: str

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

    def _write_note(self, note: bytes | None) -> None:
        if note is None:
            object_stores.remove(self._note_path)
        else:
            self._upload_bytes(note, self._note_path)

    def _upload_bytes(self, data: bytes, url: str) -> None:
        fs.write_bytes(path := self._new_path(), data)
        object_stores.upload(str(path), url)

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

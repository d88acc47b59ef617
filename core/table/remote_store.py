"""What an output in an object store needs in either shape. The journal is local, and is uploaded twice a minute."""

import logging
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import MmtoolError, Unreachable, UsageError, describe
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.cache import cache_folder
from mmtool.core.storage.names import digest
from mmtool.core.storage.objects import Object
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import Remote
from mmtool.core.table.parts import may_overlap
from mmtool.core.table.spec import Footer, OtherSettings, TableSpec, check_resumable, read_footer
from mmtool.core.table.store import Store, restart_note

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 30.0
MAX_RACES = 50
"""That a writer may lose in a row."""


class RemoteStore(Store, ABC):
    folder = Path("/")  # no project moves together with such an output

    def __init__(self, output: Remote, overwrite: bool, sources: str, tag: str) -> None:
        self._output, self._overwrite, self._sources, self._tag = output, overwrite, sources, tag
        self._scratch = tempfile.TemporaryDirectory(prefix="mmtool-")
        self._copies: dict[Object, Path] = {}
        self._uploaded, self._uploaded_at = ("", 0), time.monotonic()
        folder, _, name = output.shown.rpartition("/")
        self._restart_url = f"{folder}/.{name or 'mmtool'}.restart"
        self._restarted = False

    @abstractmethod
    def _published(self) -> list[Path]:
        """Local copies of the files whose rows count, checked against the settings."""

    @abstractmethod
    def _upload(self, journal: Journal) -> list[Path]:
        """Make all of the journal's rows visible. It is called again as the journal grows."""

    def stored_footer(self) -> Footer | None:
        objects = self._output.objects()
        return None if self._overwrite else next(filter(None, map(self._footer_of, objects)), None)

    def side_file(self, ending: str) -> Path | None:
        with suppress(OSError):
            fs.make_folder(folder := cache_folder("runs"))
            return folder / f"{digest(self._output.shown, self._tag)}.{ending}"
        return None

    def begin(self, spec: TableSpec) -> list[Path]:
        self._spec, self._note = spec, restart_note(spec.settings, self._sources)
        self._restarted = not self._tag and fs.exists(self._restart_url)
        if self._restarted and remote.read(self._restart_url) == self._note:  # an interrupted --overwrite goes on
            self._overwrite = False
        if not self._overwrite:
            try:
                return self._published()
            except OtherSettings:
                if (
                    self._tag
                    or not spec.is_derived
                    or (self.stored_footer() or {}).get("table") != spec.settings["table"]
                ):
                    raise
        self._overwrite, self.keeps_old_table = True, bool(self._output.objects())
        return []

    def new_journal(self, schema: pa.Schema) -> Journal:
        return Journal.create(tempfile.TemporaryFile(buffering=0), schema, overwrites=self._overwrite)

    def saved_first_result(self) -> None:
        self.keeps_old_table = False

    def checkpoint(self, journal: Journal) -> None:
        is_due = time.monotonic() - self._uploaded_at >= UPLOAD_SECONDS and (journal.id, journal.size) != self._uploaded
        if is_due and not self.keeps_old_table:
            self._save(journal)

    def publish(self, journal: Journal) -> list[Path]:
        try:
            if not self.keeps_old_table:
                return self._save(journal)
            log.warning("No item succeeded, so %s is left as it was.", self._output.shown)
            return []
        finally:
            journal.close()

    def completed(self) -> None:
        if self._restarted and not self._overwrite:
            object_stores.remove(self._restart_url)

    def damaged(self, path: Path, error: Exception) -> None:
        url = next((found.url for found, copy in self._copies.items() if copy == path), self._output.shown)
        parquet.raise_unless_damage(error, url)
        raise UsageError(f"{url} is not readable Parquet ({describe(error)}). Remove it, and its items will be redone.")

    def write_failure(self, error: Exception) -> MmtoolError:
        return MmtoolError(
            f"Cannot write {self._output.shown}: {describe(error)}.\n"
            "What was uploaded is kept. Put that right and run the same command to finish."
        )

    def close(self) -> None:
        self._scratch.cleanup()

    def _save(self, journal: Journal) -> list[Path]:
        self._uploaded, self._uploaded_at = (journal.id, journal.size), time.monotonic()
        written = self._upload(journal)
        if self._overwrite:
            fs.write_bytes(note := self._new_path(), self._note)
            object_stores.upload(str(note), self._restart_url)
            self._overwrite, self._restarted = False, True
        return written

    def _own_files(self) -> list[tuple[Object, Path]]:
        """With their local copies, from the lowest part to the highest."""
        for _ in range(MAX_RACES):
            listed = [own for own in self._output.objects() if may_overlap(own.url.rpartition("/")[2], self.lane)]
            with suppress(FileNotFoundError):  # another writer has just removed or replaced one
                return [(found, self._copy(found)) for found in listed]
        raise Unreachable(f"Other runs keep changing {self._output.shown}. Wait for them.")

    def _copy(self, found: Object) -> Path:
        if found not in self._copies:
            with fs.open_file(path := self._new_path(), "wb") as file:
                remote.download(found.url, file)
            self._copies[found] = path
            try:
                self._check(parquet.read_schema(path), found.url)
            except parquet.UNREADABLE as error:
                self.damaged(path, error)
        return self._copies[found]

    def _check(self, schema: pa.Schema, url: str) -> None:
        if read_footer(schema, url) is None:
            raise UsageError(f"mmtool did not write {url}. Choose another output, or replace it with --overwrite.")
        check_resumable(schema, self._spec, self._output.shown)

    def _footer_of(self, found: Object) -> Footer | None:
        try:
            footer = read_footer(parquet.read_schema(found.url), found.url)
        except parquet.UNREADABLE as error:  # gone, or damaged, which `begin` reports
            parquet.raise_unless_damage(error, found.url)
            return None
        if footer is None:
            raise UsageError(
                f"mmtool did not write {found.url}. Choose another output, or replace it with --overwrite."
            )
        return footer

    def _widened(self, files: list[Path], journal: Journal | None) -> pa.Schema:
        return parquet.widened(self._spec.schema, self._spec.evolution.widening, files, journal)

    def _new_path(self) -> Path:
        return Path(self._scratch.name, f"{uuid.uuid4().hex}.parquet")

"""A run's access to its output. `Store` has the rules that all outputs share, and `DiskStore` writes to a disk."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import MmtoolError, UsageError, describe
from mmtool.core.storage import fs, object_stores
from mmtool.core.storage.atomic import hidden_beside
from mmtool.core.storage.cache import uploading
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import Folder, Layout, Output, is_in_parts, may_overlap
from mmtool.core.table.spec import (
    FOOTER_KEY,
    Footer,
    OtherSettings,
    TableSpec,
    check_resumable,
    footer_metadata,
    read_footer,
)
from mmtool.core.table.writers import Writers

log = logging.getLogger(__name__)


class Store:
    """Checks the settings, and decides whether a run adds to the stored table or replaces it.

    A kind of output supplies `_recover`, `_commit` and `_note_path`. Without an output, as for `-o -`, the rows are
    kept only until the run ends.

    An overwrite keeps the old table until an item has succeeded. It then leaves a restart note, a digest of its
    settings and sources, so that the same command resumes the new table instead of starting again.
    """

    folder: Path | None = None
    """The real folder that the output lies in."""
    keeps_old_table = False
    """Whether this run would replace a table, but no item has succeeded yet."""
    lane = ""
    """The shard that this run writes; see `layout.may_overlap`. Set it before `begin`."""
    part_bytes = 1 << 62
    """A folder's journal is published when it reaches this size."""
    _output: Output | None = None
    _note_path: Path | str = ""
    """Where the restart note lies: a local path or a URL."""
    _stored_note: bytes | None = None

    def __init__(self, output: Output | None = None, overwrite: bool = False, sources: str = "", tag: str = "") -> None:
        self._output, self._overwrite, self._sources, self._tag = output, overwrite, sources, tag
        self._name = str(output.shown) if output else "-"

    @property
    def publishes_midway(self) -> bool:
        return is_in_parts(self._output) and not self.keeps_old_table

    def stored_footer(self) -> Footer | None:
        """The settings of the rows that this run would add to."""
        with self._writing():
            files = self._published_files()  # refuses a folder of other people's files, with or without --overwrite
            schema = None if self._overwrite else next(self._stored_schemas(files), None)
        return None if schema is None else read_footer(schema, self._name)

    def side_file(self, ending: str) -> Path | None:
        """A local path for a side file of this writer, if the output has a place for one."""
        return None

    def begin(self, spec: TableSpec) -> list[Path]:
        """Check the settings and recover what a killed run left. Returns local files with the rows to resume from."""
        self._spec = spec
        self._note = digest(footer_metadata(spec.settings)[FOOTER_KEY.decode()], self._sources).encode()
        with self._writing():
            with suppress(FileNotFoundError):
                self._stored_note = fs.read_bytes(self._note_path) if self._note_path else None
            if not self._overwrite or self._stored_note == self._note:
                self._overwrite = False
                try:
                    self._check_settings(self._published_files()[:1])
                    return self._recover()
                except OtherSettings:
                    if not self._may_derive_again():
                        raise
            self._overwrite, self.keeps_old_table = True, self._has_table()
        return []

    def new_journal(self, schema: pa.Schema) -> Journal:
        return Journal.create(tempfile.TemporaryFile(buffering=0), schema)

    def saved_first_result(self) -> None:
        """Called once the journal holds an item that succeeded. An overwrite may then replace the old table."""
        self.keeps_old_table = False

    def checkpoint(self, journal: Journal) -> None:
        """Called after each save. A store whose journal would be lost with this machine commits it here."""

    def publish(self, journal: Journal) -> list[Path]:
        """Commit the journal and close it. Returns local files that hold its rows."""
        with closing(journal), self._writing():
            if self.keeps_old_table:
                log.warning("No item succeeded, so %s is left as it was.", self._name)
                return []
            with self._replacing_old_table():
                return self._commit(journal)

    def damaged(self, path: AnyPath, error: Exception) -> None:
        """Deal with a file that cannot be read. If this returns, the file counts as empty."""

    def completed(self) -> None:
        """Called when every item of the job has its rows."""
        if self._overwrite:  # the old table is still there, and may have other settings
            return
        with self._writing():
            self._set_note(None)
            self._tidy()

    def tidy(self) -> None:
        """Merge small parts, without marking the job as complete."""
        with self._writing():
            self._tidy()

    def close(self) -> None:
        """Called last, whether or not the run succeeded."""

    def write_failure(self, error: Exception) -> MmtoolError:
        if self._output is None:
            return MmtoolError(f"Cannot write a scratch file in {tempfile.gettempdir()}: {describe(error)}.")
        return MmtoolError(
            f"Cannot write {self._name}: {describe(error)}.\n"
            "What was saved is kept. Put that right and run the same command to finish."
        )

    def _recover(self) -> list[Path]:
        """Check the files that may hold this shard's items, finish what killed runs left, and return local paths."""
        return []

    def _commit(self, journal: Journal) -> list[Path]:
        """Make the journal's rows visible in place of those that they replace. It must be safe to repeat."""
        return []

    def _tidy(self) -> None:
        """Clean up after a completed job."""

    def _lock(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _published_files(self) -> Sequence[AnyPath]:
        return self._output.files() if self._output else []

    def _has_table(self) -> bool:
        return bool(self._published_files())

    def _stored_schemas(self, files: Sequence[AnyPath]) -> Iterator[pa.Schema]:
        for path in files:
            try:
                schema = parquet.read_schema(path)
            except parquet.UNREADABLE as error:
                if not isinstance(error, FileNotFoundError):  # another writer may have just removed it
                    self.damaged(path, error)
                continue
            yield require_footer(schema, path)

    def _check_settings(self, files: Sequence[AnyPath]) -> None:
        for schema in self._stored_schemas(files):
            check_resumable(schema, self._spec, self._name)

    def _may_derive_again(self) -> bool:
        """A derived table with other settings is replaced without --overwrite, unless it is another kind of table."""
        if self._tag or not self._spec.is_derived:
            return False
        footers = (read_footer(schema, self._name) or {} for schema in self._stored_schemas(self._published_files()))
        return all(footer.get("table") == self._spec.settings.get("table") for footer in footers)

    def _set_note(self, note: bytes | None) -> None:
        if note == self._stored_note:
            return
        if note is None:
            (fs.remove if isinstance(self._note_path, Path) else object_stores.remove)(str(self._note_path))
        else:
            with uploading(self._note_path) as path:
                fs.write_bytes(path, note)
        self._stored_note = note

    @contextmanager
    def _replacing_old_table(self) -> Iterator[None]:
        """Wrap a step that makes rows durable. The first such step of an overwrite gives up the old table."""
        if self._overwrite:
            self._set_note(None)  # after a crash, an earlier overwrite must not resume from this run's rows
        yield
        if self._overwrite:
            self._set_note(self._note)
            self._overwrite = False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the output's lock, and turn I/O errors into a message for the user."""
        try:
            with self._lock():
                yield
        except MmtoolError:
            raise
        except parquet.UNREADABLE as error:
            raise self.write_failure(error) from error

    def _widened(self, files: Sequence[Path], journal: Journal | None) -> pa.Schema:
        return parquet.widened(self._spec.schema, self._spec.evolution.widening, files, journal)


class DiskStore(Store):
    """The journal lies beside the table, so its rows are safe before they are published.

    While an overwrite keeps the old table, its journal is a draft, which no later run reads.
    """

    _output: Layout

    def __init__(self, layout: Layout, overwrite: bool, sources: str, tag: str) -> None:
        super().__init__(layout, overwrite, sources, tag)
        self.folder = layout.path.parent
        self._note_path = layout.side_file("restart")
        self._writers = Writers(layout, tag)
        self._held = ExitStack()
        self._held.enter_context(self._writers.joined())

    def side_file(self, ending: str) -> Path:
        return self._writers.side_file(ending)

    def new_journal(self, schema: pa.Schema) -> Journal:
        path = self.side_file("draft" if self.keeps_old_table else "journal")
        return Journal.create_at(path, schema, overwrites=self._overwrite, shard=self.lane)

    def saved_first_result(self) -> None:
        with self._replacing_old_table():
            if self.keeps_old_table:
                fs.rename(self.side_file("draft"), path := self.side_file("journal"))
                fs.sync(path.parent)
        super().saved_first_result()

    def damaged(self, path: AnyPath, error: Exception) -> None:
        if isinstance(error, FileNotFoundError):  # another shard has replaced all of its rows
            return
        parquet.raise_unless_damage(error, path)
        if not isinstance(self._output, Folder):
            raise UsageError(
                f"{self._name} exists and is not readable Parquet ({describe(error)}).\n"
                "Choose another output, or replace it with --overwrite."
            ) from error
        aside = hidden_beside(Path(path), "damaged")
        fs.rename(path, aside)
        log.warning("%s is damaged. It is set aside as %s, and its items will be redone.", path, aside.name)

    def close(self) -> None:
        with self._held, suppress(OSError):
            fs.remove(self.side_file("draft"))

    def _recover(self) -> list[Path]:
        self._check_settings(self._shard_files())
        self._writers.announce(self._spec.schema)
        self._commit_left_journals()
        return self._shard_files()

    def _commit(self, journal: Journal, path: Path | None = None) -> list[Path]:
        """`path` is that of a journal which another run left."""
        path, written = path or self.side_file("journal"), []
        if next(journal.batches(), None):
            if journal.overwrites:
                for other in set(self._writers.orphans("journal")) - {path}:
                    fs.remove(other)
            schema = self._widened([] if journal.overwrites else self._output.files(), journal)
            written = self._output.publish(journal, schema)
        journal.close()
        fs.remove(path)
        return written

    def _tidy(self) -> None:
        if isinstance(self._output, Folder) and not self._writers.live_locks():
            for leftover in self._writers.orphans("decoding"):
                fs.remove(leftover)
            while self._output.start_compaction(self._widened(self._output.files(), None)):
                self._commit_left_journals()

    def _lock(self) -> AbstractContextManager[None]:
        return self._writers.folder_lock()

    def _has_table(self) -> bool:
        return super()._has_table() or bool(self._writers.orphans("journal"))

    def _stored_schemas(self, files: Sequence[AnyPath]) -> Iterator[pa.Schema]:
        """Running shards and unpublished journals count too."""
        yield from self._writers.announced()
        for _, journal in self._left_journals():
            yield journal.table_schema
            if journal.overwrites:
                return
        yield from super()._stored_schemas(files)

    def _shard_files(self) -> list[Path]:
        return [path for path in self._output.files() if may_overlap(path.name, self.lane)]

    def _commit_left_journals(self) -> None:
        for path, journal in self._left_journals():
            self._commit(journal, path)

    def _left_journals(self) -> Iterator[tuple[Path, Journal]]:
        """The journals of killed runs, of any shard. Each stays open until the next is read. Empty ones are removed."""
        for path in filter(fs.exists, self._writers.orphans("journal")):
            with ExitStack() as stack:
                if (journal := Journal.open(path)) and next(stack.enter_context(closing(journal)).batches(), None):
                    yield path, journal
                else:
                    fs.remove(path)


def require_footer(schema: pa.Schema, path: AnyPath) -> pa.Schema:
    if read_footer(schema, path) is None:
        raise UsageError(f"mmtool did not write {path}. Choose another output, or replace it with --overwrite.")
    return schema

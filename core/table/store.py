"""One run's hold on an output: locking it, checking it, recovering it and publishing to it."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import MmtoolError, UsageError, describe
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside
from mmtool.core.storage.lock import locked
from mmtool.core.storage.names import digest
from mmtool.core.table import parquet
from mmtool.core.table.compaction import next_compaction
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import Folder, Layout
from mmtool.core.table.parts import may_overlap
from mmtool.core.table.spec import (
    FOOTER_KEY,
    Footer,
    OtherSettings,
    TableSpec,
    check_resumable,
    footer_metadata,
    read_footer,
)
from mmtool.core.table.writers import Busy, Writers

log = logging.getLogger(__name__)


class Store:
    """The base keeps rows only for the run's own use, as `-o -` needs."""

    folder: Path | None = None
    """The real folder that the output lies in."""
    keeps_old_table = False
    """Whether an overwrite has errors alone so far. They go into a draft, which is dropped unless a result follows."""
    lane = ""
    """That of this run's rows; see `parts.py`. Set it before `begin`."""
    part_bytes = 1 << 62
    """A journal is published by this size."""

    @property
    def publishes_midway(self) -> bool:
        return False

    def stored_footer(self) -> Footer | None:
        """The settings of the rows that this run would add to."""
        return None

    def side_file(self, ending: str) -> Path | None:
        """A side file of this writer's, where there is a table on disk."""
        return None

    def begin(self, spec: TableSpec) -> list[Path]:
        """Check the settings and take in what a killed run left. Returns the files whose rows count."""
        return []

    def new_journal(self, schema: pa.Schema) -> Journal:
        return Journal.create(tempfile.TemporaryFile(buffering=0), schema)

    def saved_first_result(self) -> None:
        """The journal holds an item that succeeded, so an output that is being overwritten is now given up."""

    def checkpoint(self, journal: Journal) -> None:
        """Called often, for a store whose journal would not outlive this machine."""

    def publish(self, journal: Journal) -> list[Path]:
        journal.close()
        return []

    def damaged(self, path: Path, error: Exception) -> None:
        """Deal with a file that cannot be read."""

    def completed(self) -> None:
        """Every item of the job has its rows."""

    def write_failure(self, error: Exception) -> MmtoolError:
        return MmtoolError(f"Cannot write a scratch file in {tempfile.gettempdir()}: {describe(error)}.")


class DiskStore(Store):
    def __init__(self, layout: Layout, writers: Writers, overwrite: bool, sources: str) -> None:
        self._layout = layout
        self._writers = writers
        self._overwrite = overwrite
        self._sources = sources
        self._journal_path = writers.side_file("journal")
        self._restart_path = layout.side_file("restart")
        self._restart_note = b""
        self._draft_path = writers.side_file("draft")
        self.folder = layout.path.parent

    @property
    def publishes_midway(self) -> bool:
        return self._layout.publishes_midway and not self.keeps_old_table

    def stored_footer(self) -> Footer | None:
        with self._writers.folder_lock():
            files = self._layout.files()  # refuses a folder of other people's files, with or without --overwrite
            schema = None if self._overwrite else next(self._stored_schemas(files), None)
        return None if schema is None else read_footer(schema, self._layout.shown)

    def side_file(self, ending: str) -> Path:
        return self._writers.side_file(ending)

    def begin(self, spec: TableSpec) -> list[Path]:
        self._schema = schema = spec.schema
        self._widening = spec.evolution.widening
        fs.remove(self._draft_path)
        if self._overwrite:
            # An interrupted --overwrite, run again word for word, goes on instead of starting over once more.
            self._restart_note = self._note_for(spec.settings)
            left = fs.read_bytes(self._restart_path) if fs.exists(self._restart_path) else b""
            if left not in map(self._note_for, spec.evolution.spellings(spec.settings)):
                return []
            self._overwrite = False
        with self._writing():
            try:
                for stored in self._stored_schemas(
                    list(dict.fromkeys([*self._layout.files()[:1], *self._own_files()]))
                ):
                    check_resumable(stored, spec, self._layout.shown)
            except OtherSettings:
                is_same_kind = (read_footer(stored, self._layout.shown) or {}).get("table") == spec.settings.get(
                    "table"
                )
                if not (spec.is_derived and is_same_kind) or self._writers.is_shard:
                    raise
                self._overwrite, self._restart_note = True, self._note_for(spec.settings)
                return []
            self._writers.announce(schema)
            for path, journal in self._left_journals():
                self._publish(journal, path)
            return self._own_files()

    def new_journal(self, schema: pa.Schema) -> Journal:
        self.keeps_old_table = self._overwrite and bool(self._layout.files() or self._writers.orphans("journal"))
        path = self._draft_path if self.keeps_old_table else self._journal_path
        return Journal.create_at(path, schema, overwrites=self._overwrite, lane=self.lane)

    def saved_first_result(self) -> None:
        if self.keeps_old_table:
            fs.remove(self._restart_path)
            fs.rename(self._draft_path, self._journal_path)
            fs.sync(self._journal_path.parent)
            self.keeps_old_table = False
        if self._overwrite:
            fs.write_bytes(self._restart_path, self._restart_note)

    def publish(self, journal: Journal) -> list[Path]:
        with self._writing():
            if not self.keeps_old_table:
                return self._publish(journal, self._journal_path)
            journal.close()
            fs.remove(self._draft_path)
            log.warning("No item succeeded, so %s is left as it was.", self._layout.shown)
            return []

    def damaged(self, path: Path, error: Exception) -> None:
        if isinstance(error, FileNotFoundError):  # another shard has replaced all of its rows
            return
        parquet.raise_unless_damage(error, path)
        if not isinstance(self._layout, Folder):
            raise UsageError(
                f"{self._layout.shown} exists and is not readable Parquet ({describe(error)}).\n"
                "Choose another output, or replace it with --overwrite."
            ) from error
        aside = hidden_beside(path, "damaged")
        fs.rename(path, aside)
        log.warning("%s is damaged. It is set aside as %s, and its items will be redone.", path, aside.name)

    def completed(self) -> None:
        if self._overwrite:  # nothing has replaced the old table, which may have other settings
            return
        fs.remove(self._restart_path)
        with self._writing():
            if isinstance(self._layout, Folder) and not self._writers.live_locks():
                for leftover in self._writers.orphans("decoding"):
                    fs.remove(leftover)
                while next_compaction(self._layout, self._widened(None)):
                    for path, journal in self._left_journals():
                        self._publish(journal, path)

    def write_failure(self, error: Exception) -> MmtoolError:
        return MmtoolError(
            f"Cannot write {self._layout.shown}: {describe(error)}.\n"
            "What was saved is kept. Put that right and run the same command to finish."
        )

    def _own_files(self) -> list[Path]:
        return [path for path in self._layout.files() if may_overlap(path.name, self.lane)]

    def _note_for(self, settings: Footer) -> bytes:
        return restart_note(settings, self._sources)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._writers.folder_lock():
                yield
        except parquet.UNREADABLE as error:
            raise self.write_failure(error) from error

    def _publish(self, journal: Journal, path: Path) -> list[Path]:
        written = []
        with closing(journal):
            if next(journal.batches(), None):
                for other in set(self._writers.orphans("journal")) - {path} if journal.overwrites else ():
                    fs.remove(other)
                written = self._layout.publish(journal, self._widened(journal))
        fs.remove(path)
        self._overwrite = False
        return written

    def _widened(self, journal: Journal | None) -> pa.Schema:
        files = [] if journal and journal.overwrites else self._layout.files()
        return parquet.widened(self._schema, self._widening, files, journal)

    def _left_journals(self) -> Iterator[tuple[Path, Journal]]:
        """Those of runs that were killed, whatever their shard. Each is open until the next is asked for."""
        for path in filter(fs.exists, self._writers.orphans("journal")):
            with ExitStack() as stack:
                if (journal := Journal.open(path)) and next(stack.enter_context(closing(journal)).batches(), None):
                    yield path, journal
                else:
                    fs.remove(path)

    def _stored_schemas(self, files: list[Path]) -> Iterator[pa.Schema]:
        yield from self._writers.announced()
        for _, journal in self._left_journals():
            yield journal.table_schema
            if journal.overwrites:
                return
        for path in files:
            try:
                schema = parquet.read_schema(path)
            except parquet.UNREADABLE as error:
                self.damaged(path, error)
                continue
            if read_footer(schema, path) is None:
                raise UsageError(f"mmtool did not write {path}. Choose another output, or replace it with --overwrite.")
            yield schema


def restart_note(settings: Footer, sources: str) -> bytes:
    """`sources` names the job's inputs; it tells a repeated --overwrite from a new one."""
    return digest(footer_metadata(settings)[FOOTER_KEY.decode()], sources).encode()


@contextmanager
def locked_store(layout: Layout, overwrite: bool, sources: str, tag: str) -> Iterator[Store]:
    writers = Writers(layout, tag)
    with ExitStack() as stack:
        try:
            fs.make_folder(writers.side_file("lock").parent)
            with writers.folder_lock():
                writers.check_alongside()
                stack.enter_context(locked(writers.side_file("lock")))
        except BlockingIOError:
            raise Busy(f"Another run is writing {layout.shown}. Wait for it, or use another output.") from None
        except OSError as error:
            raise MmtoolError(f"Cannot write {layout.shown}: {describe(error)}. Choose another output.") from error
        yield DiskStore(layout, writers, overwrite, sources)

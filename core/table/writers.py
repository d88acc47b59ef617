"""Several writers in one folder: shards of one job, each with its own lock and journal."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import MmtoolError, describe
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import is_locked, locked
from mmtool.core.table.layout import Folder, Layout


class Busy(MmtoolError):
    """Another run holds the output."""


class Writers:
    """`tag` names this writer's shard, such as 3of8, or is empty. Hold `folder_lock` to look at other writers."""

    def __init__(self, layout: Layout, tag: str) -> None:
        self._layout = layout
        self._tag = tag

    def side_file(self, ending: str) -> Path:
        return self._layout.side_file(f"{self._tag}.{ending}" if self._tag else ending)

    def folder_lock(self) -> AbstractContextManager[None]:
        """Held while a writer joins, or changes the folder's parts."""
        return locked(self._layout.side_file("turn"), wait=True) if isinstance(self._layout, Folder) else nullcontext()

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Hold this writer's lock."""
        with ExitStack() as stack:
            try:
                fs.make_folder(self.side_file("lock").parent)
                with self.folder_lock():
                    self._check_other_writers()
                    stack.enter_context(locked(self.side_file("lock")))
            except BlockingIOError:
                raise Busy(
                    f"Another run is writing {self._layout.shown}. Wait for it, or use another output."
                ) from None
            except OSError as error:
                message = f"Cannot write {self._layout.shown}: {describe(error)}. Choose another output."
                raise MmtoolError(message) from error
            yield

    def _check_other_writers(self) -> None:
        """Only shards with the same shard count may write at once: they have no item in common."""
        count = self._tag.partition("of")[2]
        if any(not count or not lock.name.endswith(f"of{count}.lock") for lock in self.live_locks()):
            raise Busy(f"Another run is writing {self._layout.shown}, not as one of these shards. Wait for it.")

    def announce(self, schema: pa.Schema) -> None:
        """Put the schema in this shard's lock file, so that other settings are refused before any part exists."""
        if self._tag:
            with fs.open_file(self.side_file("lock"), "r+b") as lock:
                lock.write(schema.serialize())

    def announced(self) -> Iterator[pa.Schema]:
        for lock in self.live_locks():
            data = b""
            with suppress(FileNotFoundError):  # it has just finished
                data = fs.read_bytes(lock)
            if data:
                yield pa.ipc.read_schema(pa.py_buffer(data))

    def live_locks(self) -> list[Path]:
        return [lock for lock in self.side_files("lock") if lock != self.side_file("lock") and is_locked(lock)]

    def orphans(self, ending: str) -> list[Path]:
        """The side files with this ending that no other running writer holds. An unsharded run's comes first."""
        live = {lock.with_suffix(f".{ending}") for lock in self.live_locks()}
        return [path for path in self.side_files(ending) if path not in live]

    def side_files(self, ending: str) -> list[Path]:
        whole = self._layout.side_file(ending)
        shards = fs.matching(whole.parent, f".mmtool.*.{ending}") if isinstance(self._layout, Folder) else []
        return [whole, *shards] if fs.exists(whole) else shards

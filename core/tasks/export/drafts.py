"""An export's files. They appear together, and replace an earlier export only when they are complete."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mmtool.core.errors import MmtoolError, UsageError, describe, require
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside, locked
from mmtool.core.storage.content import stamp_of
from mmtool.core.tasks.ledger import Ledger


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise MmtoolError(f"Another export is writing {target}. Wait for it, or choose another name.") from None
    except OSError as error:
        raise MmtoolError(f"Cannot write {target}: {describe(error)}. Any earlier export is kept.") from error


@contextmanager
def held(target: Path, folder: Path) -> Iterator[None]:
    """Lock the target against other exports. `folder` is where its files go."""
    with ExitStack() as stack:
        with writing(target):
            if not fs.exists(folder):
                fs.make_folder(folder)
                stack.callback(fs.remove_if_empty, folder)
            stack.enter_context(locked(folder / ".export.lock" if target == folder else hidden_beside(target, "lock")))
        yield


def why_not_ours(path: Path, ledger: Ledger) -> str | None:
    entry = ledger.entry(path)
    if fs.is_link(path) or entry.get("stamp") != stamp_of(fs.status(path)):
        return "exists, and is not as an export left it"
    return None if entry["table"] == ledger.table_id(path) else "is another table's export"


class Drafts:
    def __init__(self, target: Path, ledger: Ledger, earlier: list[Path]) -> None:
        """`target` is the file or folder that the user named, and `earlier` are the files that it holds."""
        self.target, self.earlier = target, earlier
        self._ledger = ledger
        self._files: dict[Path, BinaryIO] = {}

    def check_replaceable(self, overwrite: bool) -> None:
        for path in self.earlier:
            require(not fs.is_folder(path), f"{path} is a folder.")
            if not overwrite and (problem := why_not_ours(path, self._ledger)):
                raise UsageError(f"{path} {problem}. Choose another name, or replace it with --overwrite.")

    def new(self, path: Path) -> BinaryIO:
        self._files[path] = fs.open_file(hidden_beside(path, "tmp"), "wb")
        return self._files[path]

    def earlier_captions(self) -> int:
        return max((self._ledger.entry(path).get("captions", 0) for path in self.earlier), default=0)

    def publish(self, captions: int, **notes: object) -> None:
        for path, file in self._files.items():
            file.close()
            fs.sync(hidden_beside(path, "tmp"))
        for path in self._files:
            draft = hidden_beside(path, "tmp")
            with self._ledger.writing(path, {"stamp": stamp_of(fs.status(draft)), "captions": captions, **notes}):
                fs.rename(draft, path)
        for folder in {path.parent for path in self._files}:
            fs.sync(folder)
        for path in set(self.earlier) - set(self._files):
            fs.remove(path)

    def discard(self) -> None:
        for path, file in self._files.items():
            with suppress(OSError):  # a full disk has been reported already
                file.close()
            fs.remove(hidden_beside(path, "tmp"))

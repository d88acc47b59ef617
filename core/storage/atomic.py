"""Safe writes: atomic replacement, and locks. The kernel drops an `flock` when its holder dies."""

import errno
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mmtool.core.storage import fs
from mmtool.core.storage.names import digest

log = logging.getLogger(__name__)


def hidden_beside(path: Path, ending: str) -> Path:
    """The path of a hidden side file. It never ends in .parquet, so readers of the folder skip it."""
    name = path.name if len(os.fsencode(path.name)) < 200 else digest(path.name)
    return path.with_name(f".{name}.{ending}")


@contextmanager
def replacing(path: Path, temporary: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, and move it onto `path` if the block succeeds.

    The default temporary name is fixed, so the next attempt reuses what a killed one left behind.
    """
    temporary = temporary or hidden_beside(path, "tmp")
    try:
        yield temporary
        with suppress(OSError):
            shutil.copymode(path, temporary)
        fs.sync(temporary)
        fs.rename(temporary, path)
        fs.sync(path.parent)
    finally:
        fs.remove(temporary)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        fs.write_bytes(temporary, data)


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Lock `path` exclusively, and remove it afterwards. Raises BlockingIOError if it is held and `wait` is off."""
    # filelock's fallback is a marker file, which a killed run would leave locked.
    lock = FileLock(path, blocking=wait, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"{path} is locked") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        log.warning("This file system has no locks, so a second writer to the output cannot be detected.")
    try:
        yield
    finally:
        # filelock leaves the file behind. Removing it before the release is safe: a waiter notices the removal.
        with suppress(OSError):
            fs.remove(path)
        lock.release()


def is_locked(path: Path) -> bool:
    try:
        with locked(path):
            return False
    except BlockingIOError:
        return True

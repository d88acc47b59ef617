"""File locks, through `flock`. The kernel drops one when its holder dies, which a PID file cannot promise."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mmtool.core.storage import fs

log = logging.getLogger(__name__)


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

"""File locks. The kernel drops them when their holder dies, which a PID file cannot promise."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold `path` alone, and remove it afterwards. Raises BlockingIOError if it is taken and `wait` is off."""
    descriptor = _acquire(path, wait)
    try:
        yield
    finally:
        with suppress(OSError):  # a lock file that stays is harmless; one that stays held is not
            path.unlink()
        os.close(descriptor)


def _acquire(path: Path, wait: bool) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            # The last holder may have removed the file between our open and our lock.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                log.warning("This file system has no locks, so a second writer to the output cannot be detected.")
                return descriptor
            os.close(descriptor)
            raise
        os.close(descriptor)

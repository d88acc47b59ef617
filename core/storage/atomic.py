"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmtool.core.storage import fs
from mmtool.core.storage.names import digest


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

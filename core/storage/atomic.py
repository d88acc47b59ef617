"""Files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmtool.core.sources.items import digest


def hidden_beside(path: Path, ending: str) -> Path:
    """A side file's name. It starts with a dot and never ends in .parquet, so readers of the folder skip it."""
    name = path.name if len(os.fsencode(path.name)) < 200 else digest(path.name)
    return path.with_name(f".{name}.{ending}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
        sync(temporary)
        os.replace(temporary, path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)

"""An item's content: a file that is read when its turn comes, or bytes that a dataset held."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from mmtool.core.errors import ItemError
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath


def stamp_of(status: os.stat_result) -> str:
    """It changes when the file's content may have changed."""
    return f"{status.st_size}-{status.st_mtime_ns}"


@dataclass(frozen=True, slots=True)
class File:
    path: str
    stamp: str

    @property
    def size(self) -> int:
        return int(self.stamp.partition("-")[0])

    def check_unchanged(self) -> None:
        if stamp_of(fs.status(self.path)) != self.stamp:
            raise ItemError("the file changed during the run; run the command again")


@contextmanager
def open_content(content: File | bytes) -> Iterator[BinaryIO]:
    if isinstance(content, bytes):
        yield io.BytesIO(content)
        return
    with fs.open_file(content.path, buffering=1 << 14) as file:
        yield file
    content.check_unchanged()


def file_sha256(path: AnyPath) -> str:
    hasher = hashlib.sha256()
    with fs.open_file(path, buffering=0) as file:  # hashlib's own helper clears 256 KiB for every file
        while chunk := file.read(1 << 16):
            hasher.update(chunk)
    return hasher.hexdigest()

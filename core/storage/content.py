"""An item's content: a file that is read on demand, bytes from a dataset, or a row's URL."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from mmtool.core.errors import ItemError
from mmtool.core.storage import fs, remote
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.objects import UNVERSIONED
from mmtool.core.storage.urls import Access, is_remote

_LARGEST_DOWNLOAD = 64 << 20
"""A larger remote file is not held in memory, but read by ranges."""


def stamp_of(status: os.stat_result) -> str:
    """A file's size and modification time, which change whenever its content may have changed."""
    return f"{status.st_size}-{status.st_mtime_ns}"


@dataclass(frozen=True, slots=True)
class File:
    path: str
    stamp: str

    @property
    def size(self) -> int:
        return int(self.stamp.partition("-")[0])

    def check_unchanged(self) -> None:
        current_stamp = remote.info(self.path).stamp if is_remote(self.path) else stamp_of(fs.status(self.path))
        if current_stamp != self.stamp and UNVERSIONED not in current_stamp:
            raise ItemError("the file changed during the run; run the command again")


def is_download(part: object) -> bool:
    return isinstance(part, Access) or (
        isinstance(part, File) and is_remote(part.path) and part.size <= _LARGEST_DOWNLOAD
    )


def downloaded(part: object) -> object:
    if isinstance(part, Access):
        from mmtool.core.storage import links

        return links.fetch(part)
    return remote.read(part.path) if isinstance(part, File) and is_download(part) else part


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
    with fs.open_file(path, buffering=0) as file:  # hashlib.file_digest clears 256 KiB for every file
        while chunk := file.read(1 << 16):
            hasher.update(chunk)
    return hasher.hexdigest()

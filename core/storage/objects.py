"""What object stores and web servers have in common."""

import io
import uuid
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from mmtool.core.errors import Unreachable
from mmtool.core.storage.names import digest

UNVERSIONED = "unversioned"
"""Marks the stamp of an object without a version. Such a stamp is new each time, so the object is read again."""


@dataclass(frozen=True, slots=True)
class Object:
    url: str
    size: int = 0
    version: str = ""
    """The ETag, or else the modification time."""
    is_folder: bool = False

    @property
    def stamp(self) -> str:
        return f"{self.size}-{digest(self.version)[:16] if self.version else UNVERSIONED + uuid.uuid4().hex[:8]}"


class RangeReader(io.RawIOBase):
    """A seekable file that is read by range requests."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    @abstractmethod
    def fetch(self, start: int, stop: int) -> bytes: ...

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._next(self._size)

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := (0, self._position, self._size)[whence] + offset) < 0:
            raise OSError(22, "Invalid argument")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _next(self, count: int) -> bytes:
        start, stop = self._position, min(self._size, self._position + count)
        data = self.fetch(start, stop) if start < stop else b""
        if len(data) < stop - start:
            raise Unreachable("the server sent only a part of the file")
        self._position += len(data)
        return data

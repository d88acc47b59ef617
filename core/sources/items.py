"""The unit of work and of resume."""

import hashlib
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmtool.core.errors import ItemError, describe

MAX_IMAGES = 256
"""In one item, as listed images or as frames."""


def digest(*fields: str) -> str:
    """A 128-bit name for some texts. Lengths are hashed too, so ("ab", "c") differs from ("a", "bc")."""
    joined = "".join(f"{len(text)}:{text}" for text in fields)
    return hashlib.blake2b(joined.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def printable(text: str) -> str:
    r"""Text that Parquet and JSON can hold: a byte that is not UTF-8 is written as \xNN."""
    if text.isascii():
        return text
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


@dataclass(frozen=True, slots=True)
class File:
    """Content that is read from disk when its turn comes."""

    path: str
    stamp: str

    def check_unchanged(self) -> None:
        if stamp_of(os.stat(self.path)) != self.stamp:
            raise ItemError("the file changed during the run; run the command again")


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    """As the user would name it."""
    key: str
    """The same for every spelling of the path."""
    stamp: str = ""
    """Changes when the content may have changed. Empty when the content cannot be reached."""
    parts: tuple[Any, ...] = ()
    """The content: `File`s, encoded bytes or objects in memory."""
    name: str = ""
    """The file's own path, bytes and all, or its name inside a dataset."""
    content: str | None = None
    """The hash of the content, where the source knows it."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The columns of a dataset row that the task asked for."""
    variant: str = ""
    """A digest of `fields`. Rows that share a key but differ here are separate items."""
    problem: str | None = None
    """Why it will get an error row, where the source already knows."""


def file_item(path: str, real: str | None = None, status: os.stat_result | None = None) -> Item:
    """The item for one file. A caller that has the real path or the status passes them to save system calls."""
    shown = printable(path)
    if "\0" in path:
        return Item(shown.replace("\0", "\\x00"), digest(path), problem="the path holds a NUL character")
    real = real or os.path.realpath(path)
    try:
        status = status or os.stat(real)
    except OSError as error:
        return Item(shown, digest(real), problem=f"cannot read the file: {describe(error)}")
    if not stat.S_ISREG(status.st_mode):
        return Item(shown, digest(real), problem="not a regular file")
    stamp = stamp_of(status)
    return Item(shown, digest(real), stamp, (File(real, stamp),), path)


def content_hash(item: Item) -> str:
    """The SHA-256 of the item's bytes; with several parts, of their hashes in order."""
    return item.content or joint_hash([_hash_part(part) for part in item.parts])


def joint_hash(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def _hash_part(part: File | bytes) -> str:
    if isinstance(part, bytes):
        return hashlib.sha256(part).hexdigest()
    try:
        hasher = hashlib.sha256()
        with open(part.path, "rb", buffering=0) as file:  # hashlib's own helper clears 256 KiB for every file
            while chunk := file.read(1 << 16):
                hasher.update(chunk)
        return hasher.hexdigest()
    except OSError as error:
        raise ItemError(f"cannot read the file: {describe(error)}") from error

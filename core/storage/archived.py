"""Reading inside zip and tar files, without extracting them, and paths such as `product.zip/GRANULE/B03.jp2`."""

import bz2
import gzip
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple, cast

from mmtool.core.errors import describe
from mmtool.core.storage import fs
from mmtool.core.storage.content import stamp_of
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.text import decode_text
from mmtool.core.storage.urls import is_url

_IS_UTF8 = 0x800
_ZIP_ENCODINGS = ("utf-8", "cp850", "cp866", "gb18030", "big5hkscs", "cp932", "cp949")
"""macOS writes UTF-8 without saying so, and Windows the OEM code page of its language."""
_WORD = re.compile(rb"[:-\xff]+")
"""Digits, dots and slashes are never part of a character in those code pages."""
MAX_MEMBER_BYTES = 256 << 20
DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)

_ENDING = re.compile(r"\.(?:zip|tar|tgz|tar\.gz)(?=/|\Z)", re.IGNORECASE)


class Member(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]
    """Returns the member's data. Valid only until the iterator advances."""
    offset: int | None = None
    """Where the data starts in the uncompressed tar. None for a hard link, and in a zip."""


def zip_members(file: IO[bytes]) -> Generator[Member]:
    with zipfile.ZipFile(file) as archive:

        def read(info: zipfile.ZipInfo) -> bytes:
            with archive.open(info) as member:
                return member.read(info.file_size + 1)  # bounded, even where the stated size is false

        infos = sorted(archive.infolist(), key=lambda info: info.filename)
        for info, name in zip(infos, _zip_names(infos), strict=True):
            if not info.is_dir():
                yield Member(name.replace("\\", "/").removeprefix("./"), info.file_size, partial(read, info))


def tar_members(stored: IO[bytes]) -> Generator[Member]:
    bounded = _Bounded(decompressed(stored))
    with tarfile.open(fileobj=cast(IO[bytes], bounded), mode="r:") as archive:

        def read(info: tarfile.TarInfo) -> bytes:
            return cast(IO[bytes], archive.extractfile(info)).read()

        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every header otherwise
            if info.isfile():
                yield Member(info.name.removeprefix("./"), info.size, partial(read, info), info.offset_data)
            elif info.islnk():
                yield Member(info.name.removeprefix("./"), info.size, partial(_refuse_link, info))
    if bounded.last != bytes(tarfile.BLOCKSIZE):  # tarfile treats a broken header as the end
        raise tarfile.ReadError("it has no end marker")


def _zip_names(infos: list[zipfile.ZipInfo]) -> list[str]:
    """Decode the names that lack the UTF-8 flag, which zipfile reads as code page 437.

    The encoding is detected from the distinct words of all names together. One name is too short for detection, and a
    folder name that repeats in every path would skew it.
    """
    unmarked = {info: info.orig_filename.encode("cp437") for info in infos if not info.flag_bits & _IS_UTF8}
    words = dict.fromkeys(word for name in unmarked.values() for word in _WORD.findall(name) if not word.isascii())
    texts = decode_text(b"\n".join([*words, b""]), _ZIP_ENCODINGS).split("\n") if words else []
    in_utf8 = {word: text.encode() for word, text in zip(words, texts, strict=False)}
    names = {info: _WORD.sub(lambda word: in_utf8.get(word[0], word[0]), name) for info, name in unmarked.items()}
    return [info.filename if names.get(info, b"").isascii() else names[info].decode(errors="replace") for info in infos]


def _refuse_link(info: tarfile.TarInfo) -> bytes:
    raise tarfile.ReadError(f"it is a hard link to {info.linkname}; pack with tar --hard-dereference")


def decompressed(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    openers: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
    return next((opener(file, "rb") for magic, opener in openers.items() if start.startswith(magic)), file)


class _Bounded:
    """A file wrapper that limits the size of a read, since a tar header may claim to be gigabytes long."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.last = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_MEMBER_BYTES:
            raise tarfile.ReadError(f"a header is over the limit of {MAX_MEMBER_BYTES:,} bytes")
        self.last = self._file.read(size)
        return self.last


def is_archive(path: str) -> bool:
    return any(match.end() == len(path) for match in _ENDING.finditer(path))


def without_ending(name: str) -> str:
    return _ENDING.sub("", name)


def split(path: AnyPath) -> tuple[str, str] | None:
    """The archive, and the path within it. None for a plain path."""
    if is_url(text := os.fspath(path)):
        return None
    ends = (match.end() for match in _ENDING.finditer(text))
    return next(((text[:end], text[end + 1 :]) for end in ends if fs.is_file(text[:end])), None)


def member_names(archive: str) -> list[str]:
    """The sorted names of the files in the archive."""
    return sorted(_members(archive))


def list_folder(folder: str) -> list[str]:
    if not (location := split(folder)):
        return fs.list_folder(folder)
    start = os.path.join(location[1], "")
    return sorted({name[len(start) :].partition("/")[0] for name in _members(location[0]) if name.startswith(start)})


def is_file(path: AnyPath) -> bool:
    location = split(path)
    return location[1] in _members(location[0]) if location else fs.is_file(path)


def read_bytes(path: AnyPath, limit: int) -> bytes:
    if not (location := split(path)):
        return fs.read_bytes(path, limit)
    if (member := _members(location[0]).get(location[1])) is None:
        raise FileNotFoundError(2, "No such file in the archive")
    with fs.open_file(location[0]) as file, _explaining_damage():
        if isinstance(member, zipfile.ZipInfo):
            with zipfile.ZipFile(file) as archive:
                return archive.open(member).read(limit)
        offset, size = member
        tar = decompressed(file)
        tar.seek(offset)
        return tar.read(min(size, limit))


def span_in_tar(archive: str, name: str) -> tuple[int, int]:
    """The offset and the size of a member's data in the uncompressed tar."""
    return cast(tuple[int, int], _members(archive)[name])


def _members(archive: str) -> Mapping[str, zipfile.ZipInfo | tuple[int, int]]:
    return _members_of_version(fs.real_path(archive), stamp_of(fs.status(archive)), archive.lower().endswith(".zip"))


@lru_cache(16)
def _members_of_version(path: str, stamp: str, is_zip: bool) -> Mapping[str, zipfile.ZipInfo | tuple[int, int]]:
    with fs.open_file(path) as file, _explaining_damage():
        if is_zip or path.lower().endswith(".zip"):
            with zipfile.ZipFile(file) as archive:
                return {_plain(info.filename): info for info in archive.infolist() if not info.is_dir()}
        return {_plain(member.name): (member.offset, member.size) for member in tar_members(file) if member.offset}


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        if getattr(error, "errno", None):  # an I/O error says nothing about the archive
            raise
        raise OSError(f"the archive is damaged, cut short or encrypted ({describe(error)})") from error


def _plain(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")

"""Reading the members of zip and tar files. Nothing is extracted to disk."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from functools import partial
from typing import IO, Any, NamedTuple, cast

from mmtool.core.storage.text import decode_text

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

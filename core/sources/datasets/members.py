"""Reading the members of zip and tar files. Nothing is extracted to disk."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple, cast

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
    """It works until the next member is asked for."""


def zip_members(file: IO[bytes]) -> Generator[Member]:
    with zipfile.ZipFile(file) as archive:

        def read(info: zipfile.ZipInfo) -> bytes:
            with archive.open(info) as member:
                return member.read(info.file_size + 1)  # bounded, even where the stated size is false

        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            if not info.is_dir():
                yield Member(_zip_name(info).removeprefix("./"), info.file_size, partial(read, info))


def tar_members(stored: IO[bytes]) -> Generator[Member]:
    bounded = _Bounded(_decompressed(stored))
    with tarfile.open(fileobj=cast(IO[bytes], bounded), mode="r:") as archive:

        def read(info: tarfile.TarInfo) -> bytes:
            return cast(IO[bytes], archive.extractfile(info)).read()

        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every header otherwise
            if info.isfile() or info.islnk():
                reader = partial(read if info.isfile() else _refuse_link, info)
                yield Member(info.name.removeprefix("./"), info.size, reader)
    if bounded.last != bytes(tarfile.BLOCKSIZE):  # tarfile takes a broken header for the end
        raise tarfile.ReadError("it has no end marker")


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    if not info.flag_bits & 0x800:  # macOS writes UTF-8 without saying so
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def _refuse_link(info: tarfile.TarInfo) -> bytes:
    raise tarfile.ReadError(f"it is a hard link to {info.linkname}; pack with tar --hard-dereference")


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    start = file.read(6)
    file.seek(0)
    openers: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
    return next((opener(file, "rb") for magic, opener in openers.items() if start.startswith(magic)), file)


class _Bounded:
    """Stops a header that claims to be gigabytes long from being read into memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.last = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_MEMBER_BYTES:
            raise tarfile.ReadError(f"a header is over the limit of {MAX_MEMBER_BYTES:,} bytes")
        self.last = self._file.read(size)
        return self.last

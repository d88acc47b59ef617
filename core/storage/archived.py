"""Paths that lead into a zip or a tar, such as `product.zip/GRANULE/B03.jp2`. Each call takes a plain path too."""

import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

from mmtool.core.storage import fs
from mmtool.core.storage.content import stamp_of
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url

_ENDING = re.compile(r"\.(?:zip|tar|tgz|tar\.gz)(?=/|\Z)", re.IGNORECASE)


def is_archive(path: str) -> bool:
    return any(found.end() == len(path) for found in _ENDING.finditer(path))


def without_ending(name: str) -> str:
    return _ENDING.sub("", name)


def split(path: AnyPath) -> tuple[str, str] | None:
    """The archive, and the path within it. None for a plain path."""
    if is_url(text := os.fspath(path)):
        return None
    ends = (found.end() for found in _ENDING.finditer(text))
    return next(((text[:end], text[end + 1 :]) for end in ends if fs.is_file(text[:end])), None)


def member_names(archive: str) -> list[str]:
    """Those of its files, sorted."""
    return sorted(_members(archive))


def list_folder(folder: str) -> list[str]:
    if not (inside := split(folder)):
        return fs.list_folder(folder)
    start = os.path.join(inside[1], "")
    return sorted({name[len(start) :].partition("/")[0] for name in _members(inside[0]) if name.startswith(start)})


def is_file(path: AnyPath) -> bool:
    inside = split(path)
    return inside[1] in _members(inside[0]) if inside else fs.is_file(path)


def read_bytes(path: AnyPath, limit: int) -> bytes:
    if not (inside := split(path)):
        return fs.read_bytes(path, limit)
    if (member := _members(inside[0]).get(inside[1])) is None:
        raise FileNotFoundError(2, "No such file in the archive")
    with _opened(inside[0]) as archive:
        if isinstance(archive, zipfile.ZipFile):
            assert isinstance(member, zipfile.ZipInfo)
            return archive.open(member).read(limit)
        assert isinstance(member, tarfile.TarInfo)
        file = archive.extractfile(member)
        return file.read(limit) if file else b""


def span_in_tar(archive: str, name: str) -> tuple[int, int]:
    """Where a member's bytes start in the uncompressed tar, and how many they are."""
    member = _members(archive)[name]
    assert isinstance(member, tarfile.TarInfo)
    return member.offset_data, member.size


def _members(archive: str) -> Mapping[str, zipfile.ZipInfo | tarfile.TarInfo]:
    return _members_of_version(fs.real_path(archive), stamp_of(fs.status(archive)), _is_zip(archive))


@lru_cache(16)
def _members_of_version(path: str, stamp: str, is_zip: bool) -> Mapping[str, zipfile.ZipInfo | tarfile.TarInfo]:
    with _opened(path, is_zip) as archive:
        if isinstance(archive, zipfile.ZipFile):
            return {_plain(info.filename): info for info in archive.infolist() if not info.is_dir()}
        members = archive.getmembers()
        # tarfile takes a cut between two members for the end.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it has no end marker")
        return {_plain(info.name): info for info in members if info.isfile()}


@contextmanager
def _opened(path: str, is_zip: bool = False) -> Iterator[zipfile.ZipFile | tarfile.TarFile]:
    with fs.open_file(path) as file:
        try:
            with zipfile.ZipFile(file) if is_zip or _is_zip(path) else tarfile.open(fileobj=file) as archive:
                yield archive
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
            raise OSError(f"the archive is damaged, cut short or encrypted ({str(error).splitlines()[0]})") from error


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _plain(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")

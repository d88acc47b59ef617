"""Paths that lead into a zip or a tar, such as `product.zip/GRANULE/B03.jp2`. Each call takes a plain path too."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import cast

from mmtool.core.errors import describe
from mmtool.core.storage import fs
from mmtool.core.storage.content import stamp_of
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.members import DAMAGE, decompressed, tar_members
from mmtool.core.storage.urls import is_url

_ENDING = re.compile(r"\.(?:zip|tar|tgz|tar\.gz)(?=/|\Z)", re.IGNORECASE)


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

"""Paths on standard input."""

import os
from collections.abc import Iterable, Iterator
from unicodedata import normalize

from mmtool.core.errors import UsageError
from mmtool.core.storage import fs
from mmtool.core.storage.names import printable
from mmtool.core.storage.text import decode_stream, split_stream
from mmtool.core.storage.urls import is_url


def stdin_paths(null: bool) -> Iterator[str]:
    # os.read returns what has arrived, and holds no lock that would trouble the interpreter's exit.
    return paths_in(iter(lambda: os.read(0, 1 << 16), b""), null)


def paths_in(chunks: Iterable[bytes], null: bool) -> Iterator[str]:
    if null:
        yield from map(
            _for_system,
            filter(None, split_stream(map(_not_utf_16, decode_stream(chunks, holds_nul=True)), "\0", "Standard input")),
        )
        return
    for line in split_stream(map(_lines_only, decode_stream(chunks)), "\n", "Standard input"):
        if line.strip():
            yield as_meant(line)


def _not_utf_16(text: str) -> str:
    """Reject UTF-16 without a byte order mark: split at every zero byte, it would name `/` as a source."""
    if "\0\0\0" in text:
        raise UsageError(
            "Standard input looks like UTF-16 without a byte order mark. With -0, give the paths in UTF-8."
        )
    return text


def _lines_only(text: str) -> str:
    if "\0" in text:
        raise UsageError("Standard input holds NUL characters. Add -0 for paths from `find -print0`.")
    return text.replace("\r", "\n")


def as_meant(path: str, folder: str = "") -> str:
    """The first spelling that exists: as written, without quotes and backslashes, or Unicode-normalised."""
    bare = path.strip().lstrip("\ufeff")
    if is_url(bare) or is_url(folder):
        return bare
    if len(bare) > 1 and bare[0] == bare[-1] and bare[0] in "\"'":
        bare = bare[1:-1]
    forward = bare.replace("\\", "/")
    for spelling in map(_for_system, [path, bare, forward, normalize("NFC", forward), normalize("NFD", forward)]):
        if fs.exists(os.path.join(folder, spelling), follow_links=False):
            return spelling
    return _for_system(bare)


def _for_system(path: str) -> str:
    """Names on disk are taken as UTF-8, even where the locale says otherwise."""
    try:
        return os.fsdecode(path.encode("utf-8", "surrogateescape"))
    except UnicodeEncodeError:
        return printable(path)

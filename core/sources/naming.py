"""The sources as the user names them, as arguments or on standard input. URLs are admitted, and braces expanded."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar
from unicodedata import normalize

from braceexpand import UnbalancedBracesError, braceexpand

from mmtool.core.errors import UsageError, require
from mmtool.core.sources.folders import glob_matches
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable
from mmtool.core.storage.text import decode_stream, split_stream
from mmtool.core.storage.urls import admit, is_url, redacted

HUB_PREFIX = "hf://datasets/"
MAX_NAMES = 1_000_000

T = TypeVar("T")


class _Named(str):
    """A name that `expanded` returned. Admitting it again would lose the URL's signature."""


def expanded(named: Iterable[AnyPath | T]) -> list[AnyPath | T]:
    """Expand brace ranges and admit URLs. This is idempotent."""
    return [expansion for name in named for expansion in (_names(name) if isinstance(name, str) else [name])]


def _names(name: str) -> Iterator[str]:
    if isinstance(name, _Named) or name.startswith(HUB_PREFIX):
        yield name
    else:
        yield from (_Named(admit(expansion) if is_url(expansion) else expansion) for expansion in _without_braces(name))


def _without_braces(name: str) -> list[str]:
    """A local name that exists as typed is literal."""
    if "{" not in name or (not is_url(name) and next(glob_matches(os.path.expanduser(name)), None)):
        return [name]
    try:
        names = list(islice(braceexpand(name, escape=False), MAX_NAMES + 1))
    except UnbalancedBracesError:
        return [name]
    require(len(names) <= MAX_NAMES, f"{redacted(name)} stands for more than {MAX_NAMES:,} names.")
    return names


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

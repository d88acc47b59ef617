"""Resolving a row's path, which is relative to the working folder of the run that wrote it."""

import os
import re
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from mmtool.core.storage import fs
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_url
from mmtool.core.table.identity import Stamp, origin_of
from mmtool.core.table.migrations import FIRST_RELEASE

_MAX_SUBFOLDERS = 200


class Places:
    """A row holds only digests of its run's working folder, so folders near the table and this process are tried."""

    def __init__(self, table_folder: str) -> None:
        self._here, self._folder = fs.real_path("."), table_folder
        self._starts = cache(self._starts_of)

    def from_here(self, path: str, stamp: str | None) -> str:
        """The path relative to the current folder. Falls back to the stored path if the file is not found."""
        if is_url(path):
            return path
        starts = [""] if os.path.isabs(path) else self._starts(Stamp.parse(stamp or "").origin)
        spellings = list(dict.fromkeys([path, _unescaped(path)]))
        if starts == [""] and len(spellings) == 1:
            return path
        tried = (os.path.join(start, spelling) for start in starts for spelling in spellings)
        return next((candidate for candidate in tried if fs.exists(candidate) or container_of(candidate)), path)

    def last_seen(self, path: str, stamp: Stamp, key: str) -> str | None:
        """Where a missing file was, from the current folder. None if its run's folder cannot be told for sure."""
        for start in [""] if os.path.isabs(path) else self._starts(stamp.origin):
            place = os.path.join(start, _unescaped(path))
            is_its_folder = stamp.origin.startswith(origin_of(fs.real_path(start or "."), self._folder)[0])
            if os.path.isabs(path) or is_its_folder or digest(fs.real_path(place)) == key:
                return place
        return None

    def _starts_of(self, origin: str) -> list[str]:
        """Candidates for the run's working folder, relative to the current one, the likeliest first."""
        if origin == "".join(origin_of(self._here, self._folder)):
            return [""]
        above = [self._here, self._folder, *map(str, [*Path(self._folder).parents, *Path(self._here).parents])]
        near = above.copy()
        for parent in dict.fromkeys([self._here, self._folder, os.path.dirname(self._folder)]):
            with suppress(OSError):
                near += islice(
                    (os.path.join(parent, name) for name in next(fs.walk(parent), ("", []))[1]), _MAX_SUBFOLDERS
                )
        halves = {start: origin_of(start, self._folder) for start in near}
        scores = {
            start: 2 * origin.startswith(relative) + origin.endswith(absolute)
            for start, (relative, absolute) in halves.items()
            if origin.startswith(relative) or start in above  # or a project's copy would reach into the original
        }
        likely = [start for start in sorted(scores, key=lambda start: -scores[start]) if scores[start]]
        ordered = dict.fromkeys(above if origin == FIRST_RELEASE else [*likely, self._here, self._folder])
        return ["" if start == self._here else os.path.relpath(start, self._here) for start in ordered]


def container_of(path: str) -> str | None:
    """The archive, Parquet file, manifest or dataset, for a path such as `shard.tar#0001`."""
    if "#" not in path or (not is_url(path) and fs.exists(path)):
        return None
    heads = (path[: mark.start()] for mark in re.finditer("#", path))
    return next((head for head in heads if is_url(head) or fs.exists(head)), None)


def _unescaped(path: str) -> str:
    """The reverse of `printable`."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), path)

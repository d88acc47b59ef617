"""Archives and Parquet files that are opened only when their turn comes, which on another shard is never."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from mmtool.core.errors import UsageError
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS, Container, Selection
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item, file_item
from mmtool.core.sources.source import Nothing, Source
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_remote
from mmtool.core.table.identity import tagged

_FEW = 4
"""Fewer local files than this are simply opened."""


class Unopened(Source):
    is_partition = True

    def __init__(self, path: str, stamp: str, opener: Callable[[], list[Source]]) -> None:
        self.location = self.path = path
        self._stamp = stamp
        self.open = opener

    def items(self, walker: Walker) -> Iterator[Item]:
        if not is_remote(self.path):
            yield from self._items(walker)
        elif not walker.is_finished(tag := digest(self.path, self._stamp or file_item(self.path).stamp)[:12]):
            yield from _tagged(self._items(walker), tag)

    def count(self, walker: Walker) -> int | None:
        counts = [None] if is_remote(self.path) else [source.count(walker) for source in self.open()]
        return None if None in counts else sum(filter(None, counts))

    def split(self) -> list[Source]:
        if extension_of(self.path) != ".parquet":
            return [self]
        return [part for source in self.open() for part in source.split()]

    def _items(self, walker: Walker) -> Iterator[Item]:
        try:
            sources = self.open()
        except UsageError as error:
            yield Container.on_disk(self.path).bad_row("", str(error))
            return
        for source in sources:
            yield from source.items(walker)


def with_columns(sources: list[Source], selection: Selection) -> list[Source]:
    """The first file of each format is looked into, and stands for the others' columns. So are more, if it lacks one.

    Where its items are not its own, as with stored features or paths, all files of that format are opened.
    """
    waiting = [source for source in sources if isinstance(source, Unopened)]
    is_few = len(waiting) < _FEW and not any(is_remote(own.path) for own in waiting)
    archives = [own for own in waiting if extension_of(own.path) != ".parquet"]
    stems = {os.path.splitext(own.path)[0] for own in archives}  # img2dataset describes each tar in a Parquet file
    tables = [own for own in waiting if extension_of(own.path) == ".parquet" and own.path[:-8] not in stems]
    to_open = set(waiting if is_few else ())
    for alike in () if is_few else (tables, archives if selection.fields or selection.image_columns else []):
        missing = set(selection.fields) - set(BUILT_IN_FIELDS)
        for own in alike:
            if first := next((one for one in own.open() if not isinstance(one, Nothing)), None):
                own.types, own.column_names, own.holds_files = first.types, first.column_names, first.holds_files
                to_open |= set(() if first.is_partition else alike)
                missing -= set(first.types)
                if first.column_names and not missing:
                    break
    return [one for own in sources for one in (own.open() if isinstance(own, Unopened) and own in to_open else [own])]


def _tagged(items: Iterator[Item], tag: str) -> Iterator[Item]:
    """The last item also says how many there are, so the table alone shows that a partition is finished."""
    count, item = 0, next(items, None)
    while item:
        count, following = count + 1, next(items, None)
        is_own = item.is_embedded and not item.problem
        yield replace(item, stamp=tagged(item.stamp, tag, None if following else count)) if is_own else item
        item = following

"""Archives and Parquet files that are opened lazily, so that a shard never opens another shard's files."""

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
"""With fewer local files than this, all are opened at once."""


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
    """Learn the columns from the first file of each format, and from further files while a wanted one is missing.

    If that file is not a partition (it holds stored features or paths), all files of its format are opened.
    """
    unopened = [source for source in sources if isinstance(source, Unopened)]
    is_few = len(unopened) < _FEW and not any(is_remote(file.path) for file in unopened)
    archives = [file for file in unopened if extension_of(file.path) != ".parquet"]
    stems = {os.path.splitext(file.path)[0] for file in archives}  # img2dataset describes each tar in a Parquet file
    tables = [file for file in unopened if extension_of(file.path) == ".parquet" and file.path[:-8] not in stems]
    to_open = set(unopened if is_few else ())
    for same_format in () if is_few else (tables, archives if selection.fields or selection.image_columns else []):
        missing = set(selection.fields) - set(BUILT_IN_FIELDS)
        for file in same_format:
            if sample := next((part for part in file.open() if not isinstance(part, Nothing)), None):
                file.types, file.column_names, file.holds_files = sample.types, sample.column_names, sample.holds_files
                to_open |= set(() if sample.is_partition else same_format)
                missing -= set(sample.types)
                if sample.column_names and not missing:
                    break
    return [
        part for file in sources for part in (file.open() if isinstance(file, Unopened) and file in to_open else [file])
    ]


def _tagged(items: Iterator[Item], tag: str) -> Iterator[Item]:
    """Add the partition's tag to each stamp, and the item count to the last, so the table shows when it is done."""
    count, item = 0, next(items, None)
    while item:
        count, following = count + 1, next(items, None)
        is_taggable = item.is_embedded and not item.problem
        yield replace(item, stamp=tagged(item.stamp, tag, None if following else count)) if is_taggable else item
        item = following

"""The base class of sources, and sources of plain files."""

import glob
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping

import pyarrow as pa

from mmtool.core.errors import UsageError
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item, file_item
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import COMPANION_EXTENSIONS, extension_of
from mmtool.core.storage.urls import is_url, is_web


def tally(skipped: Counter[str]) -> str:
    """A summary of the skipped files, such as "3 .txt, 1 hidden"."""
    common = skipped.most_common(6)
    remainder = skipped.total() - sum(count for _, count in common)
    return ", ".join(f"{count:,} {reason}" for reason, count in [*common, ("other", remainder)] if count)


class Source(ABC):
    """One input that the user named. The constructor raises `UsageError` if it cannot be read at all."""

    column_names: tuple[str, ...] = ()
    types: Mapping[str, pa.DataType] = {}
    """The type of each column that the task asked for and this source has."""
    holds_files = False
    """Whether the items are separate files."""
    location: str | None = None
    """The path of the source's file or folder."""
    is_partition = False
    """Whether no other source can list the same items, as with an archive. It can then go to one shard whole."""
    piece = ""
    """The part of the file that this source covers, such as a row group's number. Empty for the whole file."""

    @abstractmethod
    def items(self, walker: Walker) -> Iterator[Item]: ...

    def count(self, walker: Walker) -> int | None:
        """The number of items, or None if counting would mean reading everything twice."""
        return None

    def split(self) -> "list[Source]":
        """The source's smallest partitions, such as row groups."""
        return [self]

    def portable(self, walker: Walker) -> "Source":
        """An equivalent source that can be sent to another process."""
        return self


class Files(Source):
    """A file, a folder or a glob."""

    holds_files = True

    def __init__(self, path: str) -> None:
        if not fs.exists(path, follow_links=False) and (is_web(path) or not glob.has_magic(path)):
            hint = " mmtool reads s3, gs, az, hf, http and https." if "://" in path and not is_url(path) else ""
            hint += " Choose a document's pages with --pages." * ("#page=" in path)
            raise UsageError(f"No such file or folder: {path}.{hint}")
        self.path = self.location = path

    def items(self, walker: Walker) -> Iterator[Item]:
        return path_items(self.path, walker) if fs.exists(self.path, follow_links=False) else walker.glob(self.path)

    def count(self, walker: Walker) -> int:
        return sum(1 for _ in self.items(walker))


def path_items(path: str, walker: Walker) -> Iterator[Item]:
    if fs.is_folder(path):
        yield from walker.folder(path)
    elif os.path.basename(path).startswith("._"):  # macOS companions, which `find -name '*.jpg'` lists too
        walker.skipped["hidden"] += 1
    elif extension_of(path) in COMPANION_EXTENSIONS:  # a shell glob such as `card/*` lists these too
        walker.skipped[extension_of(path)] += 1
    else:
        yield file_item(path)


class Nothing(Source):
    """A file among shards that holds no items. It is skipped, unless no source holds any."""

    def __init__(self, path: str, reason: str) -> None:
        self.location, self.reason = path, reason

    def items(self, walker: Walker) -> Iterator[Item]:
        walker.skipped["without images"] += 1
        yield from ()

    def count(self, walker: Walker) -> int:
        return 0


class Listed(Source):
    def __init__(self, items: list[Item]) -> None:
        self._items = items

    def items(self, walker: Walker) -> Iterator[Item]:
        return iter(self._items)

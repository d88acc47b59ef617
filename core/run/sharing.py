"""Splitting a job into shards: by whole partitions where there are enough, and otherwise by item hash."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mmtool.core.errors import UsageError
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.source import Source
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest

PARTITIONS_A_SHARD = 4

Partitions = list[list[Source]]
"""Files with the same stem form one group, such as img2dataset's tar and the Parquet file that describes it."""


@dataclass(frozen=True)
class Shard:
    index: int
    count: int

    @classmethod
    def parse(cls, text: str | None) -> "Shard | None":
        if text is None:
            return None
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"--shard must be I/N with I from 0 to N-1, such as 0/4, not {text!r}.")
        return cls(int(match[1]), int(match[2]))

    def holds(self, key: str, stride: int = 1) -> bool:
        return int(key, 16) // stride % self.count == self.index

    @property
    def tag(self) -> str:
        return f"{self.index}of{self.count}"


@dataclass(frozen=True)
class ShardPlan:
    """The part of a job that one shard runs. With no `splits`, it is the whole job."""

    listing: Listing
    splits: tuple[Shard, ...] = ()
    lane: str = ""
    whole: frozenset[str] = field(default_factory=frozenset)
    """The real paths of the files assigned entirely to this shard."""
    pieces: frozenset[str] = field(default_factory=frozenset)
    """The real paths of the files of which this shard reads only some row groups."""

    def holds(self, key: str, dealt: int = 0) -> bool:
        stride = 1
        for level, shard in enumerate(self.splits):
            if not (dealt >> level & 1 or shard.holds(key, stride)):
                return False
            stride *= shard.count
        return True

    def partitions(self, least: int) -> Partitions:
        """At least `least` files, or else row groups, in an order independent of how they were named. Else none."""
        files = [source for source in self.listing.sources if source.is_partition]
        groups = _grouped(files)
        if len(groups) < least:
            groups = _grouped([piece for source in files for piece in source.split()])
        return groups if len(groups) >= least else []

    def split(self, shard: Shard, partitions: Partitions) -> "ShardPlan":
        level, sources = len(self.splits), self.listing.sources
        assigned = [source for group in partitions[shard.index :: shard.count] for source in group]
        others = [source for source in sources if not (partitions and source.is_partition)]
        is_alone = not level or self.whole  # an earlier split by hash has left only a part of each file
        deal = digest(
            self.lane,
            str(shard.count),
            *(_identity(source) for source in others),
            *(f"{number} {_identity(source)}" for number, group in enumerate(partitions) for source in group),
        )
        return ShardPlan(
            self.listing.only([*(AssignedPartition(source, level) for source in assigned), *others]),
            (*self.splits, shard),
            f"{deal[:12]}-{shard.index}",
            frozenset(_path(source) for source in assigned if is_alone and not source.piece),
            self.pieces | {_path(source) for source in assigned if source.piece},
        )


class AssignedPartition(Source):
    """A partition assigned entirely to this shard."""

    is_partition = True

    def __init__(self, source: Source, level: int) -> None:
        self._source, self._level = source, level
        self.location, self.piece = source.location, source.piece

    def items(self, walker: Walker) -> Iterator[Item]:
        return (replace(item, dealt=item.dealt | 1 << self._level) for item in self._source.items(walker))

    def count(self, walker: Walker) -> int | None:
        return self._source.count(walker)

    def split(self) -> list[Source]:
        return [AssignedPartition(piece, self._level) for piece in self._source.split()]


def _grouped(sources: list[Source]) -> Partitions:
    groups: dict[tuple[str, int], dict[str, Source]] = defaultdict(dict)
    for source in sources:
        groups[os.path.splitext(path := _path(source))[0], int(source.piece or 0)].setdefault(path, source)
    return [[group[path] for path in sorted(group)] for _, group in sorted(groups.items())]


def _path(source: Source) -> str:
    """The source's real path. A source with no location, such as standard input, uses the working directory."""
    return fs.real_path(source.location or ".")


def _identity(source: Source) -> str:
    return f"{_path(source)}#{source.piece}"

"""The two shapes of an output, one file or a folder of parts: their files' names, and how a journal is published.

Publishing is idempotent: the journal is deleted last, and publishing it again gives the same table.
"""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import UsageError, require
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.atomic import hidden_beside, replacing
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.objects import Object
from mmtool.core.storage.urls import store_output
from mmtool.core.table import parquet
from mmtool.core.table.journal import ORDER, Journal

MAX_SMALL_PARTS = 32
_SMALL_BYTES = 2 << 20
_COMPACTED_BYTES = 16 << 20
_PART = re.compile(r"part-(\d+)-[0-9a-f]{12}(?:-([0-9a-f]{12}-\d+))?\.parquet")
_MARKER = re.compile(rf"\.({_PART.pattern})\.replaces")


class Layout(ABC):
    """An output on a disk."""

    def __init__(self, shown: Path) -> None:
        self.shown = shown
        self.path = Path(fs.real_path(shown))

    @abstractmethod
    def side_file(self, ending: str) -> Path: ...

    @abstractmethod
    def files(self) -> list[Path]:
        """The Parquet files that hold the published rows."""

    @abstractmethod
    def publish(self, journal: Journal, schema: pa.Schema) -> list[Path]:
        """Make the journal's rows visible in place of the rows that they replace. Returns the files written.

        All of the table has `schema` afterwards, so that no reader meets parts with different columns.
        """


class SingleFile(Layout):
    def side_file(self, ending: str) -> Path:
        return hidden_beside(self.path, ending)

    def files(self) -> list[Path]:
        return [self.path] if fs.exists(self.path) else []

    def publish(self, journal: Journal, schema: pa.Schema) -> list[Path]:
        old = [] if journal.overwrites else self.files()
        parquet.write_groups(self.path, schema, parquet.merged_rows(old, journal, schema))
        return [self.path]


class Folder(Layout):
    def side_file(self, ending: str) -> Path:
        return self.path / f".mmtool.{ending}"

    def files(self) -> list[Path]:
        parts = fs.matching(self.path, "*.parquet")
        for part in parts:
            _check_part(part.name, self.shown)
        return parts

    def publish(self, journal: Journal, schema: pa.Schema) -> list[Path]:
        # Old rows are removed before the new part is added, so that a reader never sees a row twice.
        temporary, written = self.side_file("tmp"), []
        parts = self.files()
        replaced = parquet.replaced_ids(journal)
        for part in parts:
            if journal.overwrites:
                gone, total = 1, 1
            else:
                gone, total = parquet.count_among(part, replaced) if may_overlap(part.name, journal.shard) else (0, 1)
            if gone == total:
                fs.remove(part)
            elif gone or parquet.is_outdated(part, schema):
                parquet.write_groups(part, schema, parquet.rows_without(part, replaced), temporary)
                written.append(part)
        number = max((number_of(part.name) + 1 for part in parts if fs.exists(part)), default=0)
        new = self.path / part_name(number, journal.id, journal.shard)
        rows = parquet.journal_rows(journal, schema)
        first = list(islice(rows, 1))
        if not first and self.files():  # it held only tombstones
            return written
        parquet.write_groups(new, schema, chain(first, rows), temporary)
        return [*written, new]

    def start_compaction(self, schema: pa.Schema) -> bool:
        """If there are many small parts, copy some into a journal. Publishing that journal joins them crash-safely."""
        small = [part for part in self.files() if fs.size(part) < _SMALL_BYTES]
        if len(small) <= MAX_SMALL_PARTS:
            return False
        path, size, order = self.side_file("fold.journal"), 0, 0
        with replacing(path, self.side_file("tmp")) as target, fs.open_file(target, "w+b", buffering=0) as file:
            journal = Journal.create(file, schema)
            for part in small:
                if (size := size + fs.size(part)) > _COMPACTED_BYTES:
                    break
                for group in parquet.row_groups(part):
                    journal.append([row | {ORDER: number} for number, row in enumerate(group.to_pylist(), order)])
                    order += len(group)
        return True


@dataclass(frozen=True)
class Remote:
    """An output in an object store. A folder's URL ends in /."""

    shown: str

    @property
    def path(self) -> str:
        return self.shown

    def files(self) -> list[str]:
        return [stored.url for stored in self.objects()]

    def objects(self) -> list[Object]:
        if not self.shown.endswith("/"):
            return list(filter(None, [remote.find(self.shown)]))
        return self._listing()[0]

    def leftovers(self) -> list[str]:
        """The parts that an --overwrite has replaced but not yet removed, then its markers. Remove them in order."""
        return self._listing()[1]

    def marker_for(self, part: str) -> str:
        """Once both this empty object and the part exist, no part with a lower number counts."""
        return f"{self.shown}.{part}.replaces"

    def _listing(self) -> tuple[list[Object], list[str]]:
        listed = {stored.url[len(self.shown) :]: stored for stored in object_stores.walk(self.shown, deep=False)}
        parts = [name for name in listed if name.endswith(".parquet") and not name.startswith(".")]
        for name in parts:
            _check_part(name, self.shown)
        parts.sort(key=lambda name: (number_of(name), name))
        marked = [marker[1] for name in listed if (marker := _MARKER.fullmatch(name))]
        lowest = max((number_of(name) for name in marked if name in listed), default=0)
        replaced = [listed[name].url for name in parts if number_of(name) < lowest]
        # A marker with a higher number may belong to a part that is being uploaded.
        markers = [self.marker_for(name) for name in marked if number_of(name) <= lowest]
        return [listed[name] for name in parts[len(replaced) :]], [*replaced, *markers]


Output = Layout | Remote


def is_in_parts(output: Output | None) -> bool:
    return isinstance(output, Folder) or (isinstance(output, Remote) and output.shown.endswith("/"))


def layout_of(output: AnyPath) -> Output:
    text = os.fspath(output)
    path = Path(text).expanduser()
    if "://" in text:
        is_named = (text := store_output(text)).lower().endswith(("/", ".parquet"))
        require(is_named, f"The output {text!r} must end in .parquet for one file, or in / for a folder.")
        return Remote(text)
    if text.endswith(os.sep) or (text and fs.is_folder(path)):
        require(fs.is_folder(path) or not fs.exists(path), f"The output {text} is a file, not a folder.")
        return Folder(path)
    require(
        path.suffix.lower() == ".parquet",
        f"The output {text!r} must end in .parquet for one file or in / for a folder, or be - for JSON Lines.",
    )
    return SingleFile(path)


def part_name(number: int, journal: str, shard: str) -> str:
    return f"part-{number:05}-{journal}{'-' * bool(shard)}{shard}.parquet"


def number_of(part: str) -> int:
    """`part` is a name or a URL."""
    return int(os.path.basename(part).split("-")[1])


def may_overlap(part: str, shard: str) -> bool:
    """Whether a part, given by name or URL, may hold an item of the shard.

    A shard is named `plan-index`, where `plan` is a digest of how the job was split. Shards of one plan have no item
    in common, so none needs to read another's parts. A part whose name has no shard may hold any item.
    """
    writer = match[2] if (match := _PART.fullmatch(os.path.basename(part))) else None
    return not (writer and shard) or writer == shard or writer.partition("-")[0] != shard.partition("-")[0]


def _check_part(name: str, folder: AnyPath) -> None:
    if not _PART.fullmatch(name):
        raise UsageError(f"{folder} holds {name}, which is not a part of mmtool's. Use another folder.")

"""The two shapes of an output, one file or a folder of parts, and how each takes in a journal.

Publishing is idempotent: the journal is deleted last, and publishing it again gives the same table.
"""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import require
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.atomic import hidden_beside
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.objects import Object
from mmtool.core.storage.urls import store_output
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.parts import check_part, may_overlap, number_of, part_name


class Layout(ABC):
    publishes_midway: bool
    """Whether publishing is cheap enough to do while the run goes on."""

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
    publishes_midway = False

    def side_file(self, ending: str) -> Path:
        return hidden_beside(self.path, ending)

    def files(self) -> list[Path]:
        return [self.path] if fs.exists(self.path) else []

    def publish(self, journal: Journal, schema: pa.Schema) -> list[Path]:
        rows = parquet.journal_rows(journal, schema)
        if self.files() and not journal.overwrites:
            rows = chain(parquet.rows_without(self.path, parquet.replaced_ids(journal)), rows)
        parquet.write_groups(self.path, schema, rows)
        return [self.path]


class Folder(Layout):
    publishes_midway = True

    def side_file(self, ending: str) -> Path:
        return self.path / f".mmtool.{ending}"

    def files(self) -> list[Path]:
        found = fs.matching(self.path, "*.parquet")
        for path in found:
            check_part(path.name, self.shown)
        return found

    def publish(self, journal: Journal, schema: pa.Schema) -> list[Path]:
        # Old rows go first and the new part comes last, so that a reader never sees a row twice.
        temporary, written = self.side_file("tmp"), []
        parts = self.files()
        replaced = parquet.replaced_ids(journal)
        for part in parts:
            if journal.overwrites:
                gone, total = 1, 1
            else:
                gone, total = parquet.count_among(part, replaced) if may_overlap(part.name, journal.lane) else (0, 1)
            if gone == total:
                fs.remove(part)
            elif gone or parquet.is_outdated(part, schema):
                parquet.write_groups(part, schema, parquet.rows_without(part, replaced), temporary)
                written.append(part)
        number = max((number_of(part.name) + 1 for part in parts if fs.exists(part)), default=0)
        new = self.path / part_name(number, journal.id, journal.lane)
        rows = parquet.journal_rows(journal, schema)
        first = list(islice(rows, 1))
        if not first and self.files():  # it held only tombstones
            return written
        parquet.write_groups(new, schema, chain(first, rows), temporary)
        return [*written, new]


@dataclass(frozen=True)
class Remote:
    """An output in an object store. A folder's URL ends in /."""

    shown: str

    @property
    def path(self) -> str:
        return self.shown

    def files(self) -> list[str]:
        return [found.url for found in self.objects()]

    def objects(self) -> list[Object]:
        if not self.shown.endswith("/"):
            return list(filter(None, [remote.find(self.shown)]))
        return self._listing()[0]

    def leftovers(self) -> list[str]:
        """What an --overwrite has replaced and not yet removed, in the order of removal."""
        return self._listing()[1]

    def marker_for(self, part: str) -> str:
        """Once both this empty object and the part exist, no part with a lower number counts."""
        return f"{self.shown}.{part}.replaces"

    def _listing(self) -> tuple[list[Object], list[str]]:
        listed = {found.url[len(self.shown) :]: found for found in object_stores.walk(self.shown, deep=False)}
        parts = [name for name in listed if name.endswith(".parquet") and not name.startswith(".")]
        for name in parts:
            check_part(name, self.shown)
        parts.sort(key=lambda name: (number_of(name), name))
        urls = {found.url for found in listed.values()}
        marked = [name for name in parts if self.marker_for(name) in urls]
        lowest = max(map(number_of, marked), default=0)
        replaced = [listed[name].url for name in parts if number_of(name) < lowest]
        return [listed[name] for name in parts[len(replaced) :]], [*replaced, *map(self.marker_for, marked)]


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

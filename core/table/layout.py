"""The two shapes of an output on disk, one file or a folder of parts, and how each takes in a journal.

Publishing is idempotent: the journal is deleted last, and publishing it again gives the same table.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import UsageError, require
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.spec import read_footer

_PART = re.compile(r"part-(\d+)-[0-9a-f]{12}\.parquet")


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
            rows = chain(_without(self.path, parquet.replaced_ids(journal)), rows)
        parquet.write_groups(self.path, schema, rows)
        return [self.path]


class Folder(Layout):
    publishes_midway = True

    def side_file(self, ending: str) -> Path:
        return self.path / f".mmtool.{ending}"

    def files(self) -> list[Path]:
        found = fs.matching(self.path, "*.parquet")
        for path in found:
            if not _PART.fullmatch(path.name):
                raise UsageError(
                    f"{self.shown} holds {path.name}, which is not a part of mmtool's. Use another folder."
                )
        return found

    def publish(self, journal: Journal, schema: pa.Schema) -> list[Path]:
        # Old rows go first and the new part comes last, so that a reader never sees a row twice.
        temporary, written = self.side_file("tmp"), []
        parts = self.files()
        replaced = parquet.replaced_ids(journal)
        for part in parts:
            gone, total = (1, 1) if journal.overwrites else _count_among(part, replaced)
            if gone == total:
                fs.remove(part)
            elif gone or _is_outdated(part, schema):
                parquet.write_groups(part, schema, _without(part, replaced), temporary)
                written.append(part)
        number = max((int(part.name.split("-")[1]) + 1 for part in parts if fs.exists(part)), default=0)
        new = self.path / f"part-{number:05}-{journal.id}.parquet"
        rows = parquet.journal_rows(journal, schema)
        first = list(islice(rows, 1))
        if not first and self.files():  # it held only tombstones
            return written
        parquet.write_groups(new, schema, chain(first, rows), temporary)
        return [*written, new]


def layout_of(output: AnyPath) -> Layout:
    text = os.fspath(output)
    path = Path(text).expanduser()
    require("://" not in text, f"The output must be on a mounted file system, and {text} is a URL.")
    if text.endswith(os.sep) or (text and fs.is_folder(path)):
        require(fs.is_folder(path) or not fs.exists(path), f"The output {text} is a file, not a folder.")
        return Folder(path)
    require(
        path.suffix.lower() == ".parquet",
        f"The output {text!r} must end in .parquet for one file or in / for a folder, or be - for JSON Lines.",
    )
    return SingleFile(path)


def _is_outdated(part: Path, schema: pa.Schema) -> bool:
    stored = parquet.read_schema(part)
    return bool(not stored.equals(schema) or read_footer(stored, part) != read_footer(schema, part))


def _without(path: Path, ids: parquet.Ids) -> Iterator[pa.Table]:
    for rows in parquet.row_groups(path):
        yield rows.filter(~parquet.among(rows, ids))


def _count_among(path: Path, ids: parquet.Ids) -> tuple[int, int]:
    masks = [parquet.among(rows, ids) for rows in parquet.row_groups(path, ["item_id"])]
    return sum(int(mask.sum()) for mask in masks), sum(len(mask) for mask in masks)

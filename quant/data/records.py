"""Reading calibration sources as records: text, chats, token ids or images."""

import json
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mmtool.core.errors import ItemError, UsageError, describe, require
from mmtool.core.sources.datasets.hugging_face import Stream, is_saved_dataset
from mmtool.core.sources.datasets.manifest import JSON_LINES, json_records
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection, find_column, looks_like_media
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item, file_item
from mmtool.core.sources.naming import HUB_PREFIX, stdin_paths
from mmtool.core.sources.source import Files
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import FileKind, extension_of, extensions
from mmtool.core.storage.text import file_lines
from mmtool.core.table.parquet import UNREADABLE, open_parquet

MAX_JSON_BYTES = 256 << 20
_TEXT_COLUMNS = ("input_ids", "messages", "conversations", "text", "content")
_TABLES = JSON_LINES | extensions("json parquet")
_OF_IMAGES = extensions("csv tsv zip tar tgz gz bz2 xz")
_READABLE = FileKind("text files", _TABLES | extensions("txt md rst"))


@dataclass(frozen=True)
class Record:
    name: str
    kind: str
    """lines, text, messages, input_ids, image or problem."""
    value: Any


@dataclass(frozen=True)
class Reader:
    selection: Selection
    text_column: str | None
    sees_images: bool = True
    null: bool = False

    def records(self, name: str) -> Generator[Record]:
        if name == "-":
            for path in stdin_paths(self.null):
                yield from self.records(path)
        elif name.startswith(HUB_PREFIX) or (fs.is_folder(name) and is_saved_dataset(name)):
            with closing(Stream(name, self.selection.split, self.selection.subset).rows()) as rows:
                yield from self._table(name, enumerate(rows))
        elif fs.is_file(name):
            yield from self._file(name)
        else:
            for item in Files(name).items(
                Walker(_READABLE | self.selection.kind if self.sees_images else _READABLE, Counter())
            ):
                try:
                    yield from [Record(item.path, "problem", item.problem)] if item.problem else self._file(item.name)
                except UsageError as error:
                    yield Record(item.path, "problem", str(error))

    def _file(self, path: str) -> Iterator[Record]:
        extension = extension_of(path)
        try:
            if extension in _TABLES:
                rows = (
                    json_records if extension in JSON_LINES else _json_rows if extension == ".json" else _parquet_rows
                )
                yield from self._table(path, rows(path))
            elif extension in _OF_IMAGES or self.selection.kind.includes(path):
                yield from self._images(path)
            else:
                yield Record(path, "lines", file_lines(path))
        except UNREADABLE as error:
            raise UsageError(f"Cannot read {path}: {describe(error)}.") from error

    def _images(self, name: str) -> Iterator[Record]:
        require(self.sees_images, f"{name} is read as images, and this model takes only text.")
        sources = open_dataset(name, self.selection)
        items: Iterator[Item] = (
            item for source in sources for item in source.items(Walker(self.selection.kind, Counter()))
        )
        for item in items if sources else [file_item(name)]:
            yield Record(item.path, "problem", item.problem) if item.problem else Record(item.path, "image", item)

    def _table(self, name: str, rows: Iterator[tuple[int, Any]]) -> Iterator[Record]:
        if (first := next(rows, None)) is None:
            return
        cells = first[1].values() if isinstance(first[1], Mapping) else []
        if (
            self.sees_images
            and not self.text_column
            and (self.selection.image_columns or looks_like_media(list(cells), self.selection.kind))
        ):
            yield from self._images(name)
            return
        for number, row in chain([first], rows):
            record = self._row(f"{name}#{number}", row)
            if record.kind == "problem" and number == first[0] and cells and not self._columns(row):
                raise UsageError(
                    f"{name}: {record.value}. Its columns are {', '.join(row)}; name one with --text-column."
                )
            yield record

    def _columns(self, row: Mapping[str, Any]) -> list[str]:
        return [
            name
            for wanted in ([self.text_column] if self.text_column else _TEXT_COLUMNS)
            if (name := find_column(wanted, row))
        ]

    def _row(self, name: str, row: Any) -> Record:
        if not isinstance(row, Mapping):
            return Record(name, "problem", str(row) if isinstance(row, ItemError) else "it is not a JSON object")
        value = next((row[column] for column in self._columns(row) if row[column] is not None), None)
        if isinstance(value, str):
            return Record(name, "text", value)
        if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
            return Record(name, "messages", (value, row.get("tools")))
        if isinstance(value, list) and all(type(token) is int for token in value):
            if isinstance(mask := row.get("attention_mask"), list) and len(mask) == len(value):
                value = [token for token, real in zip(value, mask, strict=True) if real]
            return Record(name, "input_ids", value)
        return Record(name, "problem", f"the row has no {self.text_column or 'text, messages or input_ids'}")


def _parquet_rows(path: str) -> Iterator[tuple[int, Any]]:
    with open_parquet(path) as file:
        yield from enumerate(row for batch in file.iter_batches(16, use_threads=False) for row in batch.to_pylist())


def _json_rows(path: str) -> Iterator[tuple[int, Any]]:
    """A list of rows, or an object whose `input_ids` is a list of lists."""
    require(fs.size(path) <= MAX_JSON_BYTES, f"{path} is over the limit of 256 MiB for JSON. Use JSON Lines.")
    try:
        document = json.loads(fs.read_bytes(path))
    except (ValueError, RecursionError):  # JSON Lines often goes by this extension too
        return json_records(path)
    ids = document.get("input_ids") if isinstance(document, dict) else None
    if isinstance(ids, list) and ids and isinstance(ids[0], list):
        masks = document.get("attention_mask")
        masks = masks if isinstance(masks, list) and len(masks) == len(ids) else [None] * len(ids)
        return enumerate({"input_ids": row, "attention_mask": mask} for row, mask in zip(ids, masks, strict=True))
    return enumerate(document if isinstance(document, list) else [document])

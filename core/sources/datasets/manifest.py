"""CSV and JSON Lines files that list images by path."""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice

import pyarrow as pa

from mmtool.core.errors import ItemError, UsageError
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.datasets.csv_table import CsvTable, Record
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Source
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import extension_of, extensions
from mmtool.core.storage.text import file_lines
from mmtool.core.storage.urls import is_url
from mmtool.core.table.values import type_of_values

CSV, JSON_LINES = extensions("csv tsv"), extensions("jsonl ndjson")

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_LIST = re.compile(rf"[\[(]\s*(?:(?:{_STRING}|[\w.]++\((?:{_STRING})\))[,\s]*+)++[\])]")
"""A printed list of strings or paths. NumPy omits the commas, so `literal_eval` would join the strings."""


def json_records(path: str) -> Iterator[Record]:
    for number, line in enumerate(file_lines(path), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                yield number, ItemError(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}")
            else:
                yield number, row if isinstance(row, dict) else ItemError(f"line {number} is not a JSON object")


class Manifest(Source):
    holds_files = True

    def __init__(self, path: str, selection: rows.Selection) -> None:
        self._container, self.location = rows.Container.on_disk(path, selection), path
        self._selection = selection
        self._csv = CsvTable(path, selection) if extension_of(path) in CSV else None
        head = [row for _, row in islice(self._records(), rows.SAMPLE_ROWS)]
        sample = [row for row in head if isinstance(row, dict)]
        if not sample:
            raise UsageError(f"No rows in {path}" + (f": {head[0]}." if head else "."))
        self.column_names = tuple({rows.loosely(name): name for row in reversed(sample) for name in row}.values())
        self._images = rows.image_columns(path, self.column_names, sample, selection)
        if self._csv:
            self.types = dict.fromkeys(rows.found_fields(selection, self.column_names), pa.string())
        else:  # a key may first appear, or change its type, on any line
            present = (field for field in selection.fields if any(True for _ in self._values(field)))
            self.types = {field: type_of_values(self._values(field), pa.null()) for field in present}

    def items(self, walker: Walker) -> Iterator[Item]:
        for line, row in self._records():
            if isinstance(row, ItemError):
                yield self._container.bad_row(line, str(row))
            else:
                item = self._container.row(line, self._paths(row))
                yield rows.with_fields(item, {field: _cell(row, field) for field in self.types})

    def count(self, walker: Walker) -> int:
        return sum(1 for _ in self._records())

    def _records(self) -> Iterator[Record]:
        return self._csv.records() if self._csv else json_records(self._container.shown)

    def _values(self, field: str) -> Iterator[object]:
        for _, row in self._records():
            if isinstance(row, dict) and (name := rows.find_column(field, row)) is not None:
                yield row[name]

    def _paths(self, row: Mapping[str, object]) -> list[object]:
        cells = [_cell(row, name) for name in self._images]
        return [self._as_list(cell) for cell in cells if cell or len(cells) == 1]

    def _as_list(self, cell: object) -> object:
        """One cell may list several paths, as JSON, as Python or NumPy print a list, or between bars or semicolons."""
        if not isinstance(cell, str) or is_url(cell.strip()):
            return cell
        if not is_url(folder := self._container.folder or "") and fs.exists(
            os.path.join(folder, cell), follow_links=False
        ):
            return cell
        if cell.startswith("["):
            with suppress(ValueError, RecursionError):
                return json.loads(cell)
        if _PRINTED_LIST.fullmatch(cell):
            with suppress(ValueError, SyntaxError):
                return [ast.literal_eval(text) for text in re.findall(_STRING, cell)]
        pieces = re.split(r"\s*[|;\n]\s*", cell)
        return pieces if all(rows.looks_like_media(piece, self._selection.kind) for piece in pieces) else cell


def _cell(row: Mapping[str, object], column: str) -> object:
    return row.get(rows.find_column(column, row) or column)

"""Reading CSV as spreadsheets save it: any delimiter, blank rows, and titles above the header."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from mmtool.core.errors import ItemError, require
from mmtool.core.sources.datasets.rows import Selection, find_column, is_usual_name, looks_like_media
from mmtool.core.storage.text import file_lines

Record = tuple[int, dict[str, object] | ItemError]
"""A line number, and the row or what is wrong with it."""

_HEAD_LINES = 100


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    header_line: int
    """0 where there is no header."""
    names: list[str]
    score: tuple[bool, int]


def csv_records(path: str, selection: Selection) -> Iterator[Record]:
    head = list(islice(file_lines(path), _HEAD_LINES))
    dialect = max((_dialect(head, delimiter, selection) for delimiter in ",;\t|"), key=lambda dialect: dialect.score)
    named = list(filter(None, dialect.names))
    require(len(set(named)) == len(named), f"{path} has two columns of one name, in line {dialect.header_line}.")
    for line, cells in _rows(file_lines(path), dialect.delimiter, skip=dialect.header_line):
        if isinstance(cells, ItemError):
            yield line, cells
        elif any(cell.strip() for cell in cells[len(dialect.names) :]):
            hint = f"put quotes around a value that holds {dialect.delimiter!r}"
            yield line, ItemError(f"line {line} has {len(cells)} cells and the header has {len(dialect.names)}; {hint}")
        elif [cell.strip() for cell in cells] != dialect.names:  # files that were joined repeat their header
            padded = cells + [""] * len(dialect.names)
            yield line, {name: cell.strip() for name, cell in zip(dialect.names, padded, strict=False) if name}


def _rows(lines: Iterable[str], delimiter: str, skip: int = 0) -> Iterator[tuple[int, list[str] | ItemError]]:
    """The rows that are not blank, each with the line on which it starts."""
    rest = (line + "\n" for line in islice(lines, skip, None))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = skip + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield (
                line,
                ItemError(f"lines {line} to {skip + reader.line_num} are not valid CSV ({error}); check the quotes"),
            )
        else:
            if any(cell.strip() for cell in cells):
                yield line, cells


def _dialect(head: list[str], delimiter: str, selection: Selection) -> _Dialect:
    """The header is the likeliest row above the first that holds an image's path."""
    image_columns = selection.image_columns
    rows = [
        (line, [cell.strip() for cell in cells]) for line, cells in _rows(head, delimiter) if isinstance(cells, list)
    ]
    first = next((index for index, (_, cells) in enumerate(rows) if looks_like_media(cells, selection.kind)), None)
    width = 1 if first is None else sum(map(bool, rows[first][1]))

    def score(cells: list[str]) -> tuple[bool, int]:
        known = find_column(image_columns[0], cells) is not None if image_columns else any(map(is_usual_name, cells))
        filled = sum(map(bool, cells))
        return known and (filled > 1 or width == 1), filled  # a lone "Images" above wider rows is a title

    above = rows[:first]
    # Among rows of one cell the last is the header and the others are titles. Among wider ones, the others are data.
    line, names = max(
        above, key=lambda row: (score(row[1]), row[0] * (1 if score(row[1])[1] == 1 else -1)), default=(0, [])
    )
    if first is not None and not score(names)[0] and len(names) < width:
        return _Dialect(delimiter, line, [str(number + 1) for number in range(len(rows[first][1]))], (False, width))
    spanned = sum(name.count("\n") for name in names)
    return _Dialect(delimiter, line + spanned, names, score(names))

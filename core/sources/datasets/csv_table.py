"""Reading CSV as spreadsheets save it: any delimiter, blank rows, and titles above the header."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from mmtool.core.errors import ItemError, require
from mmtool.core.sources.datasets.rows import Selection, find_column, is_usual_name, looks_like_media
from mmtool.core.storage.kinds import FileKind
from mmtool.core.storage.text import MAX_LINE, file_lines

Record = tuple[int, dict[str, object] | ItemError]
"""A line number, and the row or what is wrong with it."""

_HEAD_LINES = 100

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    header_line: int
    """The header's last line number, or 0 if there is no header."""
    names: list[str]
    score: tuple[bool, int]
    has_quoting: bool = True


class CsvTable:
    def __init__(self, path: str, selection: Selection) -> None:
        self._path, self._kind = path, selection.kind
        head = list(islice(file_lines(path), _HEAD_LINES))
        dialects = [_dialect(head, delimiter, selection) for delimiter in ",;\t|"]
        dialects.append(_dialect(head, "\t", selection, has_quoting=False))
        self._dialect = dialect = max(dialects, key=lambda dialect: dialect.score)
        if dialect.delimiter == "\t":
            self._dialect = dialect = _dialect(head, "\t", selection, has_quoting=self._is_quoted_tsv())
        headers = list(filter(None, dialect.names))
        require(
            len(set(headers)) == len(headers), f"{path} has two columns of one name, in line {dialect.header_line}."
        )

    def records(self) -> Iterator[Record]:
        dialect, names = self._dialect, self._dialect.names
        for line, cells, lines in _rows(
            file_lines(self._path), dialect.delimiter, dialect.has_quoting, dialect.header_line
        ):
            if isinstance(cells, ItemError):
                yield line, cells
            elif self._swallows_rows(lines):
                last = line + len(lines) - 1
                yield line, ItemError(f"a quote in line {line} runs on to line {last}; close or double it")
            elif any(cell.strip() for cell in cells[len(names) :]):
                hint = f"put quotes around a value that holds {dialect.delimiter!r}"
                yield line, ItemError(f"line {line} has {len(cells)} cells and the header has {len(names)}; {hint}")
            elif [cell.strip() for cell in cells] != names:  # files that were joined repeat their header
                padded = cells + [""] * len(names)
                yield line, {name: cell.strip() for name, cell in zip(names, padded, strict=False) if name}

    def _is_quoted_tsv(self) -> bool:
        """Whether most rows with quotes use CSV quoting. Standard TSV has none, but pandas and Excel write it."""
        votes: Counter[bool] = Counter()
        for _, cells, lines in _rows(file_lines(self._path), "\t", True):
            if '"' in (text := "\n".join(lines)):
                is_quoted = isinstance(cells, list) and _is_as_written(cells, text, self._kind)
                votes[is_quoted and not self._swallows_rows(lines)] += 1
        return votes[True] > votes[False] or not votes

    def _swallows_rows(self, lines: list[str]) -> bool:
        """Whether an unclosed quote joined rows: a full row is followed by one with an image in the same column."""
        if len(lines) < 2 or (width := len(self._dialect.names)) < 2:
            return False
        first_row, *later_rows = (line.split(self._dialect.delimiter) for line in lines)
        columns = [index for index, cell in enumerate(first_row) if looks_like_media(cell, self._kind)]
        below = (row[index] for row in later_rows for index in columns if index < len(row))
        return len(first_row) >= width and any(looks_like_media(cell, self._kind) for cell in below)


def _is_as_written(cells: list[str], text: str, kind: FileKind) -> bool:
    """Whether a CSV writer could have produced `text`, with minimal, Excel-style or quote-all quoting."""

    def written(specials: str) -> str:
        quoted = ('"' + cell.replace('"', '""') + '"' if set(cell) & set(specials) else cell for cell in cells)
        return "\t".join(quoted)

    quotes_all = any(f'"{cell}"' in text for cell in cells if looks_like_media(cell, kind) or is_usual_name(cell))
    bare = text.replace(" ", "")  # the reader drops spaces at a cell's start
    return quotes_all or any(written('\t\n"' + extra).replace(" ", "") == bare for extra in ("", ",", ";"))


def _rows(
    lines: Iterable[str], delimiter: str, has_quoting: bool, skip: int = 0
) -> Iterator[tuple[int, list[str] | ItemError, list[str]]]:
    """The rows that are not blank, each with the number of its first line, and its lines."""
    taken: list[str] = []

    def rest() -> Iterator[str]:
        for line in islice(lines, skip, None):
            taken.append(line)
            yield line + "\n"

    quotechar = '"' if has_quoting else None
    reader = csv.reader(rest(), delimiter=delimiter, quotechar=quotechar, skipinitialspace=True, strict=True)
    while True:
        line, taken = skip + reader.line_num + 1, []
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"lines {line} to {skip + reader.line_num} are not valid CSV ({error}); check the quotes"
            yield line, ItemError(problem), taken
        else:
            if any(cell.strip() for cell in cells):
                yield line, cells, taken


def _dialect(head: list[str], delimiter: str, selection: Selection, *, has_quoting: bool = True) -> _Dialect:
    """Score a delimiter and find the header: the likeliest row above the first row with an image path."""
    image_columns = selection.image_columns
    rows = [
        (line, [cell.strip() for cell in cells])
        for line, cells, _ in _rows(head, delimiter, has_quoting)
        if isinstance(cells, list)
    ]
    start = next((index for index, (_, cells) in enumerate(rows) if looks_like_media(cells, selection.kind)), None)
    width = 1 if start is None else sum(map(bool, rows[start][1]))

    def score(cells: list[str]) -> tuple[bool, int]:
        known = find_column(image_columns[0], cells) is not None if image_columns else any(map(is_usual_name, cells))
        filled = sum(map(bool, cells))
        return known and (filled > 1 or width == 1), filled  # a lone "Images" above wider rows is a title

    above = rows[:start]
    # On a tie, take the last single-cell row (titles come before it) or the first wider row (data comes after it).
    line, names = max(
        above, key=lambda row: (score(row[1]), row[0] * (1 if score(row[1])[1] == 1 else -1)), default=(0, [])
    )
    if start is not None and not score(names)[0] and len(names) < width:
        return _Dialect(
            delimiter, line, [str(number + 1) for number in range(len(rows[start][1]))], (False, width), has_quoting
        )
    spanned = sum(name.count("\n") for name in names)
    return _Dialect(delimiter, line + spanned, names, score(names), has_quoting)

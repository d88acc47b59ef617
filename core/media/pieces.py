"""The pieces that a file is split into, each of which is an item: a video's clips and a document's pages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmtool.core.errors import ItemError

MAX_PAGES = 10_000


class Clip(NamedTuple):
    start: float
    end: float
    """In seconds from the first frame."""
    is_last: bool = False

    @property
    def position(self) -> float:
        return self.start

    @property
    def label(self) -> str:
        return f"{self.start:g} to {self.end:g} s"

    def path_in(self, path: str) -> str:
        """As a W3C media fragment."""
        return f"{path}#t={self.start:.10g},{self.end:.10g}"

    def content_in(self, content: str) -> str:
        return f"{content} {self.start} {self.end}"


class Page(NamedTuple):
    number: int
    """From 1."""
    is_last: bool = False

    @property
    def position(self) -> float:
        return self.number

    @property
    def label(self) -> str:
        return f"page {self.number}"

    def path_in(self, path: str) -> str:
        """As PDF viewers take it."""
        return f"{path}#page={self.number}"

    def content_in(self, content: str) -> str:
        """The first page is what a whole TIFF shows, so a row that was stored for the whole file is that page's."""
        return content if self.number == 1 else f"{content} page {self.number}"


Piece = Clip | Page


def pages_of(count: int) -> Iterator[Page]:
    if count > MAX_PAGES:
        raise ItemError(f"it has more pages than the limit of {MAX_PAGES:,}; split the file")
    return (Page(number, number == count) for number in range(1, count + 1))


def split_name(name: str) -> tuple[str, Piece | None]:
    """The inverse of `path_in`."""
    if match := re.fullmatch(r"(?s)(.+)#(?:page=([1-9]\d*)|t=(\d+\.?\d*),(\d+\.?\d*))", name):
        return match[1], Page(int(match[2])) if match[2] else Clip(float(match[3]), float(match[4]))
    return name, None


def is_later_page(piece: Piece | None) -> bool:
    return isinstance(piece, Page) and piece.number > 1


class PieceColumns(NamedTuple):
    """The columns in which a table says which piece of its file a row is about."""

    has_clips: bool
    page: str
    """That column's name. It is `mmtool_page` if one of the user's is `page`."""

    @property
    def keys(self) -> list[str]:
        """With the path, these tell items apart and put them in order."""
        return [*["start"] * self.has_clips, self.page]

    @property
    def all(self) -> list[str]:
        return [*["start", "end"] * self.has_clips, self.page]

    def piece(self, row: Mapping[str, Any]) -> Piece | None:
        if self.has_clips and row["start"] is not None:
            return Clip(row["start"], row["end"])
        return Page(number) if (number := row.get(self.page)) else None

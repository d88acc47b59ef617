"""What `search` and `dedupe` find, and their report."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from html import escape

from mmtool.core.sources.stored import StoredItem, piece_columns
from mmtool.core.storage.names import printable
from mmtool.core.table.places import Places
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.report import Report, notes, stored_picture
from mmtool.core.tasks.page import Page


@dataclass(frozen=True)
class Match:
    path: str
    """From the current folder. A clip's has its time range and a page's its number, as `edit` takes it."""
    similarity: float
    """The cosine with the query, or with the best image of its group."""
    row: Row = field(repr=False)
    """The table's columns, without the embedding."""
    stored: StoredItem = field(repr=False)

    @classmethod
    def of(cls, row: Row, similarity: float, table: Snapshot, places: Places) -> "Match":
        place, piece = places.from_here(row["path"], row["item_stamp"]), piece_columns(table).piece(row)
        return cls(piece.path_in(place) if piece else place, similarity, row, StoredItem(place, [row], piece))

    @property
    def size(self) -> str:
        return f"{self.row['width']} x {self.row['height']}, {self.row['file_size'] or 0:,} bytes"


class MatchReport(Page):
    verb, side, worst = "shown", Report.side, Report.worst

    def write_all(self, title: str, table: Snapshot, matches: Iterable[tuple[Match, str]]) -> None:
        """Each match comes with a heading. One that has any begins a row."""
        self.title, self.model, count = escape(title), table.footer["model"], 0
        for count, (match, heading) in enumerate(matches, 1):
            row, facts = match.row, f"similarity {match.similarity:.3f}, {match.size}"
            body = f'<h3 class="best">{escape(heading)}</h3>' * bool(heading)
            body += f'<p dir="auto">{escape(row["caption"] or "")}</p>{notes([facts])}'
            picture = partial(stored_picture, match.stored, table.footer, self.side)
            self.add_card(printable(match.path), picture, body, [], failed=False, rank=count)
        self.write(count, 0)

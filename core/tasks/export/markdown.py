"""`--markdown`: a file for each document, with its pages in order. It needs the table alone."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby, takewhile
from pathlib import Path

from mmtool.core.errors import require
from mmtool.core.media.doctags import as_markdown, has_unread_table
from mmtool.core.media.pieces import Page
from mmtool.core.sources.stored import StoredItem, piece_columns
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url, without_query
from mmtool.core.table.places import Places, container_of
from mmtool.core.table.query import SelectedRows, quoted
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import Row
from mmtool.core.table.values import as_text
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.export.drafts import Drafts, held, why_not_ours, writing
from mmtool.core.tasks.export.exporter import Exported
from mmtool.core.tasks.ledger import Ledger, entries_in

log = logging.getLogger(__name__)

_CUTS = {"length": "was cut at the token limit", "loop": "was cut where the model began to repeat itself"}
_LONGEST_NAME = 220
"""In bytes. The name of a file's draft is longer still."""


class Documents:
    """Each file is replaced on its own, so that one that must be kept does not hold up the others."""

    def __init__(self, folder: AnyPath, table: Snapshot, rows: SelectedRows, ledger: Ledger, stack: ExitStack) -> None:
        self._folder = folder = Path(_local(folder)).expanduser()
        require(fs.is_folder(folder) or not fs.exists(folder), f"--markdown takes a folder, and {folder} is a file.")
        stack.enter_context(held(folder, folder))
        places, marks = Places(table.folder), Curation.of(table).marks
        is_hidden = " OR ".join(map(quoted, marks))
        listed = rows.all(
            f"SELECT path, min(item_stamp) AS stamp, count(DISTINCT item_id) FILTER ({is_hidden}) AS hidden,"
            f" count(DISTINCT item_id) FILTER (NOT ({is_hidden})) AS shown, min(sha256) AS content,"
            f" max({quoted(piece_columns(table).page)}) FILTER (NOT {quoted(marks.gone)}) AS last_page"
            " FROM whole GROUP BY path ORDER BY path"
        )
        self._stored = {row["path"]: row for row in listed}
        self._names = _names({row["path"]: places.from_here(row["path"], row["stamp"]) for row in listed})
        self._ledger = ledger
        if table.is_unfinished:
            log.warning("The table is not finished, so documents may lack their last pages.")

    def write(self, items: Iterable[StoredItem], column: str, result: Exported, *, overwrite: bool) -> None:
        current = {self._folder / self._names[path] for path, stored in self._stored.items() if stored["shown"]}
        result.captions = result.error_rows = 0
        for path, pages in groupby(items, lambda item: item.rows[0]["path"]):
            target, stored = self._folder / self._names[path], self._stored[path]
            document = _Document(pages, column, stored["last_page"] or 0)
            current.add(target)
            result.captions += document.read
            result.error_rows += document.failed
            if not overwrite and (reason := self._why_kept(target, document, stored)):
                result.kept_documents.append((str(target), reason))
            else:
                self._replace(target, document, stored["content"])
                result.documents += 1
                result.marked_pages += document.marked
        with writing(self._folder):
            self._remove_outdated(current)

    def _why_kept(self, target: Path, document: "_Document", stored: Row) -> str | None:
        """A file may lose its rejected and gone pages, but not together with any others."""
        if not fs.exists(target, follow_links=False):
            return None
        pages = document.read + stored["hidden"] * (document.read + document.failed >= stored["shown"])
        earlier = self._ledger.entry(target).get("captions", 0)
        shrinks = f"has {earlier:,} pages, which is more than this export has" if pages < earlier else None
        return why_not_ours(target, self._ledger) or shrinks

    def _replace(self, target: Path, document: "_Document", content: str | None) -> None:
        drafts = Drafts(target, self._ledger, [])
        with writing(target), ExitStack() as stack:
            stack.callback(drafts.discard)
            fs.make_folder(target.parent)
            drafts.new(target).write(document.text.encode(errors="replace"))
            drafts.publish(document.read, document=content)

    def _remove_outdated(self, current: set[Path]) -> None:
        """The unedited files of documents that are renamed, rejected or gone. The table still holds their text."""
        contents = {stored["content"] for stored in self._stored.values()} - {None}
        written = {Path(inner, entry["name"]) for inner, _ in fs.walk(str(self._folder)) for entry in entries_in(inner)}
        for path in filter(fs.exists, written - current):
            if self._ledger.entry(path).get("document") in contents and not why_not_ours(path, self._ledger):
                fs.remove(path)


class _Document:
    """One file's Markdown, and how many of its pages were read, failed and marked."""

    def __init__(self, items: Iterable[StoredItem], column: str, last_page: int) -> None:
        self.read = self.failed = self.marked = 0
        self.text = "\n".join(f"{block}\n" for block in self._blocks(items, column, last_page))

    def _blocks(self, items: Iterable[StoredItem], column: str, last_page: int) -> Iterator[str]:
        expected = 1
        for item in items:
            if isinstance(item.piece, Page):
                yield from self._left_out(range(expected, item.piece.number))
                expected = item.piece.number + 1
            if item.piece:
                yield f"<!-- {item.piece.label} -->"
            for row in item.rows:
                yield from self._of_row(row, column, item.piece.label.capitalize() if item.piece else "This file")
        yield from self._left_out(range(expected, last_page + 1))

    def _left_out(self, pages: range) -> Iterator[str]:
        if pages:
            subject = f"Page {pages[0]} is" if len(pages) == 1 else f"Pages {pages[0]} to {pages[-1]} are"
            yield self._mark(f"{subject} left out.", len(pages))

    def _of_row(self, row: Row, column: str, subject: str) -> Iterator[str]:
        if row["error"] is not None:
            self.failed += 1
            yield self._mark(f"{subject} could not be read: {row['error']}")
            return
        self.read += 1
        if text := as_markdown(answer := as_text(row[column] or "")):
            yield text
        if has_unread_table(answer):
            yield self._mark(f"{subject} has a table that the model did not read.")
        if cut := _CUTS.get(row.get("finish") or ""):
            yield self._mark(f"{subject} {cut}.")

    def _mark(self, note: str, pages: int = 1) -> str:
        self.marked += pages
        return "> **[mmtool]** " + re.sub(r"([\\`*_<>\[\]])", r"\\\1", " ".join(note.split()))


def _local(folder: AnyPath) -> AnyPath:
    require(not is_url(folder), "--markdown is written to a local folder.")
    return folder


def _names(places: dict[str, str]) -> dict[str, str]:
    """For each path, its place below the folder that all share, ending in .md. Files of one stem keep their endings."""
    steps = {path: _steps(place) for path, place in places.items()}
    levels = zip(*(parts[:-1] for parts in steps.values()), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))
    names = {path: "/".join(parts[shared:]) for path, parts in steps.items()}
    stems = Counter(os.path.splitext(name)[0].casefold() for name in names.values())
    taken: Counter[str] = Counter()
    for path, name in names.items():
        name = stem if stems[(stem := os.path.splitext(name)[0]).casefold()] == 1 else name
        taken[name.casefold()] += 1
        names[path] = name + f" ({taken[name.casefold()]})" * (taken[name.casefold()] > 1) + ".md"
    return names


def _steps(place: str) -> list[str]:
    """An archive is a folder here. No step leads upwards, whatever its members are named."""
    container = container_of(place) or place
    outer = without_query(container) if is_url(container) else os.path.abspath(container)
    parts = f"{outer}/{place[len(container) + 1 :]}".split("/")
    return [os.fsdecode(os.fsencode(part)[-_LONGEST_NAME:]) for part in parts if part.strip(".")]

"""`--markdown`: a file for each document, with its pages in order. It needs the table alone."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby, takewhile
from pathlib import Path

from mmtool.core.errors import MmtoolError, require
from mmtool.core.media.doctags import as_markdown, has_unread_table
from mmtool.core.media.pieces import Page
from mmtool.core.sources.stored import StoredItem
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url, without_query
from mmtool.core.table.places import Places, container_of
from mmtool.core.table.query import SelectedRows
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import Row
from mmtool.core.table.values import as_text
from mmtool.core.tasks.export.drafts import Drafts, held, writing
from mmtool.core.tasks.export.exporter import Exported
from mmtool.core.tasks.ledger import Ledger, entries_in

log = logging.getLogger(__name__)

_CUTS = {"length": "was cut at the token limit", "loop": "was cut where the model began to repeat itself"}
_LONGEST_NAME = 220
"""In bytes. The name of a file's draft is longer still."""


class Documents:
    def __init__(self, folder: AnyPath, table: Snapshot, rows: SelectedRows, ledger: Ledger, stack: ExitStack) -> None:
        self._folder = folder = Path(_local(folder)).expanduser()
        require(fs.is_folder(folder) or not fs.exists(folder), f"--markdown takes a folder, and {folder} is a file.")
        stack.enter_context(held(folder, folder))
        places = Places(table.folder)
        listed = rows.stream("SELECT path, min(item_stamp) FROM whole GROUP BY path ORDER BY path")
        names = _names({row["path"]: places.from_here(*row.values()) for row in listed})
        self._targets = {path: folder / name for path, name in names.items()}
        wanted = {self._targets[row["path"]] for row in rows.stream("SELECT DISTINCT path FROM t")}
        ours = (
            path
            for inner, _ in fs.walk(str(folder))
            for entry in entries_in(inner)
            if entry.get("is_document") and entry["table"] == ledger.table_id(path := Path(inner, entry["name"]))
        )
        self.drafts = Drafts(folder, ledger, sorted(filter(fs.exists, {*wanted, *ours})))
        stack.callback(self.drafts.discard)
        self._counts: Counter[str] = Counter()
        if table.is_unfinished:
            log.warning("The table is not finished, so documents may lack their last pages.")

    def write(self, items: Iterable[StoredItem], column: str) -> None:
        for path, pages in groupby(items, lambda item: item.rows[0]["path"]):
            target = self._targets[path]
            with writing(target):
                fs.make_folder(target.parent)
                with self.drafts.new(target) as file:
                    for number, block in enumerate(self._blocks(pages, column)):
                        file.write(b"\n" * bool(number) + f"{block}\n".encode(errors="replace"))
            self._counts["documents"] += 1

    def publish(self, result: Exported, may_lack: float) -> None:
        """`may_lack` is how many pages fewer than the earlier export this one can have."""
        counts, earlier = self._counts, self.drafts.earlier_captions()
        if self.drafts.earlier and (not counts["read"] or counts["read"] + may_lack < earlier):
            raise MmtoolError(
                f"{self._folder} is left as it was: it has {earlier:,} pages, and this export would have "
                f"{counts['read']:,}.\nFinish the table, or replace the export with --overwrite."
            )
        with writing(self._folder):
            self.drafts.publish(counts["read"], is_document=True)
        result.captions, result.error_rows = counts["read"], counts["failed"]
        result.documents, result.marked_pages = counts["documents"], counts["marked"]

    def _blocks(self, items: Iterable[StoredItem], column: str) -> Iterator[str]:
        expected = 1
        for item in items:
            if isinstance(item.piece, Page):
                if (missing := item.piece.number - expected) > 0:
                    pages = (
                        f"Page {expected} is" if missing == 1 else f"Pages {expected} to {item.piece.number - 1} are"
                    )
                    yield self._mark(f"{pages} left out.", missing)
                expected = item.piece.number + 1
            if item.piece:
                yield f"<!-- {item.piece.label} -->"
            for row in item.rows:
                yield from self._of_row(row, column, item.piece.label.capitalize() if item.piece else "This file")

    def _of_row(self, row: Row, column: str, subject: str) -> Iterator[str]:
        self._counts["read" if row["error"] is None else "failed"] += 1
        if row["error"] is not None:
            yield self._mark(f"{subject} could not be read: {row['error']}")
            return
        if text := as_markdown(answer := as_text(row[column] or "")):
            yield text
        if has_unread_table(answer):
            yield self._mark(f"{subject} has a table that the model did not read.")
        if cut := _CUTS.get(row.get("finish") or ""):
            yield self._mark(f"{subject} {cut}.")

    def _mark(self, note: str, pages: int = 1) -> str:
        self._counts["marked"] += pages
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

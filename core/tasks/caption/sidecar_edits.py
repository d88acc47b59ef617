"""Taking a person's corrections from sidecars into their rows.

A folder's ledger says what mmtool wrote into each sidecar, and a row which edit it has taken in already. So an old
correction never undoes a later redo or `edit`, and no file's time or attributes decide what is an edit.
"""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from mmtool.core.errors import MmtoolError
from mmtool.core.sources.items import Item
from mmtool.core.sources.stored import piece_columns
from mmtool.core.storage import fs
from mmtool.core.storage.content import file_sha256, stamp_of
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import is_url
from mmtool.core.table.editing import editing
from mmtool.core.table.places import Places
from mmtool.core.table.snapshot import Snapshot, kind_of, snapshot
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.curation import Curated, Curation
from mmtool.core.tasks.caption.sidecars import Wording, edit_mark, is_from, mark_of, sidecar_of, text_in
from mmtool.core.tasks.ledger import Entry, Ledger, entries_in

log = logging.getLogger(__name__)

Edits = dict[tuple[str, str], Curated]
"""By `item_id` and `prompt`."""


def take_sidecar_edits(name: AnyPath) -> int:
    """Store the edits that are new. Returns how many rows they change."""
    with suppress(MmtoolError), snapshot(name) as table:  # whatever is wrong with the table, its user meets that next
        if not sidecar_edits(table):
            return 0
        with editing(name) as editor:
            edits, curation = sidecar_edits(editor.table), Curation.of(editor.table)
            editor.save({key: curation.values(curated) for key, curated in edits.items()}, curation.types)
            return len(edits)
    return 0


def sidecar_edits(table: Snapshot, only: Collection[str] | None = None) -> Edits:
    """The edits that the table has not taken in, for all items or `only` some. It reads no image."""
    if kind_of(table.footer) != "captions" or table.footer.get("schema"):  # a schema's columns would disagree
        return {}
    curation, ledger, edits = Curation.of(table), Ledger(str(table.output.path)), Edits()
    for image, sidecars, rows in _with_sidecars(table, curation, only):
        for entry, text in sidecars:
            answers = [row for row in rows if len(rows) == 1 or entry.get("prompt") == digest(row["prompt"])[:8]]
            for row in answers[:1]:
                key = row["item_id"], row["prompt"]
                curated = edits.get(key) or curation.read(row)
                is_ours = is_from(curated, entry, ledger.table_id(Path(image)))
                if is_ours and (edited := _taken_in(curated, entry, text)) != curated and not _is_other(image, row):
                    if key in edits and edited.caption != curated.caption:
                        log.warning("%r is the later edit, and wins over %r.", entry["name"], curated.caption)
                    edits[key] = edited
    return edits


def _is_other(image: str, row: Row) -> bool:
    """Whether another image has taken the row's path. The sidecar is then that one's, and waits for the next run."""
    with suppress(OSError, ValueError):
        return not row["item_stamp"].startswith(stamp_of(fs.status(image))) and file_sha256(image) != row["sha256"]
    return False


def _taken_in(curated: Curated, entry: Entry, text: bytes) -> Curated:
    wording, read, ending = Wording(**entry.get("wording", {})), curated.read_marks, _ending(entry)
    mark = entry.get("read") if mark_of(text) == entry["text"] else mark_of(text)
    if mark == read.get(ending) or not (edit_mark(text, entry) or read.get(ending)):
        return curated
    caption = wording.caption_in(text)
    for known in curated.original, curated.caption:  # an editor may only have added a line break
        if known is not None and caption == wording.caption_in(wording(known).encode(errors="replace")):
            caption = known
    return replace(curated.with_caption(caption), sidecars_read=json.dumps(read | {ending: mark}))


def _with_sidecars(
    table: Snapshot, curation: Curation, only: Collection[str] | None
) -> Iterator[tuple[str, list[tuple[Entry, bytes]], list[Row]]]:
    """Each image that may have a new edit, with its sidecars' entries and texts, and its rows."""
    places, read_column, page = Places(table.folder), curation.names["sidecars_read"], piece_columns(table).page

    @lru_cache(16)
    def written_in(folder: str, origin: str) -> tuple[str, dict[str, list[Entry]]]:
        place, by_image = places.from_here(folder or ".", f";{origin}"), defaultdict(list)
        for entry in {entry["name"]: entry for entry in ([] if is_url(folder) else entries_in(place))}.values():
            if "image" in entry and entry.get("column", "caption") == "caption":
                by_image[printable(entry["image"])].append(entry)
        return place, by_image

    wanted = ["path", "item_stamp", "item_id", "prompt", "caption", "sha256", "error", *curation.types, page]
    for group in table.row_groups(wanted):
        read = group[read_column].to_pylist() if read_column in group.column_names else [None] * len(group)
        suspects: dict[str, tuple[list[tuple[Entry, bytes]], list[int]]] = {}
        columns = (group[name].to_pylist() for name in ("path", "item_stamp", "item_id"))
        for number, (path, stamp, key) in enumerate(zip(*columns, strict=True)):
            if only is not None and key not in only:
                continue
            folder, _, name = path.rpartition("/")
            place, by_image = written_in(folder, stamp.partition(";")[2].partition(";")[0])
            if name in by_image:
                sidecars = list(_texts(place, by_image[name]))
                if read[number] or any(edit_mark(text, entry) for entry, text in sidecars):
                    suspects.setdefault(os.path.join(place, name), (sidecars, []))[1].append(number)
        for image, (sidecars, numbers) in suspects.items():
            rows = (row for number in numbers for row in group.slice(number, 1).to_pylist())
            sidecars.sort(key=lambda pair: fs.status(Path(image).with_name(pair[0]["name"])).st_mtime)
            present = (row for row in rows if row["error"] is None and not row.get(curation.marks.gone))
            yield image, sidecars, [row for row in present if row.get(page) in (None, 1)]


def _texts(folder: str, entries: list[Entry]) -> Iterator[tuple[Entry, bytes]]:
    for entry in entries:
        with suppress(OSError, ValueError):
            if (text := text_in(os.path.join(folder, entry["name"]))) is not None:
                yield entry, text


def _ending(entry: Entry) -> str:
    return str(entry.get("ending") or entry["name"].removeprefix(os.path.splitext(entry["image"])[0]))


class SidecarMoves:
    """When sidecars were moved with their image, the ledger at the new place learns of them."""

    def __init__(self) -> None:
        self._folder, self._written = "", dict[tuple[str, str], dict[str, Entry]]()
        self._ledger: Ledger | None = None

    def follow(self, old: str, item: Item, content: str, curated: Curated) -> None:
        if is_url(old) or is_url(item.name) or item.is_embedded:
            return
        folder, name = os.path.split(old)
        if folder != self._folder or self._ledger is None:
            self._folder, self._ledger, self._written = folder, self._ledger or Ledger(""), defaultdict(dict)
            for entry in (entry for entry in entries_in(folder) if "image" in entry):
                self._written[entry["image"], entry["sha256"]][_ending(entry)] = entry
        for ending, entry in self._written.get((name, content[:16]), {}).items():
            with suppress(OSError, ValueError):
                text = text_in(path := sidecar_of(item.name, ending))
                is_known = text is not None and mark_of(text) in (entry["text"], curated.read_marks.get(ending))
                if is_known or (text is not None and not self._ledger.entry(path)):
                    with self._ledger.writing(path, entry | {"name": path.name, "image": os.path.basename(item.name)}):
                        pass

"""From the paths that a redo is given to the table's items."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from mmtool.core.errors import UsageError
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.stored import StoredItem, clip_of
from mmtool.core.storage import fs
from mmtool.core.storage.names import one_line, printable
from mmtool.core.storage.urls import is_url, is_web, without_secrets
from mmtool.core.table.identity import Stamp
from mmtool.core.table.places import Places, stretch_path
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import Row


@dataclass
class Found:
    items: list[StoredItem] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """The names that lead to no row."""
    skipped: Counter[str] = field(default_factory=Counter)


def find_stored(names: Sequence[str], table: Snapshot, selection: Selection, where: str | None) -> Found:
    """A name is a row's path, in any spelling, or else any source, such as a folder or a whole archive."""
    found, places = Found(), Places(table.folder)
    ids, met = _matching({_normal(name) for name in names}, table, places)
    inside = {name: list(_items_of(name, selection)) for name in names if _normal(name) not in met}
    if marks := {mark for items in inside.values() for item in items for mark in _marks(item)}:
        more, met = _matching(marks, table, places)
        ids |= more
    for name, items in inside.items():
        if (new := sum(met.isdisjoint(_marks(item)) for item in items)) == len(items):
            found.unknown.append(name)
        elif new:
            found.skipped["not in the table"] += new
    typed = (selection.links.item(name) for name in names if is_web(name))
    listed = (item for items in inside.values() for item in items)
    links = {item.path: item for item in chain(typed, listed) if item.parts}
    rows: dict[str, list[Row]] = defaultdict(list)
    for group in table.row_groups() if ids else ():
        for row in group.filter([key in ids for key in group["item_id"].to_pylist()]).to_pylist():
            rows[row["item_id"]].append(row)
    chosen = None if where is None else _chosen(table, where, ids)
    for key, own in rows.items():
        spared = frozenset(row["prompt"] for row in own if chosen is not None and (key, row["prompt"]) not in chosen)
        if any(row["prompt"] not in spared for row in own):
            clip = clip_of(own[0], bool(table.footer.get("clip_seconds")))
            place = places.from_here(own[0]["path"], own[0]["item_stamp"])
            found.items.append(StoredItem(place, own, clip, spared, links.get(place)))
    found.items.sort(key=lambda item: item.container or "")
    return found


def _chosen(table: Snapshot, where: str, ids: set[str]) -> set[tuple[str, str]]:
    from mmtool.core.table.query import selected  # no other run needs DuckDB

    with selected(table, where) as rows:
        pairs = ((row["item_id"], row["prompt"]) for row in rows.stream("SELECT item_id, prompt FROM t"))
        return {pair for pair in pairs if pair[0] in ids}


def _matching(marks: set[str], table: Snapshot, places: Places) -> tuple[set[str], set[str]]:
    """The ids of the items that have one of the marks, and the marks that some item has."""
    ids, met = set(), set()
    times = ["start", "end"] if table.footer.get("clip_seconds") else []
    for group in table.row_groups(["path", "item_id", "item_stamp", *times]):
        for path, key, stamp, *stretch in zip(*group.to_pydict().values(), strict=True):
            place = places.from_here(path, stamp)
            as_stored = _normal(path) if place != path and not fs.exists(path) else ""
            as_clip = _normal(stretch_path(place, *stretch)) if stretch and stretch[0] is not None else ""
            if own := marks & {_normal(place), as_stored, as_clip, key, Stamp.parse(stamp).group}:
                ids.add(key)
                met |= own
    return ids, met


def _items_of(name: str, selection: Selection) -> Iterator[Item]:
    """Without their content, unless that is a URL."""
    with suppress(UsageError):
        if not is_web(name) and (is_url(name) or fs.exists(name) or glob.has_magic(name) or "{" in name):
            opener = partial(open_dataset, selection=selection)
            with Listing([name], selection.kind, opener=opener, links=selection.links).items() as items:
                yield from (item if is_web(item.name) else Item(item.path, item.key) for item in items)


def _marks(item: Item) -> tuple[str, str]:
    return _normal(item.path), item.key


def _normal(path: str) -> str:
    return one_line(printable(without_secrets(path) if is_url(path) else os.path.abspath(path))).strip()

"""Finding the stored items that a user names, for a redo or an edit."""

import glob
import os
from collections import Counter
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
from mmtool.core.sources.stored import piece_columns
from mmtool.core.storage import fs
from mmtool.core.storage.names import one_line, printable
from mmtool.core.storage.urls import is_url, is_web, without_secrets
from mmtool.core.table.identity import Stamp
from mmtool.core.table.places import Places
from mmtool.core.table.snapshot import Snapshot


@dataclass
class Named:
    singly: set[str]
    """The ids of the items that are named by their own path."""
    ids: set[str]
    """Those too that a folder, a glob or a dataset lists."""
    links: dict[str, Item] = field(default_factory=dict)
    """The named items that have content, by path. A URL among them has the secrets that the table omits."""
    unknown: list[str] = field(default_factory=list)
    """The names that lead to no row."""
    skipped: Counter[str] = field(default_factory=Counter)


def find_named(names: Sequence[str], table: Snapshot, selection: Selection) -> Named:
    """A name is a row's path, in any spelling, or else any source, such as a folder or a whole archive."""
    places = Places(table.folder)
    singly, met = _matching({_normal(name) for name in names}, table, places)
    named = Named(singly, set(singly))
    inside = {name: list(_items_of(name, selection)) for name in names if _normal(name) not in met}
    if marks := {mark for items in inside.values() for item in items for mark in _marks(item)}:
        more, met = _matching(marks, table, places)
        named.ids |= more
    for name, items in inside.items():
        if (new := sum(met.isdisjoint(_marks(item)) for item in items)) == len(items):
            named.unknown.append(name)
        elif new:
            named.skipped["not in the table"] += new
    typed = (selection.links.item(name) for name in names if is_web(name))
    named.links = {item.path: item for item in chain(typed, *inside.values()) if item.parts}
    return named


def _matching(marks: set[str], table: Snapshot, places: Places) -> tuple[set[str], set[str]]:
    """The ids of the items that have one of the marks, and the marks that some item has."""
    ids, met = set(), set()
    pieces = piece_columns(table)
    for group in table.row_groups(["path", "item_id", "item_stamp", *pieces.all]):
        for row in group.to_pylist():
            path, key, stamp = row["path"], row["item_id"], row["item_stamp"]
            place = places.from_here(path, stamp)
            as_stored = _normal(path) if place != path and not fs.exists(path) else ""
            as_piece = _normal(piece.path_in(place)) if (piece := pieces.piece(row)) else ""
            if matched := marks & {_normal(place), as_stored, as_piece, key, Stamp.parse(stamp).group}:
                ids.add(key)
                met |= matched
    return ids, met


def _items_of(name: str, selection: Selection) -> Iterator[Item]:
    """The items that a name lists, without their content unless it is a URL."""
    with suppress(UsageError):
        if not is_web(name) and (is_url(name) or fs.exists(name) or glob.has_magic(name) or "{" in name):
            opener = partial(open_dataset, selection=selection)
            with Listing([name], selection.kind, opener=opener, links=selection.links).items() as items:
                yield from (item if is_web(item.name) else Item(item.path, item.key) for item in items)


def _marks(item: Item) -> tuple[str, str]:
    return _normal(item.path), item.key


def _normal(path: str) -> str:
    return one_line(printable(without_secrets(path) if is_url(path) else os.path.abspath(path))).strip()

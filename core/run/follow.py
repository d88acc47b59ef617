"""Rows follow their files: to a new name, out of sight when a file is gone, and back when it returns.

A file is known by its content. A listed item takes over a stored one with the same work, if that one's file is missing
or now holds something else. No result is removed: rows that lose their name to another file's are kept, as gone.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath

from mmtool.core.run.sharing import ShardPlan
from mmtool.core.run.task import Job
from mmtool.core.sources.filters import EXCLUDED, NOT_INCLUDED, OTHER_PAGES
from mmtool.core.sources.items import MEMORY_STAMP
from mmtool.core.storage import fs
from mmtool.core.storage.content import file_sha256, stamp_of
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_remote, is_url, is_web
from mmtool.core.table.identity import Stamp, source_id
from mmtool.core.table.index import Entry
from mmtool.core.table.places import Places, container_of
from mmtool.core.table.spec import Marks, Row
from mmtool.core.table.table import Table

_NAMELESS = Stamp("nameless", origin="nameless")
"""For rows whose path now belongs to another file."""
_SAME_WORK_CACHED = 1024


class Follower:
    def __init__(self, table: Table, marks: Marks, folder: str, claim: Callable[[str], bool]) -> None:
        """`claim` takes a stored item's key for this run, and returns False if it was taken already."""
        self._table, self._marks, self._folder, self._claim = table, marks, folder, claim
        self._places, self._lock = Places(folder), threading.Lock()
        self._candidates = lru_cache(_SAME_WORK_CACHED)(self._candidates_for)
        self._stamps_in = lru_cache(4)(_stamps_in)
        self._taken: set[tuple[str, str | None]] = set()
        self._displaced: dict[tuple[str, str | None], list[Row]] = {}
        """Both are by key and work."""
        self._emptied: set[str] = set()
        """Folders that no longer exist, and whose files have turned up elsewhere."""
        self.unreachable: list[Entry] = []
        """Stored items that a source names, and whose files cannot be read."""

    def match(self, job: Job) -> bool:
        """Find the earlier rows of a job whose work is known. Returns False for a rejected item, to leave alone."""
        stored = self._table.entry(job.stored_key or job.item.key)
        if stored and stored.work == job.work:
            return True
        with self._lock:
            self._inherit(job)
            if stored and job.inherited is None and self._was_renamed_nearby(stored, job):
                job.inherited = []
            if stored and job.inherited is not None and stored.error is None:
                self._displaced[stored.key, stored.work] = self._table.rows(stored)
        return not (stored and stored.is_rejected and not stored.is_gone and job.inherited is None)

    def keep_displaced(self) -> None:
        with self._lock:
            for (key, work), rows in self._displaced.items():
                if (key, work) not in self._taken:
                    identity = {"item_id": (new_key := digest(key, str(work))), "item_stamp": str(_NAMELESS)}
                    self._table.revise(new_key, [row | identity | {self._marks.gone: True} for row in rows])

    def mark_gone(self, share: ShardPlan, moved_origins: set[str]) -> int:
        """Mark what a folder or a manifest that was read to its end no longer has. Returns how many items that is.

        `moved_origins` are those of stored rows whose paths are known to mean the files of this run.
        """
        listing = share.listing
        read = (listing.read_whole - share.pieces) | (self._emptied if listing.read_whole else set())
        is_filtered = any(listing.skipped[reason] for reason in (EXCLUDED, NOT_INCLUDED, OTHER_PAGES))
        lists = {fs.real_path(source.location) for source in listing.sources if source.location and source.holds_files}
        manifests = set() if is_filtered else {source_id(path, self._folder) for path in lists & read}

        def is_gone(entry: Entry) -> bool:
            if entry.stamp.source in manifests:
                return True
            if entry.stamp.origin in moved_origins and not os.path.isabs(entry.path):
                return _lies_in(entry.path, read) and (fs.is_missing(entry.path) or self._has_other_row(entry))
            return (place := self._missing_place(entry)) is not None and _lies_in(place, read)

        unlisted = (self._table.entry(key) for key in (self._table.keys() if read else ()) if self._claim(key))
        gone = [entry for entry in unlisted if entry and share.holds(entry.stamp.group or entry.key) and is_gone(entry)]
        gone = [entry for entry in (*gone, *filter(self._missing_place, self.unreachable)) if not entry.is_gone]
        for entry in sorted(gone, key=lambda entry: (entry.file, entry.chunk)):
            if rows := self._table.rows(entry):
                self._table.revise(entry.key, [row | {self._marks.gone: True} for row in rows])
        return len(gone)

    def _inherit(self, job: Job) -> None:
        assert job.work
        candidates, may_take_key = self._candidates(job.work), job.stored_key in (None, job.item.key)
        for likeness in _likenesses(job.item.path, job.item.stamp):
            while candidates.get(likeness):
                entry = candidates[likeness].pop()
                if (entry.key, entry.work) in self._taken:
                    continue
                place = self._missing_place(entry)
                if place or entry.stamp == _NAMELESS:
                    if not (may_take_key and self._claim(entry.key)):
                        continue
                    job.stored_key = entry.key
                elif not (place := self._reused_place(entry)):
                    continue
                self._taken.add((entry.key, entry.work))
                job.inherited = self._displaced.pop((entry.key, entry.work), None) or self._table.rows(entry)
                job.moved_from = place
                if place and not is_url(place) and fs.is_missing(folder := os.path.dirname(place) or "."):
                    self._emptied.add(fs.real_path(folder))
                return

    def _candidates_for(self, work: str) -> dict[Hashable, list[Entry]]:
        candidates = defaultdict(list)
        for entry in reversed(self._table.had_work(work)):
            for likeness in _likenesses(entry.path, entry.stamp.content):
                candidates[likeness].append(entry)
        return candidates

    def _missing_place(self, entry: Entry) -> str | None:
        """Where the item's file was, if it is surely there no more."""
        path = entry.path
        if entry.stamp == _NAMELESS or entry.stamp.content == MEMORY_STAMP or "|" in path:
            return None
        if is_url(path):
            return path if is_remote(path) and not is_web(path) and "#" not in path and fs.is_missing(path) else None
        if not fs.is_missing(place := self._places.from_here(path, str(entry.stamp))) or container_of(place):
            return None
        last_seen = self._places.last_seen(path, entry.stamp, entry.key)
        return last_seen if last_seen and fs.is_missing(last_seen) else None

    def _reused_place(self, entry: Entry) -> str | None:
        """The item's path, if the file there has other content now, as when files are numbered anew."""
        if is_url(place := self._places.from_here(entry.path, str(entry.stamp))):
            return None
        with suppress(OSError, ValueError):
            if stamp_of(fs.status(place)) != _file_stamp(entry.stamp.content):
                return place if {row["sha256"] for row in self._table.rows(entry)} - {file_sha256(place)} else None
        return None

    def _was_renamed_nearby(self, stored: Entry, job: Job) -> bool:
        """Whether the file that had this name is still in the folder. A rename keeps its size and its time."""
        before = _file_stamp(stored.stamp.content)
        if before == _file_stamp(job.item.stamp) or job.item.is_embedded or is_url(job.item.name):
            return False
        return (stored.key, stored.work) in self._taken or before in self._stamps_in(os.path.dirname(job.item.name))

    def _has_other_row(self, entry: Entry) -> bool:
        key = digest(fs.real_path(entry.path))
        return key != entry.key and not self._claim(key)


def _likenesses(path: str, stamp: str) -> list[Hashable]:
    """What tells copies of one image apart, the surest first."""
    name, stamp = os.path.basename(path), _file_stamp(stamp)
    return [(name, stamp), ("", stamp), (name, ""), ()]


def _file_stamp(stamp: str) -> str:
    """Without the stamps of hint files."""
    return stamp.partition("+")[0]


def _stamps_in(folder: str) -> set[str]:
    stamps = set()
    with suppress(OSError):
        for name in fs.list_folder(folder):
            with suppress(OSError):
                stamps.add(stamp_of(fs.status(os.path.join(folder, name))))
    return stamps


def _lies_in(path: str, folders: set[str]) -> bool:
    if is_url(path):
        return any(path.startswith(f"{folder}/") for folder in folders)
    folder = PurePath(fs.real_path(os.path.dirname(path) or "."))
    return not folders.isdisjoint(map(str, [folder, *folder.parents]))

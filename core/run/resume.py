"""Resume: matching each listed item to its stored rows, and deciding whether it still needs work.

An item is identified by its group: its file, and the question that a dataset's row asks about it. Rows of one group
differ only in their kept columns. Each listed item claims one stored item, preferably one with the same values.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from mmtool.core.run.follow import Follower
from mmtool.core.run.sharing import ShardPlan
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Question, Task
from mmtool.core.sources.items import MEMORY_STAMP, UNREADABLE_STAMP, Item
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest
from mmtool.core.table import migrations
from mmtool.core.table.identity import Identity, Stamp, origin_of, source_id
from mmtool.core.table.index import Entry, scratch_database
from mmtool.core.table.migrations import FIRST_RELEASE
from mmtool.core.table.spec import Row
from mmtool.core.table.table import Table

StillDone = Callable[[Item, list[Row], Summary], bool]


class Matcher:
    def __init__(self, tables: Sequence[Table], output_folder: Path | None) -> None:
        self._tables, self._table = tables, tables[0]
        self._start = fs.real_path(".")
        self._folder = str(output_folder or self._start)
        self._origin = "".join(halves := origin_of(self._start, self._folder))
        self._moved_from = {origin for origin in self._table.origins if origin.startswith(halves[0])} - {self._origin}
        self.moved_origins: set[str] = set()
        """Those of the rows that `match_by_content` has matched."""
        self._source_id = lru_cache(64)(self._id_of_source)
        self._lock = threading.RLock()
        self._database = scratch_database()
        self._database.executescript(
            "CREATE TABLE claimed (key PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE filled (pool PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE offered (pool, variant, key, PRIMARY KEY (pool, variant, key)) WITHOUT ROWID"
        )
        self.follower = None
        if self._table.marks and self._table.had_rows:
            self.follower = Follower(self._table, self._table.marks, self._folder, self._claim)

    def job_for(self, item: Item, question: Question, order: int) -> tuple[Job, Entry | None]:
        """The item's job, with the key that it is stored under from now on, and its stored entry if any."""
        with self._lock:
            group, entry, moved = question.group, None, None
            if self._table.had_rows:
                entry = self._take(group, lambda: self._table.group(group), item) or self._by_position(item, question)
                moved = None if entry else self._before_move(item, question)
            key = entry.key if entry else self._new_key(group, item.variant)
        known = entry or moved
        item = item if key == item.key else replace(item, key=key)
        return Job(item, order, group=group, stored_key=known.key if known else None), known

    def match_by_content(self, job: Job) -> None:
        """Match by path and content, for files that were moved without the output or are mounted elsewhere."""
        item, work = job.item, job.work
        table = next((table for table in self._tables if table.had_rows), None)
        if work and table and not table.entry(job.stored_key or item.key):
            with self._lock:
                entry = self._take(
                    digest(work, item.path), lambda: table.at_path_with_work(item.path, work), item, table
                )
            job.stored_key = entry.key if entry else None
            self.moved_origins |= {entry.stamp.origin} - {self._origin} if entry else set()

    def identity(self, job: Job) -> Identity:
        item, former = job.item, job.stored_key
        source = self._source_id(item.source) if item.source else ""
        stamp = Stamp(item.stamp, item.variant, self._origin, "" if job.group == item.key else job.group, source)
        return Identity(item.path, item.key, job.stamp or stamp, None if former == item.key else former)

    def drop_stale_errors(self, share: ShardPlan) -> None:
        """Remove the error rows of items that a fully read dataset or folder no longer lists."""
        listed = share.listing.read_whole - share.pieces
        ids, whole_ids = set(map(self._id_of_source, listed)), set(map(self._id_of_source, share.whole))
        removed = set()
        for table in self._tables:
            for entry in table.failed():
                stamp = entry.stamp
                if self._is_claimed(entry.key) or not (
                    stamp.source in whole_ids or share.holds(stamp.group or entry.key)
                ):
                    continue
                path = (
                    migrations.source_of_bad_row(entry.path, stamp) if stamp.content == UNREADABLE_STAMP else entry.path
                )
                is_stale = stamp.source in ids or (path and fs.real_path(path) in listed)
                if is_stale and not entry.is_rejected and all(row["error"] is not None for row in table.rows(entry)):
                    table.revise(entry.key, [])
                    removed.add(entry.key)
        for key in removed:
            self._claim(key)

    def drop_later_pieces(self, last: Item) -> None:
        """A file that has become shorter keeps no rows past its end. One that is no longer split has one page."""
        end = last.piece.position if last.piece else 1
        for entry in self._table.at_path(last.path, None) if self._table.had_rows else ():
            if entry.stamp.content != last.stamp and entry.stamp.origin in {self._origin, *self._moved_from}:
                positions = (row[name] or 0 for row in self._table.rows(entry) for name in self._table.positions)
                if max(positions, default=0) > end and self._claim(entry.key):
                    self._table.revise(entry.key, [])

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _by_position(self, item: Item, question: Question) -> Entry | None:
        if not item.variant or FIRST_RELEASE not in self._table.origins:
            return None
        if self._insert("filled", f"chain {item.key}"):
            for entry in migrations.rows_by_position(item.key, self._table.entry):
                self._offer(digest(item.key, entry.question), [entry])
                self._offer(digest(item.key, entry.stamp.variant), [entry])
        # The values count too, because that release wrote a date into a prompt differently.
        pools = (digest(item.key, known_by) for known_by in (question.prompts, item.variant))
        return next(filter(None, (self._take_offered(pool, item, self._table) for pool in pools)), None)

    def _before_move(self, item: Item, question: Question) -> Entry | None:
        """A relative path means the same file in a project that was moved or copied together with its output."""
        if os.path.isabs(item.path) or item.stamp == MEMORY_STAMP:
            return None
        origins = self._moved_from
        if FIRST_RELEASE in self._table.origins and migrations.may_have_moved(item.path, self._start, self._folder):
            origins = origins | {FIRST_RELEASE}
        if not origins:
            return None
        return self._take(
            digest(item.path, question.prompts),
            lambda: [
                entry for entry in self._table.at_path(item.path, question.prompts) if entry.stamp.origin in origins
            ],
            item,
            is_exact=item.piece is not None,
        )

    def _new_key(self, group: str, variant: str) -> str:
        key = group
        while self._table.entry(key) or not self._insert("claimed", key):
            key = digest(key, variant)
        return key

    def _take(
        self,
        pool: str,
        find: Callable[[], list[Entry]],
        item: Item,
        owner: Table | None = None,
        *,
        is_exact: bool = False,
    ) -> Entry | None:
        """Claim an entry from `find`, which with `is_exact` must be of the item's variant.

        Multiple entries are cached, so that a group of N rows takes O(N) time.
        """
        if not self._database.execute("SELECT 1 FROM filled WHERE pool = ?", (pool,)).fetchone():
            if len(entries := find()) < 2 and not is_exact:
                return next((entry for entry in entries if self._insert("claimed", entry.key)), None)
            self._insert("filled", pool)
            self._offer(pool, entries)
        return self._take_offered(pool, item, owner or self._table, is_exact=is_exact)

    def _take_offered(self, pool: str, item: Item, table: Table, *, is_exact: bool = False) -> Entry | None:
        of_variant, of_any = ("pool = ? AND variant = ?", (pool, item.variant)), ("pool = ?", (pool,))
        for condition, values in (of_variant,) if is_exact else (of_variant, of_any):
            while row := self._database.execute(f"SELECT * FROM offered WHERE {condition} LIMIT 1", values).fetchone():
                self._database.execute("DELETE FROM offered WHERE pool = ? AND variant = ? AND key = ?", row)
                if self._insert("claimed", row[2]):
                    return table.entry(row[2])
        return None

    def _offer(self, pool: str, entries: Iterable[Entry]) -> None:
        rows = ((pool, entry.stamp.variant, entry.key) for entry in entries)
        self._database.executemany("INSERT OR IGNORE INTO offered VALUES (?, ?, ?)", rows)

    def _claim(self, key: str) -> bool:
        with self._lock:
            return self._insert("claimed", key)

    def _is_claimed(self, key: str) -> bool:
        with self._lock:
            return bool(self._database.execute("SELECT 1 FROM claimed WHERE key = ?", (key,)).fetchone())

    def _insert(self, relation: str, value: str) -> bool:
        return bool(self._database.execute(f"INSERT OR IGNORE INTO {relation} VALUES (?)", (value,)).rowcount)

    def _id_of_source(self, source: str) -> str:
        return source_id(source, self._folder)


class Plan:
    def __init__(
        self, task: Task, tables: Sequence[Table], matcher: Matcher, summary: Summary, still_done: StillDone
    ) -> None:
        self._task, self._tables, self._matcher, self._summary = task, tables, matcher, summary
        self._still_done = still_done
        self._unread = 0

    def is_finished(self, partition: str) -> bool:
        """Whether every table has finished the partition. If so, its items are counted as done."""
        counts = [table.finished.get(partition, 0) for table in self._tables]
        if self._task.revisits or not all(counts):
            return False
        self._unread += counts[0]
        self._summary.already_done += counts[0]
        return True

    def jobs(self, share: ShardPlan, items: Iterator[Item], limit: int | None) -> Iterator[Job]:
        """The items that are new, changed or failed, among the shard's part of the first `limit`."""
        listed = 0
        for order, (item, question) in enumerate(islice(self._distinct(items, share, limit), limit), 1):
            if item.piece and item.piece.is_last:
                self._matcher.drop_later_pieces(item)
            if not share.holds(question.group, item.dealt):
                continue
            listed += 1
            job, entry = self._matcher.job_for(item, question, order)
            if entry and entry.stamp.variant != item.variant and not (item.piece or item.problem):
                self._matcher.drop_later_pieces(item)
            if entry and self._is_done(job.item, entry):
                self._summary.already_done += 1
            else:
                yield job
        self._summary.total = listed + self._unread + self._summary.repeated

    def _distinct(self, items: Iterator[Item], share: ShardPlan, limit: int | None) -> Iterator[tuple[Item, Question]]:
        """Drop repeated items. Other shards' items are tracked only when they count towards a limit."""
        with closing(scratch_database()) as seen:
            seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")
            for item in items:
                question = self._task.question(item)
                is_own, key = share.holds(question.group, item.dealt), question.group + item.variant
                if not (is_own or limit) or seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount:
                    yield item, question
                else:
                    self._summary.repeated += is_own

    def _is_done(self, item: Item, first: Entry) -> bool:
        entries = [first, *(table.entry(first.key) for table in self._tables[1:])]
        is_unchanged = first.key == item.key and not first.is_gone and _is_same(first.stamp, item)
        has_results = all(entry and entry.error is None and entry.work == first.work for entry in entries)
        if not item.stamp and (has_results or first.is_rejected):  # a deleted file keeps its rows
            if self._matcher.follower:
                self._matcher.follower.unreachable.append(first)
            return True
        if first.is_rejected or not has_results:
            return first.is_rejected and is_unchanged
        if item.problem and first.stamp.content == item.stamp != UNREADABLE_STAMP:  # it could not be split just now
            return True
        if not is_unchanged or any(entry and not _is_same(entry.stamp, item) for entry in entries[1:]):
            return False
        return not self._task.revisits or self._still_done(item, self._tables[0].rows(first), self._summary)


def _is_same(stored: Stamp, item: Item) -> bool:
    """Compare stamps. The partition tag counts only if the item has one, which sharded row groups do not."""
    content = stored.content if "@" in item.stamp else stored.content.partition("@")[0]
    return (content, stored.variant) == (item.stamp, item.variant)

"""Deciding which items still need work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Task
from mmtool.core.sources.items import Item
from mmtool.core.storage.names import digest
from mmtool.core.table.index import scratch_database
from mmtool.core.table.table import Table


def pending_jobs(
    items: Iterable[Item], limit: int | None, shard: Shard | None, task: Task, tables: Sequence[Table], summary: Summary
) -> Iterator[Job]:
    """The items that are new, changed or failed, among the shard's share of the first `limit`."""
    listed, first = 0, islice(_distinct(items, summary), limit)
    for listed, item in enumerate((item for item in first if shard is None or shard.holds(item.key)), 1):
        if _is_done(item, task, tables, summary):
            summary.already_done += 1
        else:
            yield Job(item, listed)
    summary.total = listed + summary.repeated


def _distinct(items: Iterable[Item], summary: Summary) -> Iterator[Item]:
    with closing(scratch_database()) as seen:
        seen.execute("CREATE TABLE seen (key PRIMARY KEY, variant) WITHOUT ROWID")
        for item in items:
            while not seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (item.key, item.variant)).rowcount:
                if seen.execute("SELECT variant FROM seen WHERE key = ?", (item.key,)).fetchone()[0] == item.variant:
                    summary.repeated += 1
                    break
                item = replace(item, key=digest(item.key))  # the same file again, with other column values
            else:
                yield item


def _is_done(item: Item, task: Task, tables: Sequence[Table], summary: Summary) -> bool:
    entries = []
    for table in tables:
        entry = table.entry(item.key)
        # A file that has gone keeps the rows that it earned.
        if entry is None or entry.error is not None or (item.stamp and entry.stamp != item.identity.stamp):
            return False
        entries.append(entry)
    return not (task.revisits and item.stamp) or task.still_done(item, tables[0].rows(entries[0]), summary)

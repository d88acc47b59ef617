"""Deciding which items still need work."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice

from mmtool.core.run.matching import Matcher
from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Question, Task
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.table.index import Entry, scratch_database
from mmtool.core.table.table import Table


class Plan:
    def __init__(self, task: Task, tables: Sequence[Table], matcher: Matcher, summary: Summary) -> None:
        self._task, self._tables, self._matcher, self._summary = task, tables, matcher, summary

    def jobs(self, listing: Listing, items: Iterator[Item], limit: int | None, shard: Shard | None) -> Iterator[Job]:
        """The items that are new, changed or failed, among the shard's share of the first `limit`."""
        listed, first = 0, islice(self._distinct(items), limit)
        own = (pair for pair in first if shard is None or shard.holds(pair[1].group))
        for listed, (item, question) in enumerate(own, 1):
            job, entry = self._matcher.job_for(item, question, listed)
            if entry and self._is_done(job.item, entry):
                self._summary.already_done += 1
            else:
                yield job
        self._summary.total = listed + self._summary.repeated
        self._matcher.drop_stale_errors(listing.read_whole, shard)

    def _distinct(self, items: Iterator[Item]) -> Iterator[tuple[Item, Question]]:
        with closing(scratch_database()) as seen:
            seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")
            for item in items:
                question = self._task.question(item)
                if seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (question.group + item.variant,)).rowcount:
                    yield item, question
                else:
                    self._summary.repeated += 1

    def _is_done(self, item: Item, first: Entry) -> bool:
        entries = [first, *(table.entry(first.key) for table in self._tables[1:])]
        if any(entry is None or entry.error is not None or entry.work != first.work for entry in entries):
            return False
        if not item.stamp:  # a file that has gone keeps the rows that it earned
            return True
        if first.key != item.key or any(entry and entry.stamp[:2] != (item.stamp, item.variant) for entry in entries):
            return False
        return not self._task.revisits or self._task.still_done(item, self._tables[0].rows(first), self._summary)

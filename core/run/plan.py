"""Deciding which items still need work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice

from mmtool.core.run.matching import Matcher
from mmtool.core.run.sharing import Share
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Question, Task
from mmtool.core.sources.items import Item
from mmtool.core.table.identity import Stamp
from mmtool.core.table.index import Entry, scratch_database
from mmtool.core.table.spec import Row
from mmtool.core.table.table import Table

StillDone = Callable[[Item, list[Row], Summary], bool]


class Plan:
    def __init__(
        self, task: Task, tables: Sequence[Table], matcher: Matcher, summary: Summary, still_done: StillDone
    ) -> None:
        self._task, self._tables, self._matcher, self._summary = task, tables, matcher, summary
        self._still_done = still_done
        self._unread = 0

    def is_finished(self, partition: str) -> bool:
        """The items of one that is count as done."""
        counts = [table.finished.get(partition, 0) for table in self._tables]
        if self._task.revisits or not all(counts):
            return False
        self._unread += counts[0]
        self._summary.already_done += counts[0]
        return True

    def jobs(self, share: Share, items: Iterator[Item], limit: int | None) -> Iterator[Job]:
        """The items that are new, changed or failed, among the share's part of the first `limit`."""
        listed = 0
        for order, (item, question) in enumerate(islice(self._distinct(items, share, limit), limit), 1):
            if item.clip and item.clip.is_last:
                self._matcher.drop_clips_after(item, item.clip.end)
            if not share.holds(question.group, item.dealt):
                continue
            listed += 1
            job, entry = self._matcher.job_for(item, question, order)
            if entry and self._is_done(job.item, entry):
                self._summary.already_done += 1
            else:
                yield job
        self._summary.total = listed + self._unread + self._summary.repeated
        self._matcher.drop_stale_errors(share)

    def _distinct(self, items: Iterator[Item], share: Share, limit: int | None) -> Iterator[tuple[Item, Question]]:
        """The items of other shares are remembered only where they count towards a limit."""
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
        if any(entry is None or entry.error is not None or entry.work != first.work for entry in entries):
            return False
        if not item.stamp:  # a file that has gone keeps the rows that it earned
            return True
        if first.key != item.key or any(entry and not _is_same(entry.stamp, item) for entry in entries):
            return False
        return not self._task.revisits or self._still_done(item, self._tables[0].rows(first), self._summary)


def _is_same(stored: Stamp, item: Item) -> bool:
    """A partition's tag counts only where the item has one: row groups that are dealt out do not."""
    content = stored.content if "@" in item.stamp else stored.content.partition("@")[0]
    return (content, stored.variant) == (item.stamp, item.variant)

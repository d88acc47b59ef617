"""What the driver does with its actors' messages."""

import time
from collections.abc import Callable
from typing import Any

from mmtool.core.run.recording import Recorder
from mmtool.core.run.summary import MAX_LISTED_ERRORS, Summary
from mmtool.core.table.index import scratch_database


class Inbox:
    """With a `recorder`, rows come back and are counted here. A share that is retried may send them twice."""

    def __init__(
        self, summary: Summary, recorder: Recorder | None, on_progress: Callable[[Summary], None] | None, shares: int
    ) -> None:
        self._summary, self._recorder, self._on_progress = summary, recorder, on_progress
        self._latest = [Summary() for _ in range(shares)]
        self._seen = scratch_database()
        self._seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")

    def take(self, messages: list[tuple[Any, ...]]) -> None:
        for message in messages:
            match message, self._recorder:
                case ("failed", error), _:
                    raise error
                case ("counts", index, own), _:
                    self._count(index, own)
                case ("results", job, results, reused), Recorder() as record if self._is_new(job.item.key):
                    self._summary.started = self._summary.started or time.monotonic()
                    record(job, results, reused)
                case ("still done", item, rows), Recorder() as record if self._is_new(item.key):
                    record.task.still_done(item, rows, self._summary)
                case ("remove", table, key), Recorder() as record:
                    record.tables[table].remove(key)

    def close(self) -> None:
        self._seen.close()

    def _is_new(self, key: str) -> bool:
        return bool(self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount)

    def _count(self, index: int, own: Summary) -> None:
        summary, old, self._latest[index] = self._summary, self._latest[index], own
        for name in "processed", "reused", "already_done", "failed", "repeated", "in_flight":
            setattr(summary, name, getattr(summary, name) + getattr(own, name) - getattr(old, name))
        summary.counts.update(own.counts)
        summary.counts.subtract(old.counts)
        summary.skipped |= own.skipped  # shares list the same folders
        if self._recorder is None and own.errors != old.errors:
            summary.errors = [error for one in self._latest for error in one.errors][:MAX_LISTED_ERRORS]
        if all(one.total is not None for one in self._latest):
            summary.total = sum(one.total or 0 for one in self._latest)
        if own.started is not None:
            summary.started = summary.started or time.monotonic() - own.seconds
            summary.seconds = time.monotonic() - summary.started
        if self._on_progress:
            self._on_progress(summary)

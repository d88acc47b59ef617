"""The run loop: sources -> pending jobs -> prepared in threads -> model -> rows -> tables."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path

from mmtool.core.errors import ItemError, WriteFailure, describe
from mmtool.core.run.crash_guard import CrashGuard, DecoderCrash
from mmtool.core.run.downloads import with_downloads
from mmtool.core.run.matching import Matcher
from mmtool.core.run.plan import Plan, StillDone
from mmtool.core.run.prefetch import Prefetcher, Step
from mmtool.core.run.recording import stored_rows
from mmtool.core.run.sharing import Share
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Job, P, Results, Task, WorkerFactory
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row
from mmtool.core.table.table import Table

log = logging.getLogger(__name__)


Record = Callable[[Job, Results, bool], None]
"""Takes an item's results, and whether they were reused."""


@dataclass(frozen=True)
class Loop:
    """One worker's pass over its share."""

    task: Task
    tables: list[Table]
    matcher: Matcher
    summary: Summary
    record: Record
    still_done: StillDone

    def run(self, share: Share, limit: int | None, start: WorkerFactory, crash_file: Path | None) -> None:
        plan, share.listing.skipped = (
            Plan(self.task, self.tables, self.matcher, self.summary, self.still_done),
            self.summary.skipped,
        )
        with (
            closing(CrashGuard(crash_file, self.task.decoder)) as guard,
            share.listing.items(None if limit else plan.is_finished) as items,
        ):
            jobs = plan.jobs(share, items, limit)
            _Run(self, guard).finish(with_downloads(jobs) if self.task.downloads else jobs, start)


class _Run:
    def __init__(self, loop: Loop, guard: CrashGuard) -> None:
        self._task, self._tables, self._matcher, self._summary = loop.task, loop.tables, loop.matcher, loop.summary
        self._recorder = loop.record
        self._guard = guard
        self._duplicates: dict[str, list[Job]] = {}
        """For work in flight, the other jobs that wait for its results."""
        self._duplicates_lock = threading.Lock()

    def finish(self, jobs: Iterator[Job], start: WorkerFactory) -> None:
        # Until one job is known to need the model, it is not loaded: a rerun may have only bad files left.
        first = next((job for job in jobs if self._prepare(job, lambda job: self._task.check(job.item))()), None)
        if first is None:
            return
        self._duplicates.clear()
        self._guard.leave(first.item)
        self._summary.in_flight = 0
        worker = start()
        self._summary.started = time.monotonic()
        prepare = partial(self._prepare, decode=worker.prepare)
        with closing(Prefetcher(chain([first], jobs), prepare, worker.prefetch, self._check_tables)) as prefetcher:
            for job, results in worker.run(prefetcher, self._summary.counts):
                self._summary.in_flight -= 1
                self._record_with_duplicates(job, results)
        if prefetcher.failure:
            raise prefetcher.failure

    def _prepare(self, job: Job, decode: Callable[[Job], P]) -> Step[P]:
        try:
            if job.item.problem:
                raise ItemError(job.item.problem)
            if (item := self._task.admitted(job.item)) is None:
                return self._skip
            job.item = item
            earlier = cache(partial(self._rows_in_its_place, job))
            job.content = self._task.content(job.item, earlier)
            if job.content and (step := self._without_the_model(job, job.content, earlier)):
                return step
            self._guard.enter(job.item, self._tables[0].entry(job.stored_key or job.item.key))
            prepared = decode(job)
            if not self._task.decodes_while_running:
                self._guard.leave(job.item)
        except WriteFailure:
            raise
        except Exception as error:
            log.debug("%s failed", job.item.path, exc_info=True)
            job.crashes_decoder = isinstance(error, DecoderCrash)
            return partial(self._record_with_duplicates, job, self._task.failure(job, printable(describe(error))))
        return partial(self._hand_over, job, prepared)

    def _without_the_model(self, job: Job, content: str, earlier: Callable[[], list[Row]]) -> Callable[[], None] | None:
        job.work = self._task.work(job.item, content)
        with self._duplicates_lock:
            if job.work in self._duplicates:
                self._duplicates[job.work].append(job)
                return lambda: None
            stored = [table.same_work(job.work) for table in self._tables]
            if all(stored) and self._task.can_reuse(stored[0]):
                return partial(self._record, job, stored, reused=True)
            self._duplicates[job.work] = []
        results = self._task.rederive(job, earlier)
        return partial(self._record_with_duplicates, job, results, reused=True) if results else None

    def _skip(self) -> None:
        self._summary.counts[Tally.TOO_SMALL] += 1

    def _hand_over(self, job: Job, prepared: P) -> tuple[Job, P]:
        self._summary.in_flight += 1
        return job, prepared

    def _record_with_duplicates(self, job: Job, results: Results, *, reused: bool = False) -> None:
        self._guard.leave(job.item)
        if job.content is None and (content := results[0][0].get("sha256")):
            job.content, job.work = content, self._task.work(job.item, content)
        self._record(job, results, reused=reused)
        with self._duplicates_lock:
            duplicates = self._duplicates.pop(job.work or "", [])
        for duplicate in duplicates:
            duplicate.crashes_decoder = job.crashes_decoder
            self._record(duplicate, results, reused=True)

    def _record(self, job: Job, results: Results, *, reused: bool) -> None:
        self._matcher.match_by_content(job)
        self._recorder(job, results, reused)

    def _rows_in_its_place(self, job: Job) -> list[Row]:
        """Its own, or else those under its path, which may be its own from before a move."""
        table = self._tables[0]
        if job.stored_key or not table.had_rows:
            return stored_rows(table, job)
        return [row for entry in table.at_path(job.item.path, "") for row in table.rows(entry)]

    def _check_tables(self) -> None:
        for table in self._tables:
            table.check()

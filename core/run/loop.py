"""The run loop: sources -> pending jobs -> prepared in threads -> model -> rows -> tables."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain

from mmtool.core.errors import ItemError, describe, require
from mmtool.core.items import printable
from mmtool.core.run.feed import Feed, Step
from mmtool.core.run.plan import pending_jobs
from mmtool.core.run.summary import MAX_LISTED_ERRORS, Summary
from mmtool.core.run.task import Job, Results, Task
from mmtool.core.sources.listing import Listing
from mmtool.core.table.layout import Layout
from mmtool.core.table.spec import Row
from mmtool.core.table.store import open_store
from mmtool.core.table.table import Table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    outputs: Sequence[Layout | None]
    """One for each of the task's tables. None keeps no table."""
    limit: int | None = None
    overwrite: bool = False
    on_row: Callable[[Row], None] | None = None
    on_progress: Callable[[Summary], None] | None = None

    def __post_init__(self) -> None:
        require(self.limit is None or self.limit >= 1, "--limit must be at least 1.")


def run(task: Task, listing: Listing, options: RunOptions) -> Summary:
    summary = Summary(skipped=listing.skipped)
    with ExitStack() as stack:
        stores = [stack.enter_context(open_store(out, options.overwrite, listing.name)) for out in options.outputs]
        footers = [store.stored_footer() for store in stores]
        specs = task.tables(next(filter(None, footers), None))
        with ExitStack() as saving:
            tables = [saving.enter_context(closing(Table(*pair))) for pair in zip(stores, specs, strict=True)]
            if options.on_progress:
                options.on_progress(summary)
                listing.count_in_background(partial(_set_total, summary), options.limit)
            items = saving.enter_context(listing.items())
            _Run(task, tables, summary, options).finish(pending_jobs(items, options.limit, task, tables, summary))
        for store in stores:
            store.completed()
    return summary


def _set_total(summary: Summary, total: int) -> None:
    if summary.total is None:
        summary.total = total


class _Run:
    def __init__(self, task: Task, tables: list[Table], summary: Summary, options: RunOptions) -> None:
        self._task = task
        self._tables = tables
        self._summary = summary
        self._on_row = options.on_row or (summary.rows.append if options.outputs[0] is None else None)
        self._on_progress = options.on_progress
        self._twins: dict[str, list[Job]] = {}
        """For work in flight, the other jobs that wait for its results."""
        self._twins_lock = threading.Lock()

    def finish(self, jobs: Iterator[Job]) -> None:
        # Until one job is known to need the model, it is not loaded: a rerun may have only bad files left.
        first = next((job for job in jobs if self._prepare(job, lambda job: self._task.check(job.item))()), None)
        if first is None:
            return
        self._twins.clear()
        self._summary.in_flight = 0
        worker = self._task.start()
        worker.counts = self._summary.counts
        self._summary.started = time.monotonic()
        prepare = partial(self._prepare, decode=worker.prepare)
        with closing(Feed(chain([first], jobs), prepare, worker.look_ahead, self._check_tables)) as feed:
            for job, results in worker.run(feed):
                self._summary.in_flight -= 1
                self._record_with_twins(job, results)
        if feed.failure:
            raise feed.failure

    def _prepare(self, job: Job, decode: Callable[[Job], object]) -> Step:
        try:
            if job.item.problem:
                raise ItemError(job.item.problem)
            job.content = self._task.content(job.item)
            job.work = self._task.work(job.item, job.content)
            with self._twins_lock:
                if job.work in self._twins:
                    self._twins[job.work].append(job)
                    return lambda: None
                stored = [table.same_work(job.work) for table in self._tables]
                if all(stored) and self._task.can_reuse(stored[0]):
                    return partial(self._record, job, stored, reused=True)
                self._twins[job.work] = []
            job.prepared = decode(job)
        except Exception as error:
            log.debug("%s failed", job.item.path, exc_info=True)
            return partial(self._record_with_twins, job, self._task.failure(job, printable(describe(error))))
        return partial(self._hand_over, job)

    def _hand_over(self, job: Job) -> Job:
        self._summary.in_flight += 1
        return job

    def _record_with_twins(self, job: Job, results: Results) -> None:
        job.prepared = None
        self._record(job, results, reused=False)
        with self._twins_lock:
            twins = self._twins.pop(job.work or "", [])
        for twin in twins:
            self._record(twin, results, reused=True)

    def _record(self, job: Job, results: Results, *, reused: bool) -> None:
        summary = self._summary
        results = self._task.finish(job, results, summary)
        stored = [t.add(job.item, job.order, job.work, rows) for t, rows in zip(self._tables, results, strict=True)]
        if errors := [row["error"] for rows in stored for row in rows if row["error"] is not None]:
            summary.failed += 1
            if len(summary.errors) < MAX_LISTED_ERRORS:
                summary.errors.append((job.item.path, errors[0]))
        elif reused:
            summary.reused += 1
        else:
            summary.processed += 1
        if summary.started is not None:
            summary.seconds = time.monotonic() - summary.started
        if self._on_row:
            for row in stored[0]:
                self._on_row(dict(row))
        if self._on_progress:
            self._on_progress(summary)

    def _check_tables(self) -> None:
        for table in self._tables:
            table.check()

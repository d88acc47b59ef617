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
from mmtool.core.media.pieces import Page
from mmtool.core.run.crash_guard import CrashGuard
from mmtool.core.run.prefetch import Prefetcher, Step, with_downloads
from mmtool.core.run.resume import Matcher, Plan, StillDone
from mmtool.core.run.sharing import ShardPlan
from mmtool.core.run.summary import MAX_LISTED_ERRORS, Summary, Tally
from mmtool.core.run.task import Job, Loader, P, Results, StoredRows, Task
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row
from mmtool.core.table.table import Table

log = logging.getLogger(__name__)


Record = Callable[[Job, Results, bool], None]
"""Takes an item's results, and whether they were reused."""


def stored_rows(table: Table, job: Job) -> list[Row]:
    if job.inherited is not None:
        return job.inherited
    entry = table.entry(job.stored_key) if job.stored_key else None
    return table.rows(entry) if entry else []


@dataclass(frozen=True)
class Recorder:
    task: Task
    tables: list[Table]
    matcher: Matcher
    summary: Summary
    on_row: Callable[[Row], None] | None
    on_progress: Callable[[Summary], None] | None

    def __call__(self, job: Job, results: Results, reused: bool) -> None:
        summary = self.summary
        results = self.task.finish(job, results, summary, partial(stored_rows, self.tables[0], job))
        errors = [row["error"] for rows in results for row in rows if row.get("error") is not None]
        stored: Results = [[]]
        if not job.keeps_stored_rows:
            identity, pairs = self.matcher.identity(job), zip(self.tables, results, strict=True)
            stored = [table.add(identity, job.order, job.work, rows, succeeded=not errors) for table, rows in pairs]
        if errors:
            summary.failed += 1
            if len(summary.errors) < MAX_LISTED_ERRORS:
                path, piece = job.item.path, job.item.piece
                summary.errors.append((piece.path_in(path) if isinstance(piece, Page) else path, errors[0]))
        elif reused:
            summary.reused += 1
            summary.counts.update([Tally.MOVED] * bool(job.inherited))
        else:
            summary.processed += 1
        if summary.started is not None:
            summary.seconds = time.monotonic() - summary.started
        if self.on_row:
            for row in stored[0]:
                self.on_row(dict(row))
        if self.on_progress:
            self.on_progress(summary)


@dataclass(frozen=True)
class Loop:
    """One worker's pass over its shard."""

    task: Task
    tables: list[Table]
    matcher: Matcher
    summary: Summary
    record: Record
    still_done: StillDone

    def run(self, share: ShardPlan, limit: int | None, load: Loader, crash_file: Path | None) -> None:
        plan = Plan(self.task, self.tables, self.matcher, self.summary, self.still_done)
        share.listing.skipped = self.summary.skipped
        with (
            closing(CrashGuard(crash_file, self.task.decoder)) as guard,
            share.listing.items(None if limit else plan.is_finished) as items,
        ):
            jobs, follower = plan.jobs(share, items, limit), self.matcher.follower
            try:
                _Run(self, guard).finish(jobs if self.task.streams_input else with_downloads(jobs), load)
            finally:
                if follower:
                    follower.keep_displaced()
        self.matcher.drop_stale_errors(share)
        if follower and (gone := follower.mark_gone(share, self.matcher.moved_origins)):
            self.summary.counts[Tally.GONE] += gone


class _Run:
    def __init__(self, loop: Loop, guard: CrashGuard) -> None:
        self._task, self._tables, self._matcher, self._summary = loop.task, loop.tables, loop.matcher, loop.summary
        self._recorder = loop.record
        self._guard = guard
        self._duplicates: dict[str, list[Job]] = {}
        """For work in flight, the other jobs that wait for its results."""
        self._duplicates_lock = threading.Lock()

    def finish(self, jobs: Iterator[Job], load: Loader) -> None:
        # Load the model only once a job needs it: a rerun may have only bad files left.
        first = next((job for job in jobs if self._prepare(job, lambda job: self._task.check(job.item))()), None)
        if first is None:
            return
        self._duplicates.clear()
        self._guard.leave(first.item)
        self._summary.in_flight = 0
        with load() as worker:
            self._summary.started = time.monotonic()
            prepare = partial(self._prepare, decode=worker.prepare)
            prefetcher = Prefetcher(chain([first], jobs), prepare, worker.prefetch, self._check_tables)
            with closing(prefetcher):
                for job, results in worker.run(prefetcher, self._summary.counts):
                    self._summary.in_flight -= 1
                    self._record_with_duplicates(job, results)
        if prefetcher.failure:
            raise prefetcher.failure

    def _prepare(self, job: Job, decode: Callable[[Job], P]) -> Step[P]:
        try:
            if job.item.problem:
                raise ItemError(job.item.problem)
            self._guard.enter(job.item, self._tables[0].entry(job.stored_key or job.item.key))
            if step := self._without_model(job):
                self._guard.leave(job.item)
                return step
            prepared = decode(job)
            if not self._task.streams_input:
                self._guard.leave(job.item)
        except WriteFailure:
            raise
        except Exception as error:
            log.debug("%s failed", job.item.path, exc_info=True)
            return partial(self._record_with_duplicates, job, self._task.failure(job, printable(describe(error))))
        return partial(self._hand_over, job, prepared)

    def _without_model(self, job: Job) -> Callable[[], None] | None:
        """The step that skips the job or reuses rows for it. The task may decode the item to tell."""
        earlier = cache(partial(self._earlier_rows, job))
        if not self._task.admit(job, earlier):
            return self._skip
        return self._reuse_cached_rows(job, job.content, earlier) if job.content else None

    def _reuse_cached_rows(self, job: Job, content: str, earlier: StoredRows) -> Callable[[], None] | None:
        """Wait for a job in flight that does the same work, or take stored rows. None if the model must run."""
        job.work = work = self._task.work(job.item, content)
        if self._matcher.follower and not self._matcher.follower.match(job):
            return partial(self._leave_rejected, job)
        with self._duplicates_lock:
            if work in self._duplicates:
                self._duplicates[work].append(job)
                return lambda: None
            self._duplicates[work] = []
        results = self._task.reuse(job, earlier, lambda: [table.same_work(work) for table in self._tables])
        return partial(self._record_with_duplicates, job, results, reused=True) if results else None

    def _skip(self) -> None:
        self._summary.counts[Tally.TOO_SMALL] += 1
        self._summary.skipped[Tally.TOO_SMALL.value] += 1

    def _leave_rejected(self, job: Job) -> None:
        log.warning("%r has changed, and stays rejected. To take it in again, use `edit --restore`.", job.item.path)
        self._summary.already_done += 1

    def _hand_over(self, job: Job, prepared: P) -> tuple[Job, P]:
        self._summary.in_flight += 1
        return job, prepared

    def _record_with_duplicates(self, job: Job, results: Results, *, reused: bool = False) -> None:
        self._guard.leave(job.item)
        if job.content is None and (content := results[0][0].get("sha256")):
            job.content, job.work = content, self._task.work(job.item, content)
        work = job.work or ""  # `Task.finish` may change it
        self._record(job, results, reused=reused)
        with self._duplicates_lock:
            duplicates = self._duplicates.pop(work, [])
        for duplicate in duplicates:
            self._record(duplicate, results, reused=True)

    def _record(self, job: Job, results: Results, *, reused: bool) -> None:
        self._matcher.match_by_content(job)
        self._recorder(job, results, reused)

    def _earlier_rows(self, job: Job) -> list[Row]:
        """The item's stored rows. Falls back to a lookup by path, for a moved project."""
        table = self._tables[0]
        if job.stored_key or job.inherited is not None or job.item.piece or not table.had_rows:
            return stored_rows(table, job)
        return [row for entry in table.at_path(job.item.path, "") for row in table.rows(entry)]

    def _check_tables(self) -> None:
        for table in self._tables:
            table.check()

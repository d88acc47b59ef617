"""The run loop: sources -> pending jobs -> prepared in threads -> model -> rows -> tables."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import ItemError, WriteFailure, describe, missing_extra, require
from mmtool.core.run.crash_guard import CrashGuard, DecoderCrash
from mmtool.core.run.matching import Matcher
from mmtool.core.run.plan import Plan
from mmtool.core.run.prefetch import Prefetcher, Step
from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import MAX_LISTED_ERRORS, Summary, Tally
from mmtool.core.run.task import Job, P, Results, Task, TaskFactory, Worker, WorkerFactory
from mmtool.core.sources.listing import Listing
from mmtool.core.storage.names import printable
from mmtool.core.table.layout import Folder, Layout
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
    shard: Shard | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        require(self.limit is None or self.limit >= 1, "--limit must be at least 1.")
        if self.shard:
            in_parts = all(output is None or isinstance(output, Folder) for output in self.outputs)
            require(in_parts, "Shards write side by side into a folder. End each output's name with a /.")
            require(not self.overwrite, "--overwrite would have each shard erase the others' rows. Remove the folder.")
        require(self.ray is None or find_spec("ray"), missing_extra("--ray", "ray"))


def run(build_task: TaskFactory, hardware: Hardware, listing: Listing, options: RunOptions) -> Summary:
    summary, shard = Summary(skipped=listing.skipped), options.shard
    with ExitStack() as stack:
        opened = partial(open_store, overwrite=options.overwrite, sources=listing.name, tag=shard.tag if shard else "")
        stores = [stack.enter_context(opened(output)) for output in options.outputs]
        footers = [store.stored_footer() for store in stores]
        stored = next(filter(None, footers), None)
        if options.ray is None:
            task = build_task(hardware, stored)
            start = task.start_worker
        else:
            from mmtool.core.run.cluster.driver import ClusterWorker, joined

            placement = stack.enter_context(joined(options.ray, hardware.device))
            remote = replace(hardware, on_remote_gpus=placement.gpus > 0, remote_bfloat16=placement.has_bfloat16)
            task = build_task(replace(remote, device=placement.device), stored)
            start = partial(ClusterWorker, task, placement)
        task.narrow(listing)
        with ExitStack() as saving:
            guard = saving.enter_context(closing(CrashGuard(stores[0].side_file("decoding"), task.decoder)))
            tables = [saving.enter_context(closing(Table(*pair))) for pair in zip(stores, task.tables, strict=True)]
            if options.on_progress:
                options.on_progress(summary)
                count = partial(listing.count_in_background, partial(_set_total, summary, shard), options.limit)
                start = partial(_count_and_start, count, start)
            matcher = saving.enter_context(closing(Matcher(tables, stores[0].folder)))
            items = saving.enter_context(listing.items())
            jobs = Plan(task, tables, matcher, summary).jobs(listing, items, options.limit, shard)
            _Run(task, tables, matcher, guard, summary, options).finish(jobs, start)
        for store in stores:
            store.completed()
        task.completed()
        if stores[0].keeps_old_table:
            summary.counts[Tally.OLD_TABLE_KEPT] = 1
    return summary


def _count_and_start(count: Callable[[], None], start: WorkerFactory) -> Worker[Any]:
    """Counting waits until there is work, because it would slow a rerun that has none."""
    count()
    return start()


def _set_total(summary: Summary, shard: Shard | None, total: int) -> None:
    if summary.total is None:  # a shard's own is known only when its listing ends
        summary.total = total // (shard.count if shard else 1)


class _Run:
    def __init__(
        self,
        task: Task,
        tables: list[Table],
        matcher: Matcher,
        guard: CrashGuard,
        summary: Summary,
        options: RunOptions,
    ) -> None:
        self._task = task
        self._tables = tables
        self._matcher = matcher
        self._guard = guard
        self._marks_until_done = task.decodes_while_running and options.ray is None
        self._summary = summary
        self._on_row = options.on_row or (summary.rows.append if options.outputs[0] is None else None)
        self._on_progress = options.on_progress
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
            earlier = cache(partial(self._rows_in_its_place, job))
            job.content = self._task.content(job.item, earlier)
            if job.content and (step := self._without_the_model(job, job.content, earlier)):
                return step
            self._guard.enter(job.item, self._tables[0].entry(job.stored_key or job.item.key))
            prepared = decode(job)
            if not self._marks_until_done:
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
        summary = self._summary
        self._matcher.match_by_content(job)
        results = self._task.finish(job, results, summary, partial(self._stored_rows, job))
        errors = [row["error"] for rows in results for row in rows if row.get("error") is not None]
        identity = self._matcher.identity(job, failed=bool(errors))
        stored = [
            table.add(identity, job.order, job.work, rows, succeeded=not errors)
            for table, rows in zip(self._tables, results, strict=True)
        ]
        if errors:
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

    def _stored_rows(self, job: Job) -> list[Row]:
        entry = self._tables[0].entry(job.stored_key) if job.stored_key else None
        return self._tables[0].rows(entry) if entry else []

    def _rows_in_its_place(self, job: Job) -> list[Row]:
        """Its own, or else those under its path, which may be its own from before a move."""
        table = self._tables[0]
        if job.stored_key or not table.had_rows:
            return self._stored_rows(job)
        return [row for entry in table.at_path(job.item.path, "") for row in table.rows(entry)]

    def _check_tables(self) -> None:
        for table in self._tables:
            table.check()

"""What runs in each Ray Data actor: one model, and the local run loop over each shard that it is given."""

import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from mmtool.core.errors import MmtoolError, UsageError, describe
from mmtool.core.run.cluster.quarantine import History, Watched
from mmtool.core.run.local import open_stores, run_share
from mmtool.core.run.loop import Loop
from mmtool.core.run.options import RunOptions
from mmtool.core.run.resume import Matcher
from mmtool.core.run.sharing import Partitions, Shard, ShardPlan
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Loader, Results, Task, Worker, kept_loaded
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs, remote, urls
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Row, TableSpec
from mmtool.core.table.store import Store
from mmtool.core.table.table import Table
from mmtool.core.table.writers import Busy

_PROGRESS_SECONDS = 2
_LOCK_SECONDS = 90
"""The worker of a lost node, or of a killed driver, keeps its lock for a little while."""


@dataclass(frozen=True)
class Assignment:
    """The job description sent to every actor. Each call then needs only a shard's index."""

    task: Task
    job: ShardPlan
    partitions: Partitions
    shares: int
    options: RunOptions
    folder: str
    admitted: dict[str, urls.Access]
    stored: list[list[AnyPath]] | None
    """Each table's published files, if rows go back to the driver. None if actors write their own parts."""
    output_folder: Path | None


def first_missing(paths: list[str]) -> tuple[str, str] | None:
    """The first path that this host cannot see, and the host's name."""
    return next(((path, socket.gethostname()) for path in paths if not fs.exists(path)), None)


class ModelActor:
    """Runs shards, and reports to the driver through `inbox`. A message is a tuple of its kind and its values."""

    def __init__(self, assignment: Assignment, inbox: Any, deaths: Any) -> None:
        self._assignment, self._inbox, self._deaths = assignment, inbox, deaths
        self._load = kept_loaded(assignment.task.load)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        for index in map(int, batch["item"]):
            summary, done = Summary(), threading.Event()
            reporter = threading.Thread(target=self._report, args=(index, summary, done), daemon=True)
            reporter.start()
            try:
                self._run(index, summary)
            except Exception as error:
                kind = UsageError if isinstance(error, UsageError) else MmtoolError
                self._send("failed", kind(f"On {socket.gethostname()}: {describe(error)}"))
            done.set()
            reporter.join()
            self._send("counts", index, summary)
        return batch

    def _run(self, index: int, summary: Summary) -> None:
        assignment = self._assignment
        os.chdir(assignment.folder)
        urls.admitted.update(assignment.admitted)
        history: History = ray.get(self._deaths.begin.remote(index))
        if history.is_hopeless:
            raise MmtoolError("The cluster's workers keep dying before their first item. They may lack the memory.")
        load = partial(self._watched, index, history) if history.attempts else self._load
        share = assignment.job.split(Shard(index, assignment.shares), assignment.partitions)
        if assignment.stored is None:
            self._write(index, share, load, summary)
        else:
            self._return(assignment.stored, share, load, summary)

    def _write(self, index: int, share: ShardPlan, load: Loader, summary: Summary) -> None:
        options, deadline = self._assignment.options, time.monotonic() + _LOCK_SECONDS
        with ExitStack() as stack:
            while True:
                try:
                    tag = f"{index}.{(options.shard or Shard(0, 1)).tag}"
                    stores = stack.enter_context(open_stores(options, share.listing, tag))
                    break
                except Busy:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(1)
            run_share(self._assignment.task, stores, share, options, load, summary)

    def _return(self, stored: list[list[AnyPath]], share: ShardPlan, load: Loader, summary: Summary) -> None:
        task = self._assignment.task

        def record(job: Job, results: Results, reused: bool) -> None:
            self._send("results", job, results, reused)

        def still_done(item: Item, rows: list[Row], _: Summary) -> bool:
            is_done = task.still_done(item, rows, Summary() if task.has_report else summary)
            if is_done and task.has_report:
                self._send("still done", item, rows)
            return is_done

        with ExitStack() as stack:
            tables: list[Table] = [
                stack.enter_context(closing(_ReadOnlyTable(files, spec, partial(self._send, "revise", number))))
                for number, (files, spec) in enumerate(zip(stored, task.tables, strict=True))
            ]
            matcher = stack.enter_context(closing(Matcher(tables, self._assignment.output_folder)))
            Loop(task, tables, matcher, summary, record, still_done).run(
                share, self._assignment.options.limit, load, None
            )

    @contextmanager
    def _watched(self, index: int, history: History) -> Iterator[Worker[Any]]:
        def hold(key: str, is_held: bool) -> None:
            ray.get(self._deaths.hold.remote(index, key, is_held))

        with self._load() as worker:
            yield Watched(worker, self._assignment.task, history, hold)

    def _report(self, index: int, summary: Summary, done: threading.Event) -> None:
        while not done.wait(_PROGRESS_SECONDS):
            snapshot = replace(summary, counts=summary.counts.copy(), skipped=summary.skipped.copy())
            self._send("counts", index, snapshot)

    def _send(self, *message: object) -> None:
        self._inbox.put(message)


class _Published(Store):
    def __init__(self, files: list[AnyPath]) -> None:
        self._files = files
        self._scratch = tempfile.TemporaryDirectory(prefix="mmtool-")

    def begin(self, spec: TableSpec) -> list[Path]:
        return [self._local(file) for file in self._files]

    def _local(self, file: AnyPath) -> Path:
        if not urls.is_remote(file):
            return Path(file)
        path = Path(self._scratch.name, digest(str(file)))
        with suppress(FileNotFoundError), fs.open_file(path, "wb") as copy:
            remote.download(str(file), copy)
        return path


class _ReadOnlyTable(Table):
    """A file that this node cannot read counts as empty. Its items are then redone, and the driver replaces them."""

    def __init__(self, files: list[AnyPath], spec: TableSpec, on_revise: Callable[..., None]) -> None:
        super().__init__(_Published(files), spec)
        self._on_revise = on_revise

    def revise(self, key: str, rows: Sequence[Row]) -> None:
        self._on_revise(key, rows)

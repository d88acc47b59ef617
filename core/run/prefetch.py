"""Working ahead of the model: jobs are downloaded and then prepared in threads, a bounded distance ahead."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Generic

from mmtool.core.compute.threads import decode_threads, single_core_threads
from mmtool.core.errors import describe
from mmtool.core.run.task import Job, P
from mmtool.core.storage.background import map_unordered
from mmtool.core.storage.content import downloaded, is_download
from mmtool.core.storage.names import printable

POLL_SECONDS = 0.1

Step = Callable[[], tuple[Job, P] | None]
"""What is left to do in the main thread. It returns the prepared job if the model must see it."""

CONCURRENCY = 64
"""The most items that may be downloading, or downloaded and waiting, at once."""


class Prefetcher(Generic[P]):
    def __init__(
        self, jobs: Iterator[Job], prepare: Callable[[Job], Step[P]], prefetch: int, on_idle: Callable[[], None]
    ) -> None:
        self._prepare = prepare
        self._on_idle = on_idle
        self._queue: queue.Queue[futures.Future[Step[P]] | None] = queue.Queue(prefetch)
        self._threads = ExitStack()
        self._pool = self._threads.enter_context(single_core_threads(decode_threads(prefetch)))
        self._next: futures.Future[Step[P]] | None = None
        self._ended = self._stopping = False
        self.failure: BaseException | None = None
        """Why the listing ended early. The jobs listed before that are still finished."""
        # A daemon, because it may be waiting for a line on stdin when the run is interrupted.
        self._lister = threading.Thread(target=self._list, args=(jobs,), name="mmtool-list", daemon=True)
        self._lister.start()

    def take(self, count: int, *, wait: bool) -> list[tuple[Job, P]]:
        taken: list[tuple[Job, P]] = []
        while len(taken) < count and not self._ended:
            patient = wait and not taken
            step = self._pop(POLL_SECONDS if patient else 0)
            if step is None:
                if not patient:
                    break
                self._on_idle()
            elif prepared := step():
                taken.append(prepared)
        return taken

    def close(self) -> None:
        self._stopping = True
        self._threads.close()
        self._lister.join(timeout=1)

    def _pop(self, timeout: float) -> Step[P] | None:
        try:
            self._next = self._next or self._queue.get(timeout=timeout)
            if self._next is None:
                self._ended = True
                return None
            step, self._next = self._next.result(timeout), None
        except (queue.Empty, TimeoutError):
            return None
        return step

    def _list(self, jobs: Iterator[Job]) -> None:
        try:
            for job in jobs:
                if self._stopping or not self._put(self._pool.submit(self._prepare, job)):
                    return
        except BaseException as error:
            self.failure = error
        self._put(None)

    def _put(self, entry: futures.Future[Step[P]] | None) -> bool:
        while not self._stopping:
            try:
                self._queue.put(entry, timeout=POLL_SECONDS)
                return True
            except queue.Full:
                continue
        return False


def with_downloads(jobs: Iterator[Job]) -> Generator[Job]:
    """Yield the jobs with their URLs downloaded, as each arrives. No thread starts until a job needs a download."""
    for job in jobs:
        if _needs_download(job):
            yield from map_unordered(_downloaded, chain([job], jobs), CONCURRENCY)
            return
        yield job


def _needs_download(job: Job) -> bool:
    """Pieces are read by range requests instead, or each would fetch the whole file."""
    return not (job.item.problem or job.item.piece) and any(map(is_download, job.item.parts))


def _downloaded(job: Job) -> Job:
    try:
        if _needs_download(job):
            job.item = replace(job.item, parts=tuple(map(downloaded, job.item.parts)))
    except Exception as error:
        job.item = replace(job.item, problem=printable(f"cannot fetch it: {describe(error)}"))
    return job

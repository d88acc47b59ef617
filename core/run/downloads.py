"""Downloading items ahead of their decoding. They come out as they arrive, so a slow host holds up no other."""

import queue
import threading
from collections.abc import Generator, Iterator
from dataclasses import replace

from mmtool.core.errors import describe
from mmtool.core.run.task import Job
from mmtool.core.storage.content import downloaded, is_download
from mmtool.core.storage.names import printable

CONCURRENCY = 64
"""Items that are being downloaded, or wait for their turn afterwards."""
_POLL_SECONDS = 0.1


def with_downloads(jobs: Iterator[Job]) -> Generator[Job]:
    """No thread starts until a job needs one."""
    for job in jobs:
        if _needs_download(job):
            yield from _Downloads().run(job, jobs)
            return
        yield job


def _needs_download(job: Job) -> bool:
    """A clip is read by ranges, or each would fetch the whole video."""
    return not (job.item.problem or job.item.clip) and any(map(is_download, job.item.parts))


class _Downloads:
    """Its threads are daemons: a run that is interrupted does not wait for a silent server."""

    def __init__(self) -> None:
        self._places = threading.Semaphore(CONCURRENCY)
        self._done: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._started = 0
        self._stopping = False
        self._failure: BaseException | None = None

    def run(self, first: Job, rest: Iterator[Job]) -> Iterator[Job]:
        threading.Thread(target=self._feed, args=(first, rest), name="mmtool-downloads", daemon=True).start()
        given, is_listed = 0, False
        try:
            while not is_listed or given < self._started:
                if (job := self._done.get()) is None:
                    is_listed = True
                    continue
                given += 1
                self._places.release()
                yield job
        finally:
            self._stopping = True
        if self._failure:
            raise self._failure

    def _feed(self, first: Job, rest: Iterator[Job]) -> None:
        try:
            job: Job | None = first
            while job and not self._stopping:
                if self._places.acquire(timeout=_POLL_SECONDS):
                    self._started += 1
                    threading.Thread(target=self._download, args=(job,), daemon=True).start()
                    job = next(rest, None)
        except BaseException as error:
            self._failure = error
        self._done.put(None)

    def _download(self, job: Job) -> None:
        try:
            if _needs_download(job):
                job.item = replace(job.item, parts=tuple(map(downloaded, job.item.parts)))
        except Exception as error:
            job.item = replace(job.item, problem=printable(f"cannot fetch it: {describe(error)}"))
        self._done.put(job)

"""What runs in each of Ray Data's actors: one model, fed from the broker until the driver is done."""

import os
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import ray

from mmtool.core.errors import describe
from mmtool.core.run.prefetch import Prefetcher, Step
from mmtool.core.run.task import Job, WorkerFactory
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.names import printable

_HEARTBEAT_SECONDS = 2
_IDLE_SECONDS = 0.05


def first_missing(paths: list[str]) -> tuple[str, str] | None:
    """The first that this host cannot see, and the host's name."""
    return next(((path, socket.gethostname()) for path in paths if not fs.exists(path)), None)


def files_of(job: Job) -> list[str]:
    return [part.path for part in job.item.parts if isinstance(part, File)]


class ModelActor:
    def __init__(self, start_worker: WorkerFactory, broker: Any, folder: str) -> None:
        self._start_worker = start_worker
        self._broker = broker
        self._folder = folder
        self._name = f"{ray.get_runtime_context().get_actor_id()}/{uuid.uuid4().hex}"

    def __call__(self, ticket: dict[str, Any]) -> dict[str, Any]:
        try:
            ray.get(self._broker.join.remote(self._name))
            threading.Thread(target=self._send_heartbeats, daemon=True).start()
            os.chdir(self._folder)
            self._serve()
        except Exception as error:
            if not isinstance(error, ray.exceptions.RayActorError):  # the broker's end is the sign to stop
                ray.get(self._broker.fail.remote(f"On {socket.gethostname()}: {describe(error)}"))
        return ticket

    def _serve(self) -> None:
        self._worker = worker = self._start_worker()
        counts: Counter[str] = Counter()
        with closing(Prefetcher(self._jobs(), self._prepare, worker.prefetch, lambda: None)) as prefetcher:
            for job, results in worker.run(prefetcher, counts):
                ray.get(self._broker.complete.remote(self._name, job.order, results, counts))
                counts.clear()
        if prefetcher.failure:
            raise prefetcher.failure

    def _jobs(self) -> Iterator[Job]:
        while True:
            if (job := ray.get(self._broker.lease.remote(self._name))) is None:
                time.sleep(_IDLE_SECONDS)
            elif missing := first_missing(files_of(job)):
                self._broker.report_missing.remote(self._name, job.order, *missing)
            else:
                yield job

    def _prepare(self, job: Job) -> Step[object]:
        try:
            prepared = self._worker.prepare(job)
        except Exception as error:
            self._broker.complete.remote(self._name, job.order, printable(describe(error)), Counter())
            return lambda: None
        return lambda: (job, prepared)

    def _send_heartbeats(self) -> None:
        while True:
            self._broker.heartbeat.remote(self._name)
            time.sleep(_HEARTBEAT_SECONDS)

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
from mmtool.core.run.prefetch import Feed, Step
from mmtool.core.run.task import Job, Task
from mmtool.core.sources.items import File, printable

_BEAT_SECONDS = 2
_IDLE_SECONDS = 0.05


def unseen(paths: list[str]) -> tuple[str, str] | None:
    """The first that this host cannot see, and the host's name."""
    return next(((path, socket.gethostname()) for path in paths if not os.path.exists(path)), None)


def files_of(job: Job) -> list[str]:
    return [part.path for part in job.item.parts if isinstance(part, File)]


class Seat:
    def __init__(self, task: Task, broker: Any, folder: str) -> None:
        self._task = task
        self._broker = broker
        self._folder = folder
        self._name = f"{ray.get_runtime_context().get_actor_id()}/{uuid.uuid4().hex}"

    def __call__(self, ticket: dict[str, Any]) -> dict[str, Any]:
        try:
            ray.get(self._broker.join.remote(self._name))
            threading.Thread(target=self._keep_beating, daemon=True).start()
            os.chdir(self._folder)
            self._serve()
        except Exception as error:
            if not isinstance(error, ray.exceptions.RayActorError):  # the broker's end is the sign to stop
                ray.get(self._broker.fail.remote(f"On {socket.gethostname()}: {describe(error)}"))
        return ticket

    def _serve(self) -> None:
        self._worker = worker = self._task.start()
        worker.counts = Counter()
        with closing(Feed(self._jobs(), self._prepare, worker.look_ahead, lambda: None)) as feed:
            for job, results in worker.run(feed):
                counts, worker.counts = worker.counts, Counter()
                ray.get(self._broker.give.remote(self._name, job.order, results, counts))
        if feed.failure:
            raise feed.failure

    def _jobs(self) -> Iterator[Job]:
        while True:
            if (job := ray.get(self._broker.take.remote(self._name))) is None:
                time.sleep(_IDLE_SECONDS)
            elif missing := unseen(files_of(job)):
                self._broker.lack.remote(self._name, job.order, *missing)
            else:
                yield job

    def _prepare(self, job: Job) -> Step:
        try:
            job.prepared = self._worker.prepare(job)
        except Exception as error:
            self._broker.give.remote(self._name, job.order, printable(describe(error)), Counter())
            return lambda: None
        return lambda: job

    def _keep_beating(self) -> None:
        while True:
            self._broker.beat.remote(self._name)
            time.sleep(_BEAT_SECONDS)

"""Who has which job. Nothing here needs Ray, which runs one of these as an actor beside the driver."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_DEATHS = 3
HEARTBEAT_TIMEOUT = 30
KILLS_WORKERS = f"the item killed its worker {MAX_DEATHS} times"


@dataclass
class Updates:
    """For the driver."""

    results: list[tuple[int, Any]] = field(default_factory=list)
    """By the job's order: its results, or the message of its error."""
    missing: list[tuple[int, str, str]] = field(default_factory=list)
    """Jobs with a file that a host cannot see: the order, the path and the host."""
    counts: Counter[str] = field(default_factory=Counter)
    fatal: str | None = None


class Broker:
    """When a worker dies, its jobs are handed out again one to a worker, so that only the poison job fails."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._fresh: deque[tuple[int, Any]] = deque()
        self._suspects: deque[tuple[int, Any]] = deque()
        self._leases: dict[str, dict[int, Any]] = {}
        self._last_heartbeat: dict[str, float] = {}
        self._loading: set[str] = set()
        self._deaths: Counter[int] = Counter()
        self._failed_starts = 0
        self._updates = Updates()

    def exchange(self, jobs: list[tuple[int, Any]]) -> Updates:
        """The driver's one call: new jobs in, and what has happened out."""
        self._fresh += jobs
        for worker in [
            worker for worker, heard in self._last_heartbeat.items() if self._clock() - heard > HEARTBEAT_TIMEOUT
        ]:
            self._mark_dead(worker)
        updates, self._updates = self._updates, Updates()
        return updates

    def join(self, worker: str) -> None:
        """A name is the actor's and, after a slash, this incarnation's. So a restart shows that the last one died."""
        for predecessor in [other for other in self._last_heartbeat if other.split("/")[0] == worker.split("/")[0]]:
            self._mark_dead(predecessor)
        self._loading.add(worker)
        self.heartbeat(worker)

    def heartbeat(self, worker: str) -> None:
        self._last_heartbeat[worker] = self._clock()

    def lease(self, worker: str) -> Any:
        """A job, or None for now."""
        if worker in self._loading:
            self._loading.remove(worker)
            self._failed_starts = 0
        self.heartbeat(worker)
        held = self._leases.setdefault(worker, {})
        if (held and self._suspects) or any(self._deaths[order] for order in held):
            return None
        if not (queue := self._suspects or self._fresh):
            return None
        order, job = queue.popleft()
        held[order] = job
        return job

    def complete(self, worker: str, order: int, results: Any, counts: Counter[str]) -> None:
        if self._leases.get(worker, {}).pop(order, None) is not None:
            self._updates.results.append((order, results))
            self._updates.counts.update(counts)

    def report_missing(self, worker: str, order: int, path: str, host: str) -> None:
        if self._leases.get(worker, {}).pop(order, None) is not None:
            self._updates.missing.append((order, path, host))

    def fail(self, message: str) -> None:
        self._updates.fatal = message

    def _mark_dead(self, worker: str) -> None:
        del self._last_heartbeat[worker]
        if worker in self._loading:
            self._loading.remove(worker)
            self._failed_starts += 1
            if self._failed_starts >= MAX_DEATHS + len(self._last_heartbeat):
                self.fail("The cluster's workers keep dying while they load the model. They may lack the memory.")
        for order, job in self._leases.pop(worker, {}).items():
            self._deaths[order] += 1
            if self._deaths[order] >= MAX_DEATHS:
                self._updates.results.append((order, KILLS_WORKERS))
            else:
                self._suspects.append((order, job))

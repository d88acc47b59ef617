"""Finding an item that kills its worker. Ray retries a shard forever, so nothing else would stop it.

After a first death, the shard's worker records which items it holds. After a second, those items run last and alone.
An item that is held at a third death gets an error row. Nothing here needs Ray.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mmtool.core.errors import ItemError, describe
from mmtool.core.run.task import Job, Jobs, Outcome, Task, Worker
from mmtool.core.storage.names import printable

KILLS_WORKERS = "the item killed its worker 3 times"
MAX_BLAMELESS_DEATHS = 6

_LATER = object()


@dataclass(frozen=True)
class History:
    attempts: int
    """The number of earlier attempts."""
    deaths: dict[str, int]
    """For each item, how often a watched worker died with it."""
    is_hopeless: bool


class DeathRecord:
    """Counts worker deaths, on the driver's node. Only shards that have had a death report their items."""

    def __init__(self) -> None:
        self._attempts: Counter[int] = Counter()
        self._blameless: Counter[int] = Counter()
        self._held: dict[int, set[str]] = defaultdict(set)
        self._deaths: dict[int, Counter[str]] = defaultdict(Counter)

    def begin(self, share: int) -> History:
        held = self._held.pop(share, set())
        self._deaths[share].update(held)
        self._blameless[share] = 0 if held else self._blameless[share] + 1
        self._attempts[share] += 1
        is_hopeless = self._blameless[share] > MAX_BLAMELESS_DEATHS
        return History(self._attempts[share] - 1, dict(self._deaths[share]), is_hopeless)

    def hold(self, share: int, key: str, is_held: bool) -> None:
        (self._held[share].add if is_held else self._held[share].discard)(key)


class Watched(Worker[Any]):
    def __init__(self, worker: Worker[Any], task: Task, history: History, hold: Callable[[str, bool], None]) -> None:
        self._worker, self._task, self._deaths, self._hold = worker, task, history.deaths, hold
        self.prefetch = worker.prefetch

    def prepare(self, job: Job) -> Any:
        if (deaths := self._deaths.get(job.item.key, 0)) > 1:
            raise ItemError(KILLS_WORKERS)
        return _LATER if deaths else self._prepare(job)

    def run(self, jobs: Jobs[Any], counts: Counter[str]) -> Iterator[Outcome]:
        yield from self._run(others := _WithoutSuspects(jobs), counts)
        for job in others.suspects:
            try:
                alone = _Given([(job, self._prepare(job))])
            except Exception as error:
                yield job, self._task.failure(job, printable(describe(error)))
            else:
                yield from self._run(alone, counts)

    def _prepare(self, job: Job) -> Any:
        self._hold(job.item.key, True)
        try:
            return self._worker.prepare(job)
        except Exception:
            self._hold(job.item.key, False)
            raise

    def _run(self, jobs: Jobs[Any], counts: Counter[str]) -> Iterator[Outcome]:
        for job, results in self._worker.run(jobs, counts):
            self._hold(job.item.key, False)
            yield job, results


class _WithoutSuspects:
    def __init__(self, jobs: Jobs[Any]) -> None:
        self._jobs = jobs
        self.suspects: list[Job] = []

    def take(self, count: int, *, wait: bool) -> list[tuple[Job, Any]]:
        while taken := self._jobs.take(count, wait=wait):
            self.suspects += [job for job, prepared in taken if prepared is _LATER]
            if others := [pair for pair in taken if pair[1] is not _LATER]:
                return others
        return []


@dataclass
class _Given:
    left: list[tuple[Job, Any]]

    def take(self, count: int, *, wait: bool) -> list[tuple[Job, Any]]:
        taken, self.left = self.left[:count], self.left[count:]
        return taken

"""The generation loop: schedule, run, record."""

from collections.abc import Callable, Iterator

from mmtool.core.compute.out_of_memory import TOO_LARGE, attempt
from mmtool.core.engine.memory import REMEDY
from mmtool.core.engine.runner import Runner
from mmtool.core.engine.scheduler import Scheduler
from mmtool.core.engine.sequence import Request


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner

    def run(self, take: Callable[[bool], Request | None]) -> Iterator[Request]:
        """Yield each request as it finishes. `take(wait)` gives the next; when it has waited, None is the end."""
        while True:
            while self._scheduler.has_room and (request := take(self._scheduler.is_idle)):
                self._scheduler.add(request)
            if self._scheduler.is_idle:
                return
            yield from self.step()

    def step(self) -> list[Request]:
        batch = self._scheduler.schedule()
        if attempt(self._runner.runtime.backend, lambda: self._runner.run(batch)):
            return self._scheduler.record(batch)
        self._runner.reset()
        return self._scheduler.preempt(batch, f"{TOO_LARGE}; use {REMEDY}")

"""The queue between prepared jobs and the decoding loops."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from mmtool.core.engine.sampling import Answer
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.inputs import Visual
from mmtool.core.run.task import Job, Jobs


@dataclass
class Prepared:
    visual: Visual
    width: int | None
    height: int | None
    answers: list[tuple[str, Answer]]
    """Each with its prompt's text."""
    batch: int
    """How many of its size fit in memory together."""
    group: int
    lanes: int
    """How many of its size the vision tower takes side by side."""
    is_encoded: bool = False


class TooManySlots(Exception):
    """The next item is larger than the batch was planned for."""

    def __init__(self, fitting: int) -> None:
        self.fitting = fitting


class AnswerQueue:
    """Turns jobs into answers to write, with one vision pass for all of a job's prompts."""

    def __init__(self, jobs: Jobs, family: CaptionFamily, batch: int) -> None:
        self.batch = batch
        self._jobs = jobs
        self._family = family
        self._queue: deque[Answer] = deque()
        self._owners: dict[Answer, Job] = {}
        self._out: dict[Answer, None] = {}

    def take(self, most: int, *, wait: bool) -> list[Answer]:
        taken: list[Answer] = []
        while len(taken) < most and (self._queue or self._refill(wait=wait and not taken)):
            prepared: Prepared = self._owners[self._queue[0]].prepared
            if prepared.batch < self.batch:
                raise TooManySlots(prepared.batch)
            if len(taken) >= prepared.group:
                break
            taken.append(self._queue.popleft())
            self._out[taken[-1]] = None
        if items := self._not_encoded(taken):
            items += self._to_fill_lanes(items)
            self._family.encode([own.visual for own in items])
        for own in items:
            own.is_encoded = True
        return taken

    def take_back(self) -> list[Answer]:
        """Put the unfinished answers at the front again, from their first token."""
        out, self._out = list(self._out), {}
        for answer in reversed(out):
            answer.restart()
            self._queue.appendleft(answer)
        return out

    def completed_by(self, answer: Answer) -> Job | None:
        if answer in self._out:
            del self._out[answer]
        else:
            self._queue.remove(answer)
        job = self._owners.pop(answer)
        return None if any(other in self._owners for _, other in job.prepared.answers) else job

    def _not_encoded(self, answers: Iterable[Answer]) -> list[Prepared]:
        items = (self._owners[answer].prepared for answer in answers)
        return list({id(own): own for own in items if not own.is_encoded}.values())

    def _to_fill_lanes(self, items: list[Prepared]) -> list[Prepared]:
        """Slots mostly come free one at a time, which would leave the other lanes empty."""
        lanes = min(self.batch, *(own.lanes for own in items))
        spare, given = -len(items) % lanes, set(map(id, items))
        while True:
            ahead = [own for own in self._not_encoded(self._queue) if id(own) not in given]
            if len(ahead) >= spare or not self._refill(wait=False):
                return [own for own in ahead[:spare] if own.lanes >= lanes]

    def _refill(self, *, wait: bool) -> bool:
        jobs = self._jobs.take(1, wait=wait)
        for job in jobs:
            for _, answer in job.prepared.answers:
                self._owners[answer] = job
                self._queue.append(answer)
        return bool(jobs)

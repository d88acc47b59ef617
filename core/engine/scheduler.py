"""Continuous batching: which sequences run next, and in which phase. Nothing here needs torch."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from mmtool.core.engine.sequence import Request, Sequence

log = logging.getLogger(__name__)

_SIMILAR_LENGTH = 0.8
"""A batch size that ran out of memory at some length is also ruled out for lengths down to this share of it."""


class Phase(StrEnum):
    ENCODE = "vision"
    PREFILL = "prefill"
    DECODE = "decode step"
    GENERATE = "generate"
    """Prefill and all decoding in one call, for a family that has no tuned path."""


@dataclass(frozen=True)
class Batch:
    phase: Phase
    sequences: list[Sequence] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    """The requests to encode, in the ENCODE phase."""
    slots: int = 0
    """How many sequences the KV cache must hold from this prefill on."""


class Scheduler:
    """First come, first served. A sequence is waiting, then admitted, and after its prefill running.

    A few decoding steps follow each group that is admitted, so that answers come out steadily while the slots fill.
    The batch is only as large as its largest request allows, and grows again once that request has finished.
    """

    def __init__(self, *, continuous: bool, pads: bool = False) -> None:
        """Without `continuous`, a batch starts and ends together. With `pads`, a prefill may mix prompts' lengths."""
        self._continuous, self._pads = continuous, pads
        self._waiting: deque[Sequence] = deque()
        self._admitted: list[Sequence] = []
        self._running: list[Sequence] = []
        self._requests: dict[Sequence, Request] = {}
        self._steps_due = 0
        self._learnt_limits: dict[int, int] = {}
        """The largest batch by sequence length, learnt from running out of memory."""

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def has_room(self) -> bool:
        """Whether one more request could join the next group."""
        if not self._waiting:
            return True
        limits = self._requests[self._waiting[0]].limits
        return len(self._waiting) < limits.prefill or len(self._requests_of(self._waiting)) < limits.encode

    def add(self, request: Request) -> None:
        self._waiting += request.sequences
        self._requests |= dict.fromkeys(request.sequences, request)

    def schedule(self) -> Batch:
        if not self._admitted and (not self._steps_due or not self._running):
            self._admit()
        if not self._admitted:
            self._steps_due = max(0, self._steps_due - 1)
            return Batch(Phase.DECODE, list(self._running))
        if requests := [request for request in self._requests_of(self._admitted) if not request.is_encoded]:
            return Batch(Phase.ENCODE, requests=self._filled(requests))
        if not self._continuous:
            return Batch(Phase.GENERATE, list(self._admitted))
        length = len(self._admitted[0].prompt.ids)
        alike = [sequence for sequence in self._admitted if self._pads or len(sequence.prompt.ids) == length]
        return Batch(Phase.PREFILL, alike, slots=min(map(self._limit, self._running + self._admitted)))

    def record(self, batch: Batch) -> list[Request]:
        """Record that the batch has run. Returns the requests that it finished."""
        for request in batch.requests:
            request.is_encoded = True
        if batch.phase in (Phase.PREFILL, Phase.GENERATE):
            self._admitted = [sequence for sequence in self._admitted if sequence not in batch.sequences]
            self._running += batch.sequences
            self._steps_due = min(self._requests[sequence].limits.steps for sequence in batch.sequences)
        return self._retire()

    def preempt(self, batch: Batch, error: str) -> list[Request]:
        """After running out of memory: restart all sequences in smaller batches, or fail a lone sequence with `error`.

        This is preemption by recomputation. Each sequence has its own seed, so its answer comes out the same.
        """
        started, self._running, self._admitted = self._running + self._admitted, [], []
        involved = started + [
            request.sequences[-1] for request in batch.requests if request not in self._requests_of(started)
        ]
        if len(involved) == 1:
            started[0].error, self._running = error, started
            self._learnt_limits.clear()  # that item was the cause
            return self._retire()
        longest = max(involved, key=lambda sequence: sequence.max_length)
        size = max(2, min(len(involved), self._limit(longest)))
        self._learnt_limits[longest.max_length] = size // 2
        log.warning("The device ran out of memory with a batch of %d. Going on with %d.", size, size // 2)
        for sequence in started:
            sequence.restart()
        self._waiting.extendleft(reversed(started))
        return []

    def _admit(self) -> None:
        limit = min(map(self._limit, self._running), default=1 << 30)
        group = 1 << 30
        while self._waiting:
            limit = min(limit, self._limit(self._waiting[0]))
            group = min(group, self._requests[self._waiting[0]].limits.prefill)
            if len(self._running) + len(self._admitted) >= limit or len(self._admitted) >= group:
                return
            self._admitted.append(self._waiting.popleft())

    def _filled(self, requests: list[Request]) -> list[Request]:
        """Top up an encode batch with waiting requests, so that no vision worker idles when slots free up singly."""
        workers = min(map(self._encode_limit, requests))
        ahead = [other for other in self._requests_of(self._waiting) if not other.is_encoded and other not in requests]
        return requests + [other for other in ahead[: -len(requests) % workers] if self._encode_limit(other) >= workers]

    def _retire(self) -> list[Request]:
        finished = [sequence for sequence in self._running if sequence.is_finished]
        self._running = [sequence for sequence in self._running if not sequence.is_finished]
        requests = self._requests_of(finished)
        for sequence in finished:
            del self._requests[sequence]
        return [
            request for request in requests if not any(sequence in self._requests for sequence in request.sequences)
        ]

    def _limit(self, sequence: Sequence) -> int:
        learnt = (
            size for length, size in self._learnt_limits.items() if sequence.max_length >= _SIMILAR_LENGTH * length
        )
        return min([self._requests[sequence].limits.decode, *learnt])

    def _encode_limit(self, request: Request) -> int:
        unfinished = (sequence for sequence in request.sequences if sequence in self._requests)
        return min(request.limits.encode, *map(self._limit, unfinished))

    def _requests_of(self, sequences: Iterable[Sequence]) -> list[Request]:
        return list(dict.fromkeys(self._requests[sequence] for sequence in sequences))

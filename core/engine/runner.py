"""The two decoding loops. Both pull answers to write from a queue, and yield each one as it ends."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.engine.sampling import Answer, Sampler
from mmtool.core.registry.caption_family import CaptionFamily, SteppingFamily


class Waiting(Protocol):
    def take(self, most: int, *, wait: bool) -> list[Answer]:
        """Answers whose images are encoded. With `wait`, an empty list means that there are no more."""


class ContinuousBatch:
    """An answer that ends gives its slot to the next, so no step computes padding."""

    def __init__(self, family: SteppingFamily, sampler: Sampler, cache: SlotCache, device: torch.device) -> None:
        self._family = family
        self._sampler = sampler
        self._cache = cache
        self._device = device
        self._active: list[Answer] = []
        self._positions: list[int] = []

    def run(self, waiting: Waiting) -> Iterator[Answer]:
        # One step follows each admission, so that rows come out steadily while the slots fill.
        while True:
            free = self._cache.slots - len(self._active)
            new = waiting.take(free, wait=not self._active) if free else []
            if not new and not self._active:
                return
            by_length = defaultdict(list)
            for answer in new:
                by_length[len(answer.prompt.ids)].append(answer)
            for group in by_length.values():
                self._admit(group)
            yield from self._retire()
            if self._active:
                self._step()
                yield from self._retire()

    def _admit(self, answers: list[Answer]) -> None:
        prefilled = self._family.prefill([answer.prompt for answer in answers])
        self._cache.admit(prefilled.states, max(len(answer.prompt.ids) + answer.limit for answer in answers))
        self._sampler.extend(answers, prefilled.logits)
        self._active += answers
        self._positions += prefilled.next_positions

    def _step(self) -> None:
        inputs = torch.tensor([[answer.tokens[-1] for answer in self._active], self._positions])
        tokens, positions = inputs.to(self._device)
        self._cache.advance()
        self._sampler.extend(self._active, self._family.step(tokens, positions, self._cache))
        self._positions = [position + 1 for position in self._positions]

    def _retire(self) -> Iterator[Answer]:
        for row in reversed(range(len(self._active))):
            if (answer := self._active[row]).ended:
                self._cache.release(row, scrub=answer.error is not None)
                self._active[row], self._positions[row] = self._active[-1], self._positions[-1]
                del self._active[-1], self._positions[-1]
                yield answer


class WholeBatches:
    """The fallback: each batch goes through the family's `generate`, and lasts as long as its longest answer."""

    def __init__(self, family: CaptionFamily, sampler: Sampler, size: int) -> None:
        self._family = family
        self._sampler = sampler
        self._size = size

    def run(self, waiting: Waiting) -> Iterator[Answer]:
        while batch := waiting.take(self._size, wait=True):
            while len(batch) < self._size and (more := waiting.take(self._size - len(batch), wait=False)):
                batch += more
            whole_answers(self._family, self._sampler, batch)
            yield from batch


def whole_answers(
    family: CaptionFamily, sampler: Sampler, answers: list[Answer], on_step: Callable[[], None] = lambda: None
) -> None:
    def choose(logits: Tensor) -> list[int | None]:
        if rows := [row for row, answer in enumerate(answers) if not answer.ended]:
            sampler.extend([answers[row] for row in rows], logits[rows])
        on_step()
        return [None if answer.ended else answer.tokens[-1] for answer in answers]

    family.generate([answer.prompt for answer in answers], choose)
    for answer in answers:
        answer.finish = answer.finish or "stop"  # the family ended it by a rule of its own

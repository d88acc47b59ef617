"""The generation loop: each step is scheduled, run through the family, and recorded."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmtool.core.compute.out_of_memory import TOO_LARGE, attempt
from mmtool.core.compute.runtime import Runtime
from mmtool.core.engine.memory import REMEDY
from mmtool.core.engine.quantized_cache import CacheFormat, slot_cache
from mmtool.core.engine.sampling import Sampler
from mmtool.core.engine.scheduler import Batch, Phase, Scheduler
from mmtool.core.engine.sequence import Request, Sequence
from mmtool.core.registry.caption_family import CaptionFamily, Prefilled, Rotary, TunedFamily


@dataclass(frozen=True)
class Timing:
    phase: Phase
    size: int
    start: float
    """A `time.perf_counter` reading."""
    seconds: float


class Runner:
    def __init__(
        self,
        family: CaptionFamily,
        runtime: Runtime,
        sampler: Sampler,
        cache_format: CacheFormat | None = None,
        on_timing: Callable[[Timing], None] | None = None,
    ) -> None:
        """With `on_timing`, the runner waits for the device after each batch."""
        self.runtime = runtime
        self._family = family
        self._sampler = sampler
        self._cache_format = cache_format
        self._on_timing = on_timing
        self.reset()

    def reset(self) -> None:
        """Drop every sequence and the cache."""
        self._cache = slot_cache(self.runtime.backend, self._cache_format)
        self._rows: list[Sequence] = []
        self._positions: list[int] = []

    @torch.inference_mode()
    def run(self, batch: Batch) -> Batch:
        """Run the batch. New tokens are appended to its sequences in place."""
        start = time.perf_counter()
        match batch.phase:
            case Phase.ENCODE:
                self._family.encode([request.visual for request in batch.requests])
            case Phase.PREFILL:
                self._prefill(batch.sequences, batch.slots)
            case Phase.DECODE:
                self._decode()
            case Phase.GENERATE:
                generate(self._family, self._sampler, batch.sequences)
        self._release_finished()
        if self._on_timing:
            self.runtime.backend.synchronize()
            size = len(batch.sequences or batch.requests)
            self._on_timing(Timing(batch.phase, size, start, time.perf_counter() - start))
        return batch

    def _prefill(self, sequences: list[Sequence], slots: int) -> None:
        assert isinstance(self._family, TunedFamily)
        prefilled = self._family.prefill([sequence.prompt for sequence in sequences])
        longest = max(sequence.max_length for sequence in self._rows + sequences)
        self._cache.turn_by(partial(_rotary_of, self._family, prefilled))
        self._cache.admit(prefilled.states, slots, longest, [len(sequence.prompt.ids) for sequence in sequences])
        self._sampler.extend(sequences, prefilled.logits)
        self._rows += sequences
        self._positions += prefilled.next_positions

    def _decode(self) -> None:
        assert isinstance(self._family, TunedFamily)
        padding = [0] * (self._cache.advance() - len(self._rows))
        inputs = torch.tensor([[sequence.tokens[-1] for sequence in self._rows] + padding, self._positions + padding])
        tokens, positions = self.runtime.send(inputs)
        self._cache.turn_by(partial(self._family.rotary, positions[:, None]))
        self._sampler.extend(self._rows, self._family.step(tokens, positions, self._cache)[: len(self._rows)])
        self._positions = [position + 1 for position in self._positions]

    def _release_finished(self) -> None:
        for row in reversed(range(len(self._rows))):
            if (sequence := self._rows[row]).is_finished:
                self._cache.release(row, scrub=sequence.error is not None)
                self._rows[row], self._positions[row] = self._rows[-1], self._positions[-1]
                del self._rows[-1], self._positions[-1]


def _rotary_of(family: TunedFamily, prefilled: Prefilled) -> Rotary:
    counted = torch.arange(prefilled.states[0][0].shape[2], device=prefilled.logits.device)[None]
    return family.rotary(counted if prefilled.positions is None else prefilled.positions)


def generate(
    family: CaptionFamily, sampler: Sampler, sequences: list[Sequence], on_step: Callable[[], None] = lambda: None
) -> None:
    """Static batching through the family's own loop, which lasts as long as the longest answer.

    Videos and images run in separate batches, since a processor may not take both at once.
    """
    for is_video in False, True:
        if alike := [
            sequence for sequence in sequences if bool(sequence.prompt.visual.layout.get("videos")) == is_video
        ]:
            _generate(family, sampler, alike, on_step)


def _generate(family: CaptionFamily, sampler: Sampler, sequences: list[Sequence], on_step: Callable[[], None]) -> None:
    def choose(logits: Tensor) -> list[int | None]:
        if rows := [row for row, sequence in enumerate(sequences) if not sequence.is_finished]:
            sampler.extend([sequences[row] for row in rows], logits[rows])
        on_step()
        return [None if sequence.is_finished else sequence.tokens[-1] for sequence in sequences]

    family.generate([sequence.prompt for sequence in sequences], choose)
    for sequence in sequences:
        sequence.finish = sequence.finish or "stop"  # the family ended it by its own stopping rule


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

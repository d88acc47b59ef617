"""The calibration itself. Each layer sees the calibration samples, and then the held-out ones under its new scales."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from mmtool.core.compute.out_of_memory import attempt, halved
from mmtool.core.errors import MmtoolError
from mmtool.quant.formats import UNSCALED_FP8, Quantizer, Range
from mmtool.quant.rope import NONE, Rope
from mmtool.quant.rotated import Moments
from mmtool.quant.settings import Scheme
from mmtool.quant.statistics import AnyQuantizer, LayerStatistics
from mmtool.quant.streaming.model import StreamedModel
from mmtool.quant.streaming.replay import Batch, Call, Carried, Replayer, ending
from mmtool.quant.streaming.workspace import Progress, Workspace
from mmtool.quant.vllm_caches import VllmCache, queries_in_fp8

log = logging.getLogger(__name__)

EXACT, CHOSEN, SCALE_ONE = "exact", "calibrated", "scale_one"
"""Names of cache variants. Any other variant is named after its format."""


class Tap:
    """A `KVHook`. A batch that runs out of memory begins again, and must not count twice."""

    def __call__(self, keys: Tensor, values: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def around_attention(self) -> AbstractContextManager[None]:
        return nullcontext()

    def begin_batch(self) -> None:
        pass

    def end_batch(self) -> None:
        pass


class Observer(Tap):
    def __init__(self, ropes: Sequence[str] | None) -> None:
        """Moments are taken only where `ropes` says how to undo RoPE."""
        self._ropes = [Rope.named(name) for name in ropes or ()]
        self._pending: list[list[Moments]] = []
        self.ranges: list[Range] = []
        self.moments: list[Moments] = []

    def __call__(self, keys: Tensor, values: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
        new = [Range.of(keys), Range.of(values)]
        self.ranges = [old | batch_range for old, batch_range in zip(self.ranges or new, new, strict=True)]
        if self._ropes:
            unrotated = (
                rope.turned(states.float(), rope.angles(embeddings), back=True) if rope else states
                for rope, states in zip(self._ropes, (keys, values), strict=True)
            )
            self._pending.append([Moments.of(states[:, :, 1:]) for states in unrotated])
        return keys, values

    def begin_batch(self) -> None:
        self._pending = []

    def end_batch(self) -> None:
        for new in self._pending:
            self.moments = (
                [old + batch_moments for old, batch_moments in zip(self.moments, new, strict=True)]
                if self.moments
                else new
            )


class FakeQuantizer(Tap):
    """Quantizes and dequantizes, so that attention sees what a quantized cache would return."""

    def __init__(self, quantizers: Sequence[AnyQuantizer]) -> None:
        self._quantizers = quantizers
        self._clipped: list[Any] = [0, 0]
        self._counts = [0, 0]

    def __call__(self, keys: Tensor, values: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
        return self._restored(0, keys, embeddings), self._restored(1, values, embeddings)

    def clipped_shares(self) -> list[float]:
        return [float(clipped / count) for clipped, count in zip(self._clipped, self._counts, strict=True)]

    def _restored(self, which: int, states: Tensor, embeddings: Any) -> Tensor:
        quantizer = self._quantizers[which]
        self._counts[which] += states.numel()
        if isinstance(quantizer, Quantizer):
            self._clipped[which] += quantizer.clipped(states)
            return quantizer.unpack(quantizer.pack(states), states.dtype)
        angles = quantizer.rope.angles(embeddings) if quantizer.rope else None
        restored = quantizer.unpack(quantizer.pack(states, angles), states.dtype, angles)
        restored[:, :, 0] = states[:, :, 0]
        return restored


class Emulator(Tap):
    """One layer of a cache of vLLM's."""

    def __init__(self, cache: VllmCache, layer: int, fp8: Sequence[Quantizer]) -> None:
        self._cache, self._layer, self._fp8 = cache, layer, fp8

    def __call__(self, keys: Tensor, values: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
        restored = partial(self._cache.restored, self._layer)
        return restored(0, keys, self._fp8[0]), restored(1, values, self._fp8[1])

    def around_attention(self) -> AbstractContextManager[None]:
        return queries_in_fp8() if self._cache.rounds_queries(self._layer) else nullcontext()


def begin(workspace: Workspace, settings: dict[str, Any], splits: dict[str, Iterable[Batch]]) -> Progress:
    """Store the batches of `calibration` and `held-out`. Returns the progress before the first layer."""
    workspace.clear()
    progress = Progress(settings)
    for split, batches in splits.items():
        progress.batches[split] = progress.tokens[split] = 0
        for number, batch in enumerate(batches):
            workspace.put(f"inputs/{split}-{number}", vars(batch))
            progress.batches[split] += 1
            progress.tokens[split] += 0 if batch.samples else sum(map(len, batch.ids))
            if split == "calibration":
                progress.longest = max(progress.longest, len(batch.ids[0]))
    workspace.commit(progress)
    return progress


def statistics_of(progress: Progress, layer: int, latent_size: int | None) -> LayerStatistics:
    """A layer's statistics, on the CPU. `latent_size` comes from the config of a model with latent attention."""
    keys, values = (Range(low.cpu(), high.cpu()) for low, high in progress.ranges[layer])
    moments = [(mean.cpu(), deviation.cpu()) for mean, deviation in progress.moments.get(layer, [])]
    ropes = tuple(progress.ropes.get(layer, (NONE, NONE)))
    return LayerStatistics((keys, values), moments or None, ropes, keys.low.shape == (1, latent_size))


def stored_state(workspace: Workspace, name: str) -> Carried:
    stored = workspace.get(name)
    return Carried(stored) if isinstance(stored, Tensor) else Carried(**stored)


@dataclass
class LayerByLayer:
    streamed: StreamedModel
    replayer: Replayer
    schemes: Mapping[str, Scheme]
    """The scheme of each cache variant."""
    latent_size: int | None
    workspace: Workspace
    progress: Progress
    emulated: Sequence[VllmCache]
    vllm_scheme: Scheme | None
    """That of the fp8 scales which vLLM would load. None if it loads none for this checkpoint."""
    max_rows: int = 1 << 30

    def run(self, on_layer: Callable[[int, int], None]) -> None:
        depth = len(self.streamed.layers)
        if self.progress.next:
            log.info("Going on after layer %d of %d.", self.progress.next, depth)
        for index in range(self.progress.next, depth):
            on_layer(index, depth)
            with self.streamed.holding(index):
                self.replayer.verify(index)
                self._evaluate(index, self._calibrate(index))
            self.progress.next = index + 1
            self.workspace.commit(self.progress, obsolete=str(index))
        on_layer(depth, depth)

    def run_further(self, caches: Sequence[VllmCache], on_layer: Callable[[int, int], None]) -> None:
        """Pass the held-out samples through all layers again, under caches that the first pass has suggested."""
        for index in range(depth := len(self.streamed.layers)):
            on_layer(index, depth)
            with self.streamed.holding(index):
                for cache in caches:
                    self._pass(index, "held-out", cache.name, self._emulator(cache, index))
            self.workspace.commit(self.progress, obsolete=str(index))
        on_layer(depth, depth)

    def _emulator(self, cache: VllmCache, index: int) -> Emulator:
        fp8: Sequence[Quantizer] = [UNSCALED_FP8] * 2
        if self.vllm_scheme and index in self.progress.ranges:
            ranges = statistics_of(self.progress, index, self.latent_size).ranges_for(self.vllm_scheme)
            fp8 = [Quantizer.fit(self.vllm_scheme, seen, f"keys or values of layer {index}") for seen in ranges]
        return Emulator(cache, index, [quantizer.to(self.streamed.runtime.device) for quantizer in fp8])

    def _calibrate(self, index: int) -> dict[str, list[AnyQuantizer]]:
        """Each variant's quantizers. There are none for a layer without a KV cache."""
        progress, last = self.progress, max(self.replayer.attention)
        if index in self.replayer.attention and any(scheme.is_rotated for scheme in self.schemes.values()):
            progress.ropes[index], progress.turning[index] = self.replayer.ropes(index)
        observer = Observer(progress.ropes.get(index))
        if index <= last:  # nothing after the last cache is observed
            self._pass(index, "calibration", "calibration", observer, ends=index == last)
        if not observer.ranges:
            return {}
        progress.ranges[index] = [(value_range.low, value_range.high) for value_range in observer.ranges]
        if observer.moments:
            progress.moments[index] = [moments.mean_and_deviation for moments in observer.moments]
        statistics, device = statistics_of(progress, index, self.latent_size), self.streamed.runtime.device
        fitted = {name: statistics.quantizers(scheme, index) for name, scheme in self.schemes.items()}
        fitted[SCALE_ONE] = [UNSCALED_FP8] * 2
        return {name: [quantizer.to(device) for quantizer in pair] for name, pair in fitted.items()}

    def _evaluate(self, index: int, fitted: Mapping[str, list[AnyQuantizer]]) -> None:
        if not self.progress.batches["held-out"]:
            return
        self._pass(index, "held-out", EXACT, Tap())
        for name in [*self.schemes, *[SCALE_ONE] * (self.schemes[CHOSEN].format == "fp8")]:
            tap = FakeQuantizer(fitted[name]) if fitted else Tap()
            self._pass(index, "held-out", name, tap)
            if isinstance(tap, FakeQuantizer):
                self.progress.clipped.setdefault(name, {})[index] = tap.clipped_shares()
            if fitted and name != SCALE_ONE:
                self.progress.errors.setdefault(name, {})[index] = self._own_error(index, FakeQuantizer(fitted[name]))
        for cache in self.emulated:
            self._pass(index, "held-out", cache.name, emulator := self._emulator(cache, index))
            if fitted:
                self.progress.errors.setdefault(cache.name, {})[index] = self._own_error(index, emulator)

    def _own_error(self, index: int, tap: Tap) -> float:
        """The error from this layer alone: its output's relative squared error on the first batch's exact input."""
        batch, carried = self._input(index, "held-out", EXACT, 0)
        quantized = self._in_parts(index, batch, carried, tap, ends=False).hidden[..., batch.first_scored :, :].float()
        exact = stored_state(self.workspace, f"{index + 1}/{EXACT}-0").hidden[..., batch.first_scored :, :].float()
        return float(((quantized - exact).square().sum(-1) / exact.square().sum(-1).clamp(min=1e-30)).mean())

    def _pass(self, index: int, split: str, stream: str, tap: Tap, *, ends: bool = False) -> None:
        for number in range(self.progress.batches[split]):
            output = self._in_parts(index, *self._input(index, split, stream, number), tap, ends=ends)
            if not ends:
                self.workspace.put(f"{index + 1}/{stream}-{number}", vars(output) if output.shared else output.hidden)

    def _input(self, index: int, split: str, stream: str, number: int) -> tuple[Batch, Carried | None]:
        batch = Batch(**self.workspace.get(f"inputs/{split}-{number}"))
        return batch, stored_state(self.workspace, f"{index}/{stream}-{number}") if index else None

    def _in_parts(self, index: int, batch: Batch, carried: Carried | None, tap: Tap, *, ends: bool) -> Carried:
        rows, hook = len(batch.ids), ending(tap) if ends else tap

        def run(step: int) -> Carried:
            tap.begin_batch()
            parts = [slice(start, start + step) for start in range(0, rows, step)]
            calls = [batch.call] if step == rows else [_some_rows(batch.call, part, rows) for part in parts]
            inputs = [carried and carried.rows(part) for part in parts]
            with tap.around_attention():
                outputs = [self.replayer.run(index, *pair, hook) for pair in zip(calls, inputs, strict=True)]
            return Carried.joined(outputs)

        while (output := attempt(self.streamed.runtime.backend, partial(run, min(rows, self.max_rows)))) is None:
            if min(rows, self.max_rows) == 1:
                raise MmtoolError("The device ran out of memory on a single sample. Use a shorter --seq-len.")
            self.max_rows = halved(min(rows, self.max_rows))
        tap.end_batch()
        return output


def _some_rows(call: Call, part: slice, rows: int) -> Call:
    """Rows are a tensor's first axis, except that positions may have one more in front."""

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _some_rows(value, part, rows)
        if name == "position_ids" and isinstance(value, Tensor) and value.shape[-2] == rows:
            return value[..., part, :]
        return value[part] if isinstance(value, Tensor) and value.ndim > 1 and len(value) == rows else value

    return {name: cut(name, value) for name, value in call.items()}

"""The calibration itself. Each layer sees the calibration samples, and then the held-out ones under its new scales."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmtool.core.compute.out_of_memory import attempt, halved
from mmtool.core.errors import MmtoolError
from mmtool.quant.formats import Quantizer, Range, quantizers
from mmtool.quant.settings import Scheme
from mmtool.quant.streaming.model import StreamedModel
from mmtool.quant.streaming.replay import Batch, Call, KVHook, Replayer, ending
from mmtool.quant.streaming.workspace import Progress, Workspace

log = logging.getLogger(__name__)


def begin(workspace: Workspace, settings: dict[str, Any], splits: dict[str, Iterable[Batch]]) -> Progress:
    """Store the batches of `calibration` and `held-out`. Returns the progress before the first layer."""
    workspace.clear()
    progress = Progress(settings)
    for split, batches in splits.items():
        progress.batches[split] = progress.tokens[split] = 0
        for number, batch in enumerate(batches):
            workspace.put(f"inputs/{split}-{number}", vars(batch))
            progress.batches[split] += 1
            progress.tokens[split] += sum(map(len, batch.ids))
    workspace.commit(progress)
    return progress


def ranges_of(progress: Progress) -> dict[int, tuple[Range, Range]]:
    return {
        layer: (Range(*(t.cpu() for t in k)), Range(*(t.cpu() for t in v))) for layer, (k, v) in progress.ranges.items()
    }


@dataclass
class LayerByLayer:
    streamed: StreamedModel
    replayer: Replayer
    scheme: Scheme
    workspace: Workspace
    progress: Progress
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

    def _calibrate(self, index: int) -> tuple[Quantizer, Quantizer] | None:
        seen: list[Range] = []

        def observe(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            new = [Range.of(keys), Range.of(values)]
            seen[:] = [old | own for old, own in zip(seen, new, strict=True)] if seen else new
            return keys, values

        is_last = index == len(self.streamed.layers) - 1
        self._pass(index, "calibration", "calibration", ending(observe) if is_last else observe)
        if not seen:
            return None
        self.progress.ranges[index] = [(own.low, own.high) for own in seen]
        return quantizers(self.scheme, (seen[0], seen[1]), index)

    def _evaluate(self, index: int, fitted: tuple[Quantizer, Quantizer] | None) -> None:
        if not self.progress.batches["held-out"]:
            return
        variants = {"exact": None, "calibrated": fitted}
        if self.scheme.format == "fp8":
            one = Quantizer("fp8", torch.ones(1, 1, 1), torch.zeros(1, 1, 1)).to(self.streamed.runtime.device)
            variants["scale_one"] = fitted and (one, one)
        for name, pair in variants.items():
            counts: dict[str, Any] = defaultdict(int)
            self._pass(index, "held-out", name, _fake_quantizing(pair, counts))
            if pair:
                self.progress.clipped.setdefault(name, {})[index] = [
                    float(counts[k] / counts[f"all {k}"]) for k in "kv"
                ]

    def _pass(self, index: int, split: str, stream: str, hook: KVHook) -> None:
        for number in range(self.progress.batches[split]):
            batch = Batch(**self.workspace.get(f"inputs/{split}-{number}"))
            hidden = self.workspace.get(f"{index}/{stream}-{number}") if index else None
            self.workspace.put(f"{index + 1}/{stream}-{number}", self._in_parts(index, batch, hidden, hook))

    def _in_parts(self, index: int, batch: Batch, hidden: Tensor | None, hook: KVHook) -> Tensor:
        rows = len(batch.ids)

        def run(step: int) -> Tensor:
            parts = [slice(start, start + step) for start in range(0, rows, step)]
            calls = [batch.call] if step == rows else [_some_rows(batch.call, part, rows) for part in parts]
            given = [None if hidden is None else hidden[part] for part in parts]
            return torch.cat([self.replayer.run(index, *pair, hook) for pair in zip(calls, given, strict=True)])

        while (output := attempt(self.streamed.runtime.backend, partial(run, min(rows, self.max_rows)))) is None:
            if min(rows, self.max_rows) == 1:
                raise MmtoolError("The device ran out of memory on a single sample. Use a shorter --seq-len.")
            self.max_rows = halved(min(rows, self.max_rows))
        return output


def _fake_quantizing(pair: tuple[Quantizer, Quantizer] | None, counts: dict[str, Any]) -> KVHook:
    def one(name: str, quantizer: Quantizer, states: Tensor) -> Tensor:
        counts[name] += quantizer.clipped(states)
        counts[f"all {name}"] += states.numel()
        return quantizer.unpack(quantizer.pack(states), states.dtype)

    return lambda keys, values: (one("k", pair[0], keys), one("v", pair[1], values)) if pair else (keys, values)


def _some_rows(call: Call, part: slice, rows: int) -> Call:
    """Rows are a tensor's first axis, except that positions may have one more in front."""

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _some_rows(value, part, rows)
        if name == "position_ids" and isinstance(value, Tensor) and value.shape[-2] == rows:
            return value[..., part, :]
        return value[part] if isinstance(value, Tensor) and value.ndim > 1 and len(value) == rows else value

    return {name: cut(name, value) for name, value in call.items()}

"""What is done to keys and values on their way into the cache: nothing, observing them, or quantizing them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmtool.quant.formats import Quantizer, Range
from mmtool.quant.rope import Rope
from mmtool.quant.rotated import Moments
from mmtool.quant.statistics import AnyQuantizer


class Tap:
    """A `KVHook`. A batch that runs out of memory begins again, and must not count twice."""

    def __call__(self, keys: Tensor, values: Tensor, embeddings: Any) -> tuple[Tensor, Tensor]:
        return keys, values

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

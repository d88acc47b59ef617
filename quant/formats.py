"""The static schemes, whose scales come from the ranges that calibration saw.

A stored code stands for code x scale + zero.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmtool.core.compute.backends.coding import FP8_LARGEST
from mmtool.core.compute.backends.portable import e4m3_codes
from mmtool.core.errors import MmtoolError
from mmtool.quant.settings import Scheme


@dataclass(frozen=True)
class Range:
    """The least and greatest value seen: (heads, channels), in float32."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, states: Tensor) -> "Range":
        """`states` is (rows, heads, positions, channels)."""
        return cls(states.amin(dim=(0, 2)).float(), states.amax(dim=(0, 2)).float())

    def __or__(self, other: "Range") -> "Range":
        return Range(torch.minimum(self.low, other.low), torch.maximum(self.high, other.high))

    @property
    def absmax(self) -> Tensor:
        return torch.maximum(self.low.abs(), self.high.abs())


@dataclass(frozen=True)
class Quantizer:
    format: str
    scale: Tensor
    zero: Tensor
    """`scale` and `zero` are each (heads or 1, 1, channels or 1)."""

    @classmethod
    def fit(cls, scheme: Scheme, seen: Range, what: str) -> "Quantizer":
        axes = {"tensor": (0, 1, 2), "head": (1, 2), "channel": (1,)}[scheme.granularity]
        low, high = seen.low[:, None].amin(axes, keepdim=True), seen.high[:, None].amax(axes, keepdim=True)
        half = 2 ** (scheme.bits - 1)
        if scheme.symmetric:
            scale = Range(low, high).absmax / (FP8_LARGEST if scheme.format == "fp8" else half - 1)
            zero = torch.zeros_like(scale)
        else:
            scale = (high - low) / (2 * half - 1)
            zero = low + half * scale
        if not scale.isfinite().all():
            raise MmtoolError(f"The {what} are not finite. Try --precision float32, and check the model's weights.")
        if not (scale >= torch.finfo(torch.float32).tiny).all():
            remedy = "check the model's weights" if scheme.granularity == "tensor" else "use a coarser --granularity"
            raise MmtoolError(f"The {what} would get a scale of zero. Use more varied samples, or {remedy}.")
        return cls(scheme.format, scale, zero)

    @property
    def kind(self) -> str:
        return self.format

    def to(self, device: torch.device) -> "Quantizer":
        return Quantizer(self.format, self.scale.to(device), self.zero.to(device))

    def pack(self, states: Tensor, angles: Tensor | None = None) -> Tensor:
        """To int8 storage. In int4, a channel shares its byte with the one half a head further on."""
        steps = self._steps(states).clamp_(*self._limits)
        if self.format == "fp8":
            return e4m3_codes(steps)
        codes = steps.round_().to(torch.int8)
        if self.format == "int8":
            return codes
        first, second = codes.chunk(2, dim=-1)
        return first << 4 | second & 15

    def unpack(self, codes: Tensor, dtype: torch.dtype, angles: Tensor | None = None) -> Tensor:
        if self.format == "fp8":  # through float16's bits, which every device converts quickly
            halves = (codes.to(torch.int16) << 7 & ~0x4000).view(torch.float16)
            return halves.float().mul_(self.scale * 256).to(dtype)
        if self.format == "int4":
            codes = torch.cat([codes >> 4, codes << 4 >> 4], dim=-1)
        return codes.float().mul_(self.scale).add_(self.zero).to(dtype)

    def clipped(self, states: Tensor) -> Tensor:
        """How many values lie more than half a step outside the format's range."""
        steps, (least, greatest) = self._steps(states), self._limits
        return ((steps < least - 0.5) | (steps > greatest + 0.5)).sum()

    @property
    def _limits(self) -> tuple[float, float]:
        return {"fp8": (-FP8_LARGEST, FP8_LARGEST), "int8": (-128, 127), "int4": (-8, 7)}[self.format]

    def _steps(self, states: Tensor) -> Tensor:
        return (states.float() - self.zero).div_(self.scale)


UNSCALED_FP8 = Quantizer("fp8", torch.ones(1, 1, 1), torch.zeros(1, 1, 1))

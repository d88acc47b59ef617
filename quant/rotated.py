"""The rotated scheme, which holds at any length.

Keys are taken before RoPE, where a channel's statistics do not depend on the position. Each head's vector is centred
and scaled by calibrated statistics, and rotated by a Hadamard matrix, which makes its channels nearly Gaussian. It is
then divided by its own norm, so nothing is ever clipped.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from mmtool.core.compute.backends.coding import FORMATS, LLOYD_MAX, NORM_BYTES, hadamard_block
from mmtool.core.errors import MmtoolError
from mmtool.quant.rope import UNKNOWN, Rope

_LARGEST_HALF = 65504.0
_LEAST_SPREAD = 1e-3
"""A floor on deviations, as a fraction of the head's largest. A channel that was flat in calibration may vary later."""


@dataclass(frozen=True)
class Moments:
    """Sums over positions, (heads, channels), in float64 on the CPU."""

    count: int
    total: Tensor
    squares: Tensor

    @classmethod
    def of(cls, states: Tensor) -> "Moments":
        """`states` is (rows, heads, positions, channels)."""
        count = len(states) * states.shape[2]
        variance, mean = (moment.cpu().double() for moment in torch.var_mean(states.float(), dim=(0, 2), correction=0))
        return cls(count, mean * count, (variance + mean * mean) * count)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.total + other.total, self.squares + other.squares)

    @property
    def mean_and_deviation(self) -> tuple[Tensor, Tensor]:
        mean = self.total / self.count
        return mean.float(), (self.squares / self.count - mean * mean).clamp(min=0).sqrt().float()


@dataclass(frozen=True)
class RotatedQuantizer:
    format: str
    scale: Tensor
    zero: Tensor
    """`scale` and `zero` are each (heads, 1, channels)."""
    rope: Rope | None = None

    @classmethod
    def fit(cls, format: str, mean: Tensor, deviation: Tensor, rope: str, what: str) -> "RotatedQuantizer":
        """A channel is divided by the square root of its deviation: wide ones matter more, so they stay wider."""
        if not (mean.isfinite().all() and deviation.isfinite().all()):
            raise MmtoolError(f"The {what} are not finite. Try --precision float32, and check the model's weights.")
        if rope == UNKNOWN:  # the statistics would hold only at the calibrated positions
            return cls(format, torch.ones_like(mean)[:, None], torch.zeros_like(mean)[:, None])
        floor = (_LEAST_SPREAD * deviation.amax(dim=1, keepdim=True)).clamp(min=1e-8)
        return cls(format, torch.maximum(deviation, floor).sqrt()[:, None], mean[:, None], Rope.named(rope))

    @property
    def kind(self) -> str:
        return FORMATS[self.format]

    def to(self, device: torch.device) -> "RotatedQuantizer":
        return replace(self, scale=self.scale.to(device), zero=self.zero.to(device))

    def pack(self, states: Tensor, angles: Tensor | None = None) -> Tensor:
        """To int8 storage, as `Coding` lays it out."""
        states = states.float()
        if self.rope and angles is not None:
            states = self.rope.turned(states, angles, back=True)
        steps = (states - self.zero).div_(self.scale) @ hadamard(states.shape[-1], states.device)
        norms = steps.square().mean(-1, True).sqrt_() if self.format == "int4" else steps.abs().amax(-1, True) / 127
        norms = norms.clamp_(max=_LARGEST_HALF).half()
        steps /= norms.float().clamp_(min=1e-12)
        if self.format == "int8":
            codes = steps.clamp_(-128, 127).round_().to(torch.int8)
        else:
            levels = _levels(states.device)[: len(LLOYD_MAX)]
            codes = torch.bucketize(steps.abs(), (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.int8)
            first, second = (codes | (steps < 0).to(torch.int8) << 3).chunk(2, dim=-1)
            codes = first << 4 | second
        return torch.cat([codes, norms.flatten().view(torch.int8).view(*norms.shape[:-1], NORM_BYTES)], dim=-1)

    def unpack(self, stored: Tensor, dtype: torch.dtype, angles: Tensor | None = None) -> Tensor:
        codes, norm_bytes = stored[..., :-NORM_BYTES], stored[..., -NORM_BYTES:]
        norms = norm_bytes.clone(memory_format=torch.contiguous_format).flatten().view(torch.float16)
        if self.format == "int8":
            levels = codes.float()
        else:
            levels = _levels(codes.device)[torch.cat([codes >> 4 & 15, codes & 15], dim=-1).int()]
        steps = levels.mul_(norms.view(*codes.shape[:-1], 1)) @ hadamard(levels.shape[-1], codes.device)
        states = steps.mul_(self.scale).add_(self.zero)
        return (self.rope.turned(states, angles) if self.rope and angles is not None else states).to(dtype)


@cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """A block-diagonal Sylvester Hadamard matrix. It is orthogonal and symmetric, and so its own inverse."""
    with torch.inference_mode(False):
        block = torch.ones(1, 1)
        while len(block) < hadamard_block(size):
            block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), block)
        return torch.kron(torch.eye(size // len(block)), block / len(block) ** 0.5).to(device)


@cache
def _levels(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([*LLOYD_MAX, *(-level for level in LLOYD_MAX)]).to(device)

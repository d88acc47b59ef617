"""W8A8 linear layers for CPUs, with dynamic per-token quantization, a Hadamard rotation and SmoothQuant."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends.products import ANY_ROWS, product_of

_ROTATED_CHANNELS = 32
_CHUNK_VALUES = 1 << 19
_LARGEST_CODE = torch.tensor(127.0)
_ROUNDING_BIAS = torch.tensor(2.0**23 + 128)
"""Past 2^23 a float's last bits are its rounded value. Reading them is ten times quicker than torch's cast."""
_LEAST_PEAK = 1e-30
_SAMPLED_OUTPUTS = 128


class Int8Linear(nn.Module):
    """The weights have a scale for each output, and the inputs one for each row, so no row affects another.

    Outlier channels would take up a row's whole range. A block Hadamard rotation of inputs and weights, as in QuaRot,
    spreads each over its neighbours and leaves the product as it is. Given `examples` of the input, each channel's mean
    also moves into the bias, and SmoothQuant moves per-channel scale from the activations into the weights.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, examples: Tensor | None = None, row_counts: Sequence[int] = ANY_ROWS
    ) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # transformers' models read the type and the device of their input off this
        weight, (self._outputs, self._width) = weight.detach(), weight.shape
        self._rotation = hadamard(math.gcd(self._width, _ROTATED_CHANNELS))
        mean = smoothing = None
        if examples is not None:
            mean, smoothing = smoothquant(examples.flatten(0, -2), [weight])
            bias = (weight * mean).sum(1) + (0 if bias is None else bias)
        self._mean, self._smoothing, self._bias = mean, smoothing, None if bias is None else bias.detach().clone()
        parts = torch.split(weight, _CHUNK_VALUES // self._width + 1)
        chunks = [self._quantized(part.float() if smoothing is None else part / smoothing) for part in parts]
        codes, scales, sums = (torch.cat(own) for own in zip(*chunks, strict=True))
        self._product, self._scales = product_of(codes, row_counts), scales
        self._zero_point_term = -128 * sums * scales

    def forward(self, rows: Tensor) -> Tensor:
        smoothed = rows if self._mean is None or self._smoothing is None else (rows - self._mean).mul_(self._smoothing)
        rotated = self._rotated(smoothed)
        scales = torch.maximum(rotated.amax(1, keepdim=True), rotated.amin(1, keepdim=True).neg_())
        scales.clamp_(min=_LEAST_PEAK).div_(_LARGEST_CODE)
        codes = rotated.div_(scales).add_(_ROUNDING_BIAS).view(torch.int32).to(torch.uint8)
        product = self._product(codes, self._scales).add_(self._zero_point_term).mul_(scales)
        return (product if self._bias is None else product.add_(self._bias)).view(*rows.shape[:-1], self._outputs)

    def _rotated(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self._rotation)) @ self._rotation).view(-1, self._width)

    def _quantized(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Without VNNI, `vpmaddubsw` adds two neighbouring products in 16 bits. That cannot saturate as long as the two
        # weights add up to at most 128, which costs less than the usual remedy of 7-bit weights.
        rotated = self._rotated(rows)
        pairs = rotated[:, :-1:2] + rotated[:, 1::2]
        scales = torch.maximum(rotated.abs().amax(1), pairs.abs_().amax(1)).clamp_(min=_LEAST_PEAK).div_(127)
        codes = rotated.div_(scales[:, None]).round_().to(torch.int8)
        return codes, scales, codes.sum(1)


def smoothquant(examples: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each input channel's mean, and its factor by SmoothQuant with a migration strength of 0.5, on RMS values.

    The mean leaves out massive activations: a few positions can be hundreds of times larger than the rest.
    """
    sizes = examples.norm(dim=1)
    mean = examples[sizes <= 3 * sizes.median()].mean(0)
    step = sum(map(len, weights)) // _SAMPLED_OUTPUTS | 1
    of_weights = torch.cat([weight[::step] for weight in weights]).float().square().sum(0)
    of_inputs = nn.functional.normalize(examples - mean).square().sum(0)
    ratio = (of_weights + 0.01 * of_weights.mean() + 1e-30) / (of_inputs + 0.01 * of_inputs.mean() + 1e-30)
    return mean, (ratio / ratio.median()).pow(0.25)


@cache
def hadamard(size: int) -> Tensor:
    """Orthonormal and symmetric."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), hadamard(size // 2))

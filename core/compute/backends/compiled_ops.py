"""A CPU's operations on the compiled kernels: all of them in int8, and a tower's attention in bfloat16."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.coding import ROTATED, CodedLayer, code_bytes
from mmtool.core.compute.backends.cpu_ops import Float32Ops, PackedOps
from mmtool.core.compute.backends.jit import attention, decoding, matmul, quantize, quantized_attention
from mmtool.core.compute.backends.jit.compiler import compiled
from mmtool.core.compute.backends.jit.matmul import padded
from mmtool.core.compute.backends.jit.targets import Target
from mmtool.core.compute.backends.ops import Heads, Prologue

_PACKED_AT_ONCE = 1 << 23

_SAMPLED_OUTPUTS = 128


class CompiledProjection(nn.Module):
    """W8A8 in two kernels: the prologue with quantization, and the product with the residual.

    The weights have a scale for each output, and the inputs one for each row, so no row affects another.

    Outlier channels would take up a row's whole range. A block Hadamard rotation of inputs and weights, as in QuaRot,
    spreads each over its neighbours and leaves the product as it is. Given `examples` of the input, each channel's mean
    also moves into the bias, and SmoothQuant is applied.
    """

    def __init__(
        self,
        target: Target,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        prologue: Prologue,
        examples: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # transformers' models read their input's type and device from `weight`
        self._width, self._outputs = weights[0].shape[1], sum(map(len, weights))
        self._size, self._padded_outputs = size, outputs = padded(self._width), padded(self._outputs)
        self._source_width, self._epsilon = self._width * (1 + prologue.gated), prologue.epsilon
        ones, zeros = torch.ones(self._width), torch.zeros(self._width)
        mean, smoothing = (zeros, ones) if examples is None else smoothquant(examples, weights)
        gain, shift = (
            default if parameter is None else parameter.float()
            for parameter, default in [(prologue.weight, ones), (prologue.bias, zeros)]
        )
        self._gains, self._shifts = self._padded(gain * smoothing), self._padded((shift - mean) * smoothing)
        self._panels = host.zero_pages((outputs * size // 4,), torch.int32, dense=True)
        self._zero_points = torch.zeros(outputs, dtype=torch.int32)
        self._scales, self._bias = torch.zeros(outputs), torch.zeros(outputs)
        packed = self._panels, self._zero_points, self._scales, self._bias
        first, arrays = 0, (self._padded(1 / smoothing), self._padded(mean), *packed)
        for weight, bias in zip(weights, biases, strict=True):
            if bias is not None:
                self._bias[first : first + len(weight)] = bias
            pack = compiled(quantize.pack_weights, target, stored_as=str(weight.dtype).removeprefix("torch."))
            for part in torch.split(weight.detach(), _PACKED_AT_ONCE // self._width + 1):
                pack(part.contiguous().view(torch.uint8), *arrays, first, len(part), self._width, size)
                first += len(part)
                host.release_pages(weight)
        self._quantize = compiled(quantize.quantize_rows, target, function=prologue.function, gated=prologue.gated)
        self._multiply = compiled(matmul.int8_matmul, target)

    def forward(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        source = rows.reshape(-1, self._source_width)
        source = source if source.stride(1) == 1 else source.contiguous()
        count, size, outputs = len(source), self._size, self._padded_outputs
        codes, scales = torch.empty(count, size, dtype=torch.uint8), torch.empty(count)
        sizes = count, source.stride(0), self._width, size
        self._quantize(source, self._gains, self._shifts, codes, scales, *sizes, self._epsilon, parallel=count > 4)
        shape = (*rows.shape[:-1], outputs)
        in_place = residual is not None and residual.shape == shape and residual.is_contiguous()
        result = residual if in_place and residual is not None else torch.empty(shape)
        packed = self._panels, self._zero_points, self._scales, self._bias
        self._multiply(codes, scales, *packed, result, count, size, outputs, in_place, shares=1 if count < 64 else 4)
        if outputs != self._outputs:
            result = result[..., : self._outputs].contiguous()
        return result if in_place or residual is None else result.add_(residual)

    def _padded(self, values: Tensor) -> Tensor:
        return functional.pad(values, (0, self._size - self._width))


class CompiledOps(Float32Ops):
    quantizes = True

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target = target

    def linear(self, weight: Tensor, bias: Tensor | None, rows: int = 0) -> nn.Module:
        return CompiledProjection(self._target, [weight], [bias], Prologue())

    def rope_(self, mixed: Tensor, heads: Heads, cos: Tensor, sin: Tensor, norm: Prologue | None = None) -> None:
        if heads.size // 2 % self._target.lanes or not mixed.is_contiguous():
            return super().rope_(mixed, heads, cos, sin, norm)
        cos, sin = (table.expand(*mixed.shape[:-1], heads.size).contiguous() for table in (cos, sin))
        kernel = compiled(decoding.rope, self._target, size=heads.size, normalises=norm is not None)
        weights, epsilon = (norm.weight, norm.epsilon) if norm and norm.weight is not None else (cos, 0.0)
        rows, width = mixed.shape[:-1].numel(), mixed.shape[-1]
        return kernel(mixed, cos, sin, weights, rows, width, heads.queries + heads.keys, epsilon, parallel=rows > 16)

    def full_attention(self, mixed: Tensor, heads: Heads, mask: Tensor | None = None) -> Tensor:
        if mask is not None or self._target.is_arm:  # ARM is faster in float32 than in int16
            return super().full_attention(mixed, heads, mask)
        return _attention(self._target, mixed, heads)

    def cache_dtype(self, head_size: int) -> torch.dtype:
        return torch.float32 if head_size % 16 else torch.float16

    def attend_in_cache(self, mixed: Tensor, heads: Heads, keys: Tensor, values: Tensor, columns: Tensor) -> Tensor:
        rows, capacity = len(mixed), keys.shape[2]
        assert all(store.is_contiguous() for store in (keys, values))
        assert len(columns) == rows <= len(keys)
        assert keys.shape == values.shape == (len(keys), heads.keys, capacity, heads.size)
        result = torch.empty(rows, 1, heads.queries * heads.size)
        kernel = compiled(decoding.cached_attention, self._target, size=heads.size, group=heads.queries // heads.keys)
        scores = torch.empty(torch.get_num_threads(), heads.queries // heads.keys, capacity + 16)
        sizes = rows, mixed.stride(0), heads.keys, capacity, heads.window or capacity
        kernel(mixed, keys, values, columns, result, scores, *sizes, heads.scale)
        return result

    def row_block(self) -> int:
        """Small enough that a block's activations stay in each core's private cache."""
        return 192 * torch.get_num_threads()

    def _projection(
        self, layers: Sequence[nn.Linear], prologue: Prologue, rows: int, examples: Tensor | None
    ) -> nn.Module:
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        return CompiledProjection(self._target, weights, biases, prologue, examples)


class Bfloat16Ops(PackedOps):
    def __init__(self, target: Target) -> None:
        super().__init__(torch.bfloat16)
        self._target = target

    def full_attention(self, mixed: Tensor, heads: Heads, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            return super().full_attention(mixed, heads, mask)
        return _attention(self._target, mixed.float(), heads).to(self.dtype)


def attend_in_codes(target: Target, mixed: Tensor, heads: Heads, layer: CodedLayer, columns: Tensor) -> Tensor:
    coding, mixed_float32, (slots, _, capacity, _) = layer.coding, mixed.float(), layer.keys.shape
    rows, group = len(mixed), heads.queries // heads.keys
    firsts = coding.affine if layer.firsts is None else layer.firsts
    angles = torch.empty(1, dtype=torch.float16) if layer.angles is None else layer.angles
    assert all(store.is_contiguous() for store in (layer.keys, layer.values, firsts, angles, coding.affine))
    assert len(columns) == rows <= slots
    assert layer.keys.shape == layer.values.shape == (slots, heads.keys, capacity, code_bytes(coding.kind, heads.size))
    assert coding.affine.shape == (heads.keys, 4, heads.size)
    assert coding.kind not in ROTATED or firsts.shape == (slots, heads.keys, 2, heads.size)
    assert not coding.turns or angles.shape == (slots, 1, capacity, heads.size)
    constants = {"size": heads.size, "group": group, "kind": coding.kind, "turns": coding.turns}
    kernel = compiled(quantized_attention.quantized_attention, target, **constants)
    result = torch.empty(rows, 1, heads.queries * heads.size)
    scores = torch.empty(torch.get_num_threads(), group, capacity + 16)
    stores = layer.keys.view(torch.uint8), layer.values.view(torch.uint8), firsts, angles, coding.affine
    sizes = rows, mixed_float32.stride(0), heads.keys, capacity, heads.window or capacity
    kernel(mixed_float32, *stores, columns, result, scores, *sizes, heads.scale)
    return result.to(mixed.dtype)


def _attention(target: Target, mixed: Tensor, heads: Heads) -> Tensor:
    result = torch.empty(*mixed.shape[:2], heads.queries, padded(heads.size, 16))
    for image, attended in zip(mixed, result, strict=True):
        attention.attend(target, image, heads.queries, heads.scale, attended)
    return result[..., : heads.size].flatten(2)


def smoothquant(examples: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each input channel's mean, and its factor by SmoothQuant with a migration strength of 0.5, on RMS values.

    The mean leaves out massive activations: a few positions can be hundreds of times larger than the rest.
    """
    norms = examples.norm(dim=1)
    mean = examples[norms <= 3 * norms.median()].mean(0)
    step = sum(map(len, weights)) // _SAMPLED_OUTPUTS | 1
    weight_squares = torch.cat([weight[::step] for weight in weights]).float().square().sum(0)
    input_squares = nn.functional.normalize(examples - mean).square().sum(0)
    ratio = (weight_squares + 0.01 * weight_squares.mean() + 1e-30) / (
        input_squares + 0.01 * input_squares.mean() + 1e-30
    )
    return mean, (ratio / ratio.median()).pow(0.25)

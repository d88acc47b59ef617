"""A CPU's operations through torch and oneDNN. This is the only module that calls torch's private operators.

torch's own product repacks the weights on every call, which can triple the time of a decoding step.
"""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.ops import Ops, Projection, Prologue

log = logging.getLogger(__name__)

_DECODING_ROWS = 64
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.04}
"""The error allowed, as a share of the largest output."""

_CHUNK_VALUES = 1 << 19
_ONE = torch.ones(())
_FEWEST_PACKED_WEIGHTS = 1 << 16
_MANY_ROWS = 384
_STREAMED_AT_ONCE = 1 << 22


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, usual_rows: int = 0) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=weight.dtype)  # transformers' models read their input's type from `weight`
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), usual_rows or _DECODING_ROWS)
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1])
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(flat, self._packed, self._bias, "none", (), "")
        return product.view(*rows.shape[:-1], -1)


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Whether oneDNN's operators exist here and agree with torch's. They have been tested only on x86."""
    if dtype not in _TOLERANCES or not torch.cpu.get_capabilities().get("avx2"):
        return False
    generator = torch.Generator().manual_seed(0)
    weight, bias, rows = (torch.randn(size, generator=generator).to(dtype) for size in [(96, 200), (96,), (70, 200)])
    expected = functional.linear(rows, weight, bias)
    with suppress(AttributeError, RuntimeError, TypeError):
        layer, allowed = PackedLinear(weight, bias), _TOLERANCES[dtype] * expected.abs().max()
        if all((layer(rows[:count]) - expected[:count]).abs().max() <= allowed for count in (1, 16, 70)):
            return True
    log.debug("oneDNN has no right product in %s here, so torch's own is used.", dtype)
    return False


def bfloat16_unit() -> str | None:
    """The hardware unit that multiplies bfloat16: "AMX", "AVX-512" or None. Respects oneDNN's instruction set cap."""
    flags = torch.cpu.get_capabilities()
    cap = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT").upper()
    allows_amx = cap in ("ALL", "DEFAULT") or "AMX" in cap
    if flags.get("amx_bf16") and allows_amx and torch.cpu._init_amx():  # a virtual machine can list AMX and withhold it
        return "AMX"
    return "AVX-512" if flags.get("avx512_bf16") and (allows_amx or cap.endswith(("BF16", "FP16"))) else None


class PackedOps(Ops):
    def linear(self, weight: Tensor, bias: Tensor | None, rows: int = 0) -> nn.Module:
        is_small = weight.numel() < _FEWEST_PACKED_WEIGHTS or min(weight.shape) < 16
        # Over many rows repacking costs little, and without AVX-512 torch's own product is a sixth faster.
        torch_is_faster = rows >= _MANY_ROWS and torch.backends.cpu.get_cpu_capability() != "AVX512"
        layer: nn.Module
        if is_small or torch_is_faster or not can_pack(self.dtype):
            layer = super().linear(weight, bias)
        else:
            layer = PackedLinear(weight.to(self.dtype), None if bias is None else bias.to(self.dtype), rows)
        host.release_pages(weight)
        return layer


class Float32Ops(PackedOps):
    def __init__(self) -> None:
        super().__init__(torch.float32)

    def rms_norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Replaces torch's `rms_norm`, which takes eight calls and several copies."""
        norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).numpy()
        return (rows * torch.from_numpy(1 / np.sqrt(norms * norms / rows.shape[-1] + epsilon))).mul_(weight)

    def activate(self, function: str, rows: Tensor) -> Tensor:
        if function == "silu":  # torch's SiLU rounds differently in the scalar tail of each thread's chunk
            return rows.div(rows.neg().exp_().add_(_ONE))
        if function == "gelu":
            result: Tensor = torch.ops.aten.gelu_(rows)
            return result
        if function != "gelu_pytorch_tanh":
            return super().activate(function, rows)
        slope, rows = 2 * math.sqrt(2 / math.pi), rows.contiguous()
        for part in torch.split(rows.view(-1), _CHUNK_VALUES):  # by a sigmoid: torch's tanh is 3 times slower on AVX2
            part.mul_(torch.addcmul(part.new_tensor(slope), part, part, value=0.044715 * slope).mul_(part).sigmoid_())
        return rows

    def decode_attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        """The values are summed by `embedding_bag`, in an order that does not depend on the mask's width.

        Batch invariance matters in int8, where a one-bit difference can flip a rounding and so change the answer.
        """
        rows, heads, width, size = values.shape
        weights = (queries * scale @ keys.mT).add_(mask).softmax(-1)
        capacity = values.stride(1) // size
        table = values.as_strided(((rows * heads - 1) * capacity + width, size), (size, 1))
        indexes = _cache_indexes(rows * heads, queries.shape[2], width, capacity)
        return functional.embedding_bag(indexes, table, mode="sum", per_sample_weights=weights.view(-1, width))


class StreamedLinear(nn.Module):
    """Concatenated float32 products, whose weights stay in their mapped file except while each is in use."""

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        super().__init__()
        self.weight, self._layers = torch.empty(0), layers

    def forward(self, rows: Tensor) -> Tensor:
        products = []
        for weight, bias in self._layers:
            step = _STREAMED_AT_ONCE // weight.shape[1] + 1
            for start in range(0, len(weight), step):
                part_bias = bias if bias is None else bias[start : start + step].float()
                products.append(functional.linear(rows, weight[start : start + step].float(), part_bias))
                host.release_pages(weight)
        return torch.cat(products, dim=-1)


class StreamedOps(Float32Ops):
    """float32 in the memory of one layer, as the reference that a reduced precision is measured against."""

    def linear(self, weight: Tensor, bias: Tensor | None, rows: int = 0) -> nn.Module:
        return StreamedLinear([(weight, bias)])

    def _projection(
        self, layers: Sequence[nn.Linear], prologue: Prologue, rows: int, examples: Tensor | None
    ) -> nn.Module:
        linear = StreamedLinear([(layer.weight, layer.bias) for layer in layers])
        return Projection(partial(self.apply, prologue), linear)


@lru_cache(1)
def _cache_indexes(heads: int, group: int, width: int, capacity: int) -> Tensor:
    return (torch.arange(heads).repeat_interleave(group)[:, None] * capacity + torch.arange(width)).int()

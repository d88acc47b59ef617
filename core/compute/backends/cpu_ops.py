"""A CPU's operations through torch: prepacked products, and faster or batch-invariant forms of torch's own."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.onednn import PackedLinear, can_pack
from mmtool.core.compute.backends.ops import Ops

_CHUNK_VALUES = 1 << 19
_ONE = torch.ones(())
_FEWEST_PACKED_WEIGHTS = 1 << 16
_MANY_ROWS = 384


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


@lru_cache(1)
def _cache_indexes(heads: int, group: int, width: int, capacity: int) -> Tensor:
    return (torch.arange(heads).repeat_interleave(group)[:, None] * capacity + torch.arange(width)).int()

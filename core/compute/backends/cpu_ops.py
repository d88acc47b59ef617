"""Float32 operations that torch's own CPU kernels do slowly, or with rounding that depends on the batch."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_CHUNK_VALUES = 1 << 19
_ONE = torch.ones(())


def rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """torch's own takes eight calls and several copies."""
    sizes = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).numpy()
    return (rows * torch.from_numpy(1 / np.sqrt(sizes * sizes / rows.shape[-1] + epsilon))).mul_(weight)


def silu(rows: Tensor) -> Tensor:
    """torch's own rounds a value differently in the scalar tail of a thread's share."""
    return rows.div(rows.neg().exp_().add_(_ONE))


def tanh_gelu_(rows: Tensor) -> Tensor:
    """Through a sigmoid, because torch's tanh is three times slower on AVX2."""
    slope = 2 * math.sqrt(2 / math.pi)
    for part in torch.split(rows.view(-1), _CHUNK_VALUES):
        part.mul_(torch.addcmul(part.new_tensor(slope), part, part, value=0.044715 * slope).mul_(part).sigmoid_())
    return rows


def decode_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """The values are summed by `embedding_bag`, in an order that does not depend on the mask's width.

    That batch invariance matters in int8, where one value's last bit can move its rounding, and then the whole answer.
    """
    rows, heads, width, size = values.shape
    weights = (queries * size**-0.5 @ keys.mT).add_(mask).softmax(-1)
    capacity = values.stride(1) // size
    table = values.as_strided(((rows * heads - 1) * capacity + width, size), (size, 1))
    indexes = _cache_indexes(rows * heads, queries.shape[2], width, capacity)
    return functional.embedding_bag(indexes, table, mode="sum", per_sample_weights=weights.view(-1, width))


@lru_cache(1)
def _cache_indexes(heads: int, group: int, width: int, capacity: int) -> Tensor:
    return (torch.arange(heads).repeat_interleave(group)[:, None] * capacity + torch.arange(width)).int()

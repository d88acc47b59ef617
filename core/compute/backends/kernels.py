"""What a matrix-product kernel is, and the plain torch ones that every tuned kernel is compared with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Product = Callable[[Tensor, Tensor | None], Tensor]
"""A weight matrix, ready to multiply: (rows, inputs) and a vector of (outputs,) -> (rows, outputs).

With float weights the vector is the bias. With int8 weights the rows are uint8, the vector holds each output's scale,
and the result is float32(the exact integer sum) x scale. That is one rounding, so all int8 kernels agree to the bit.
"""

_EXACT_COLUMNS = 512
"""So many uint8 x int8 products add up to less than 2^24, below which float32 holds every integer."""


@dataclass(frozen=True)
class Kernel:
    name: str
    pack: Callable[[Tensor, int], Product]
    """Takes the (outputs, inputs) weights, and the row count to lay them out for."""


def _pack_float(weight: Tensor, _: int) -> Product:
    return lambda rows, bias: functional.linear(rows, weight, bias)


def _pack_int8(weight: Tensor, _: int) -> Product:
    def product(codes: Tensor, scales: Tensor | None) -> Tensor:
        sums = torch.zeros(len(codes), len(weight), dtype=torch.int32)
        for columns in (slice(start, start + _EXACT_COLUMNS) for start in range(0, weight.shape[1], _EXACT_COLUMNS)):
            sums += (codes[:, columns].float() @ weight[:, columns].float().T).int()
        return sums.float() if scales is None else sums.float().mul_(scales)

    return product


def plain_kernel(dtype: torch.dtype) -> Kernel:
    return Kernel("torch", _pack_int8 if dtype == torch.int8 else _pack_float)


def unpack(product: Product, inputs: int, outputs: int, dtype: torch.dtype) -> Tensor:
    """The weights of any kernel's product, exactly: multiply by the identity matrix."""
    if dtype == torch.int8:
        return product(torch.eye(inputs, dtype=torch.uint8), torch.ones(outputs)).T.to(dtype).contiguous()
    return product(torch.eye(inputs, dtype=dtype), None).T.contiguous()

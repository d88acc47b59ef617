"""Matrix products on a CPU, each through the kernel that was chosen for its shape."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import median

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends import onednn
from mmtool.core.compute.backends.jit.matmul import as_kernel
from mmtool.core.compute.backends.jit.target import supported_targets
from mmtool.core.compute.backends.kernels import Kernel, Product, plain_kernel
from mmtool.core.compute.backends.selection import KernelChoice, TunedProduct
from mmtool.core.compute.backends.trials import Shape, keeps_up, wins_or_wins_alone

ANY_ROWS = (1, 16, 64, 384)
"""One row, two decoding batches and a prefill."""
_MIN_TUNED_WEIGHTS = 1 << 16
_RETRIALS = 2
_FUSION_GAIN = 2.0
"""How much longer a layer takes around another int8 product, without the fused kernels."""


@cache
def tuned_kernels(dtype: torch.dtype) -> Sequence[Kernel]:
    """On other CPUs than x86, these operators have never been tried."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return ()
    own = [as_kernel(target) for target in supported_targets()[:1] if dtype == torch.int8]
    return [*onednn.KERNELS.get(dtype, ()), *own]


def product_of(weight: Tensor, row_counts: Sequence[int]) -> Product:
    if weight.numel() < _MIN_TUNED_WEIGHTS or min(weight.shape) < 16:
        return plain_kernel(weight.dtype).pack(weight, 0)
    shape = Shape(len(weight), weight.shape[1], weight.dtype)
    return TunedProduct(weight, _choice(shape, tuple(row_counts), torch.get_num_threads()))


def time_against_float32(dtype: torch.dtype) -> float:
    """A typical layer's time in this type over its time in float32; infinite if it is slower at any row count."""
    own, exact = (_typical(kind, torch.get_num_threads()) for kind in (dtype, torch.float32))
    ratios = []
    for rows in ANY_ROWS:
        for _ in range(_RETRIALS):  # one busy moment must not change the precision of every later run
            if keeps_up(own.seconds(rows), exact.seconds(rows)):
                break
            own.try_again(rows, "timed again")
        if not keeps_up(own.seconds(rows), exact.seconds(rows)):
            return math.inf
        ratios.append(own.seconds(rows) / exact.seconds(rows))
    return median(ratios)


def compiled_kernel_wins() -> bool:
    """Whether the compiled int8 product is right, and near enough to the best for its fused neighbours to decide."""
    choice = _typical(torch.int8, torch.get_num_threads())
    name = as_kernel(supported_targets()[0]).name
    return wins_or_wins_alone(lambda: _is_near_best(name)) and choice.is_right(name)


def _is_near_best(name: str) -> bool:
    choice = _typical(torch.int8, torch.get_num_threads())

    def wins() -> bool:
        return median(choice.against_best(name, rows) for rows in ANY_ROWS) < _FUSION_GAIN

    for _ in range(_RETRIALS):  # one busy moment must not slow every later run
        for rows in () if wins() else ANY_ROWS:
            choice.try_again(rows, "timed again")
    return wins()


@cache
def _choice(shape: Shape, row_counts: tuple[int, ...], threads: int) -> KernelChoice:
    return KernelChoice(_typical(shape.dtype, threads).shortlist(), shape, row_counts)


@cache
def _typical(dtype: torch.dtype, threads: int) -> KernelChoice:
    return KernelChoice(tuned_kernels(dtype), Shape(2048, 1024, dtype), ANY_ROWS)


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, row_counts: Sequence[int]) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=weight.dtype)  # transformers' models read their input's type off this
        self._product = product_of(weight.detach(), row_counts)
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, rows: Tensor) -> Tensor:
        return self._product(rows.reshape(-1, rows.shape[-1]), self._bias).view(*rows.shape[:-1], -1)

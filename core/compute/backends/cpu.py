"""CPUs: autotuned products, a view of an image to each core, and limits that follow the number of cores."""

import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends import cpu_ops
from mmtool.core.compute.backends.base import Backend, Limits, plain_linear
from mmtool.core.compute.backends.int8 import Int8Linear
from mmtool.core.compute.backends.products import ANY_ROWS, PackedLinear, time_against_float32, tuned_kernels
from mmtool.core.compute.threads import single_core_threads


class CpuBackend(Backend):
    batches_views = False  # one view already overflows the caches
    uses_host_cores = True
    has_int8 = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Read here, in the model's thread: torch's count is per thread, and is 1 in those that decode images.
        self.vision_workers = threads = torch.get_num_threads()
        self.limits = cpu_limits(threads)

    def float_precision(self, *, for_captions: bool) -> str:
        # Masks and calibration scales move in bfloat16, so those commands take it only for AMX's far larger gain.
        flags = ("amx_bf16", "avx512_bf16") if for_captions else ("amx_bf16",)
        listed = any(map(torch.cpu.get_capabilities().get, flags))
        # A virtual machine can list an instruction set and still withhold it, so the flag is confirmed by timing.
        return "bfloat16" if listed and time_against_float32(torch.bfloat16) < 0.75 else "float32"

    def why_no_int8(self) -> str | None:
        return None if time_against_float32(torch.int8) < 0.9 else "no int8 kernel is both right and fast on this CPU"

    def packs(self, dtype: torch.dtype) -> bool:
        return bool(tuned_kernels(dtype))

    def linear(self, weight: Tensor, bias: Tensor | None, precision: str, rows: int = 0) -> nn.Module:
        row_counts = (rows,) if rows else ANY_ROWS
        if precision == "int8" and weight.shape[1] > 1:  # it converts the weights by parts, as a head can be huge
            return Int8Linear(weight, None if bias is None else bias.float(), None, row_counts)
        dtype = torch.float32 if precision == "int8" else getattr(torch, precision)
        if not self.packs(dtype):
            return plain_linear(weight, bias, dtype)
        return PackedLinear(weight.to(dtype), None if bias is None else bias.to(dtype), row_counts)

    def rms_norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        own = rows.dtype == torch.float32
        return cpu_ops.rms_norm(rows, weight, epsilon) if own else super().rms_norm(rows, weight, epsilon)

    def silu(self, rows: Tensor) -> Tensor:
        return cpu_ops.silu(rows) if rows.dtype == torch.float32 else super().silu(rows)

    def tanh_gelu_(self, rows: Tensor) -> Tensor:
        return cpu_ops.tanh_gelu_(rows) if rows.dtype == torch.float32 else super().tanh_gelu_(rows)

    def decode_attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        attend = cpu_ops.decode_attention if queries.dtype == torch.float32 else super().decode_attention
        return attend(queries, keys, values, mask)

    def map_views(self, work: Callable[[Tensor], Tensor], views: Tensor) -> Tensor:
        """Data parallelism: with a view each, cores neither wait for one another nor fetch each other's results.

        Views too few to give every core one are run in turn, with all cores on each operation.
        """
        pieces, workers = torch.split(views, 1), self.vision_workers
        spread = len(pieces) - len(pieces) % workers if workers > 1 else 0
        done: list[Tensor] = []
        if spread:
            with single_core_threads(workers) as pool:
                done += pool.map(lambda piece: torch.inference_mode()(work)(piece), pieces[:spread])
        return torch.cat(done + [work(piece) for piece in pieces[spread:]])

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # Fresh pages are zero and cost nothing until written, so short answers do not pay for the token limit.
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=dtype).view(*shape)

    def synchronize(self) -> None:
        """Every call has ended when it returns."""


def cpu_limits(threads: int) -> Limits:
    """A product is bound by reading its weights until it has some dozens of rows, and by arithmetic from there on.

    More cores add arithmetic faster than they add memory bandwidth, so each size has a floor, then grows with the
    cores, and stops at a GPU's.
    """

    def scaled(floor: int, per_thread: int, ceiling: int) -> int:
        return min(max(floor, per_thread * threads), ceiling)

    return Limits(
        decode_batch=scaled(64, 8, 256),
        generate_batch=scaled(8, 1, 32),
        prefill_tokens=max(384, 128 * threads),  # no ceiling: it also bounds the images that are encoded side by side
        prefetch=max(8, 2 * threads),
        tiles=max(1, threads // 8),  # a tile has about 1,000 positions
        calibration_tokens=scaled(1024, 128, 16384),
    )

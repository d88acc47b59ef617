"""The CPU back end: kernels chosen by instruction set, one image view per core, and limits that grow with the cores."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.base import STREAMED, Backend, Limits
from mmtool.core.compute.backends.coding import CodedLayer
from mmtool.core.compute.backends.compiled_ops import Bfloat16Ops, CompiledOps, attend_in_codes
from mmtool.core.compute.backends.cpu_ops import Float32Ops, PackedOps, StreamedOps, bfloat16_unit, can_pack
from mmtool.core.compute.backends.jit.targets import Target, supported_targets
from mmtool.core.compute.backends.ops import Heads, Ops
from mmtool.core.compute.backends.self_test import passes
from mmtool.core.compute.threads import single_core_threads
from mmtool.core.errors import MmtoolError


class CpuBackend(Backend):
    batches_views = False  # one view already overflows the caches
    uses_host_cores = True
    is_launch_bound = False
    zeros_are_lazy = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Read in the model's thread: torch's thread count is per thread, and is 1 in the image-decoding threads.
        self.vision_workers = threads = torch.get_num_threads()
        self.limits = cpu_limits(threads)
        host.share_freed_memory()

    def float_precision(self, *, prefers_bfloat16: bool) -> str:
        # bfloat16 shifts masks and calibration scales, so those commands use it only with AMX, which gains far more.
        unit = bfloat16_unit()
        return "bfloat16" if unit == "AMX" or (unit and prefers_bfloat16) else "float32"

    def reduced_precisions(self) -> list[str]:
        return ["int8"] * bool(self.int8_kernels()) + ["bfloat16"] * bool(bfloat16_unit())

    def int8_kernels(self, wanted: str | None = None) -> str | None:
        target = _compiled_target(wanted)
        return target.name if target else None

    def packs(self, dtype: torch.dtype) -> bool:
        return can_pack(dtype)

    def ops(self, precision: str, kernels: str | None = None) -> Ops:
        if kernels == STREAMED:
            return StreamedOps()
        if precision == "int8":
            if (target := _compiled_target(kernels)) is None:
                raise MmtoolError("int8 needs the compiled kernels, which this CPU cannot run.")
            return CompiledOps(target)
        target = _compiled_target() if precision == "bfloat16" and bfloat16_unit() != "AMX" else None
        if target and not target.is_arm:
            return Bfloat16Ops(target)  # with AMX, torch's attention is kept because it uses AMX
        return Float32Ops() if precision == "float32" else PackedOps(getattr(torch, precision))

    def map_views(self, work: Callable[[Tensor], Tensor], views: Tensor) -> Tensor:
        """Data parallelism: with one view per core, cores neither wait for one another nor fetch each other's results.

        Leftover views, too few to occupy every core, run one at a time with all cores on each operation.
        """
        host.keep_freed_memory()
        pieces, workers = torch.split(views, 1), self.vision_workers
        parallel_count = len(pieces) - len(pieces) % workers if workers > 1 else 0
        outputs: list[Tensor] = []
        if parallel_count:
            with single_core_threads(workers) as pool:
                outputs += pool.map(lambda piece: torch.inference_mode()(work)(piece), pieces[:parallel_count])
        features = torch.cat(outputs + [work(piece) for piece in pieces[parallel_count:]])
        # glibc seldom reuses a freed aligned block for one of the same size, so the heap's holes grow with each pass.
        host.release_freed_memory()
        return features

    def attend_in_codes(self, mixed: Tensor, heads: Heads, layer: CodedLayer, columns: Tensor) -> Tensor | None:
        targets = [target for target in supported_targets() if heads.size % (2 * target.lanes) == 0]
        return attend_in_codes(targets[0], mixed, heads, layer, columns) if targets else None

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return host.zero_pages(shape, like.dtype)  # so that short answers do not pay for the token limit

    def discard(self, part: Tensor) -> None:
        host.drop_pages(part)

    def synchronize(self) -> None:
        """Nothing to wait for: CPU operations are synchronous."""


def _compiled_target(name: str | None = None) -> Target | None:
    """The named target, or else the best, if this CPU has its instructions and it passes the self-test."""
    return next((target for target in supported_targets() if name in (None, target.name) and passes(target)), None)


def cpu_limits(threads: int) -> Limits:
    """A matrix product is memory-bound up to a few dozen rows, and compute-bound from there on.

    More cores add arithmetic faster than they add memory bandwidth, so each size has a floor, then grows with the
    cores, and is capped at the GPU limit.
    """

    def scaled(floor: int, per_thread: int, ceiling: int) -> int:
        return min(max(floor, per_thread * threads), ceiling)

    return Limits(
        decode_batch=scaled(64, 8, 256),
        generate_batch=scaled(8, 1, 32),
        prefill_tokens=max(384, 128 * threads),  # no ceiling: it also bounds the images that are encoded in parallel
        prefetch=max(8, 2 * threads),
        tiles=max(1, threads // 8),  # a tile has about 1,000 positions
        calibration_tokens=scaled(1024, 128, 16384),
        views=4 * threads,
    )

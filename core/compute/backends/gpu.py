"""Back ends for NVIDIA (CUDA) and Apple (MPS) GPUs."""

from dataclasses import replace

import torch
from torch import Tensor

from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.base import Backend, Limits

_MOST_CACHED = 2 << 30


class CudaBackend(Backend):
    """With several devices, each memory figure is that of the worst device."""

    limits = Limits(
        decode_batch=256,
        generate_batch=32,
        prefill_tokens=4096,
        prefetch=64,
        tiles=16,
        calibration_tokens=16384,
        views=128,
    )
    uses_host_memory = False

    def __init__(self, device: torch.device, *others: torch.device) -> None:
        super().__init__(device)
        self._devices = (device, *others)
        # cuDNN's attention builds a plan for every new shape, and each decoding step has a new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions would keep only 10 bits

    def float_precision(self, *, prefers_bfloat16: bool) -> str:
        return "bfloat16" if self._has_bfloat16 else "float16"

    def wide_range_precision(self) -> str:
        return "bfloat16" if self._has_bfloat16 else "float32"

    def send(self, tensor: Tensor) -> Tensor:
        """Copy through pinned memory, so that the host does not wait for the copy."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if tensor.is_cpu else tensor.to(self.device)

    def synchronize(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)

    def used_memory(self) -> int:
        return max(map(torch.cuda.memory_allocated, self._devices))

    def free_memory(self) -> int:
        room = min(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) for device in self._devices)
        return room - self.used_memory()

    def peak_memory(self) -> int:
        return max(map(torch.cuda.max_memory_allocated, self._devices))

    def reset_peak_memory(self) -> None:
        for device in self._devices:
            torch.cuda.reset_peak_memory_stats(device)

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    @property
    def _has_bfloat16(self) -> bool:
        return min(map(torch.cuda.get_device_capability, self._devices)) >= (8, 0)


class MpsBackend(Backend):
    limits = replace(CudaBackend.limits, calibration_tokens=4096)
    _cleared_at = 0
    """The memory outside tensors after the caches were last emptied."""
    _peak = 0

    def float_precision(self, *, prefers_bfloat16: bool) -> str:
        return "float16"

    def wide_range_precision(self) -> str:
        return "bfloat16"

    def send(self, tensor: Tensor) -> Tensor:
        """MPS keeps a compiled graph for every shape that it has met, until its caches are emptied."""
        self._peak = max(self._peak, self.used_memory())
        self._cleared_at = self._cleared_at or self._overhead()
        if self._overhead() > self._cleared_at + _MOST_CACHED:
            self.release_cached_memory()
        return super().send(tensor)

    def used_memory(self) -> int:
        """Metal's buffers are not part of the process's resident memory."""
        return host.used_memory() + torch.mps.driver_allocated_memory()

    def free_memory(self) -> int:
        """The GPU shares the machine's memory, but Metal lets it have only a part."""
        return min(super().free_memory(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())

    def peak_memory(self) -> int:
        """MPS keeps no peak, so this is the most seen before any step."""
        return max(self._peak, self.used_memory())

    def reset_peak_memory(self) -> None:
        self._peak = 0

    def release_cached_memory(self) -> None:
        torch.mps.empty_cache()
        self._cleared_at = self._overhead()

    def _overhead(self) -> int:
        return self.used_memory() - torch.mps.current_allocated_memory()

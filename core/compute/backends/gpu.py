"""NVIDIA's GPUs and Apple's."""

from dataclasses import replace

import torch
from torch import Tensor

from mmtool.core.compute.backends.base import Backend, Limits


class CudaBackend(Backend):
    limits = Limits(
        decode_batch=256, generate_batch=32, prefill_tokens=4096, prefetch=64, tiles=16, calibration_tokens=16384
    )
    uses_host_memory = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # cuDNN's attention builds a plan for every new shape, and each decoding step has a new length.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def float_precision(self, *, prefers_bfloat16: bool) -> str:
        return "bfloat16" if torch.cuda.get_device_capability(self.device) >= (8, 0) else "float16"

    def send(self, tensor: Tensor) -> Tensor:
        """Through pinned memory, so that the host does not wait for the copy."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if tensor.is_cpu else tensor.to(self.device)

    def used_memory(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - self.used_memory()
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()


class MpsBackend(Backend):
    limits = replace(CudaBackend.limits, calibration_tokens=4096)

    def float_precision(self, *, prefers_bfloat16: bool) -> str:
        return "float16"

"""What a back end supplies, with plain torch as the default for each part."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.coding import CodedLayer
from mmtool.core.compute.backends.ops import Heads, Ops

STREAMED = "streamed"
"""The float32 kernel set that reads each weight from its file when it is used."""


@dataclass(frozen=True)
class Limits:
    """Sizes past which the device gets no faster. Memory may lower them."""

    decode_batch: int
    """The most sequences in one decoding step."""
    generate_batch: int
    """The batch limit for a family that only has `generate`, where a batch waits for its longest answer."""
    prefill_tokens: int
    prefetch: int
    """The most decoded items that wait for the model."""
    tiles: int
    calibration_tokens: int
    views: int
    """The most images in one pass of an encoder."""


class Backend(ABC):
    limits: Limits
    vision_workers = 1
    """How many views `map_views` processes in parallel."""
    batches_views = True
    """Whether a vision tower gains from taking several views in one pass."""
    uses_host_memory = True
    """Whether the device uses the process's RAM, so that decoded images and mapped files count against it."""
    uses_host_cores = False
    """Whether the model runs on the same cores that read and decode the inputs."""
    is_launch_bound = True
    """Whether launch overhead exceeds the arithmetic, so that padding pays where it saves calls or new shapes."""
    zeros_are_lazy = False
    """Whether `zeros` takes memory only where it is written."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def float_precision(self, *, prefers_bfloat16: bool) -> str:
        """The floating-point type that `--precision auto` means here."""

    def reduced_precisions(self) -> list[str]:
        """The precisions, fastest first, that `auto` may choose for a checkpoint that is accurate in them."""
        return []

    def wide_range_precision(self) -> str:
        """The precision to use for a model that overflows float16."""
        return "float32"

    def int8_kernels(self, wanted: str | None = None) -> str | None:
        """The name of the int8 kernel set to use: `wanted`, or else the best. None if it cannot run here."""
        return None

    def packs(self, dtype: torch.dtype) -> bool:
        """Whether a linear layer keeps a prepacked copy of weights of this type."""
        return False

    def ops(self, precision: str, kernels: str | None = None) -> Ops:
        return Ops(getattr(torch, precision))

    def map_views(self, work: Callable[[Tensor], Tensor], views: Tensor) -> Tensor:
        """Apply a network to a batch whose entries are independent."""
        return work(views)

    def attend_in_codes(self, mixed: Tensor, heads: Heads, layer: CodedLayer, columns: Tensor) -> Tensor | None:
        """As `Ops.attend_in_cache`, for a quantized cache. None where there is no kernel for it."""
        return None

    def bucket(self, size: int) -> int:
        """The padded size of a decoding step's rows or positions: 1, 2, 3, 4, 6, 8, 12 and so on."""
        step = 1 << max(0, size.bit_length() - 2) if self.is_launch_bound else 1
        return -(-size // step) * step

    def send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Allocate a KV cache, most of which may never be written, with the type and the device of `like`."""
        return like.new_zeros(shape)

    def discard(self, part: Tensor) -> None:  # noqa: B027
        """Release a contiguous part of a tensor made by `zeros`. Its values may become zeros again."""

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def used_memory(self) -> int:
        return host.used_memory()

    def free_memory(self) -> int:
        return host.free_memory()

    def peak_memory(self) -> int:
        return host.peak_memory()

    def reset_peak_memory(self) -> None:
        host.reset_peak_memory()

    def release_cached_memory(self) -> None:
        host.release_freed_memory()

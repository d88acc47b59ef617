"""The memory model shared by `profile` and by `--batch-size auto` in every command."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import MmtoolError

if TYPE_CHECKING:
    from mmtool.core.compute.backends.base import Backend

log = logging.getLogger(__name__)

MIB = 1 << 20
SLACK = 112 * MIB
"""Allowance for kernels loaded on first use, the table's buffers, and memory that the allocator keeps."""


def size_text(size: float) -> str:
    unit, name = next(pair for pair in [(1 << 30, "GiB"), (MIB, "MiB"), (1 << 10, "KiB"), (0, "B")] if size >= pair[0])
    return f"{size / unit:.{2 if name == 'GiB' else 1}f} {name}" if unit else f"{size:.0f} B"


def layer_working_bytes(positions: int, width: int, mlp: int, itemsize: int) -> int:
    """The peak working memory of one transformer layer, with fused attention."""
    return positions * (8 * width + 4 * mlp) * itemsize


@dataclass(frozen=True)
class DeviceShare:
    """One device's part of a model that is split by layers."""

    device: str
    layers: range
    weights: int


@dataclass(frozen=True)
class WeightBytes:
    """What a model's weights take on the device, or on the fullest of several."""

    resident: int = 0
    loading: int = 0
    """Peak bytes on the device while the weights are read and converted."""


@dataclass(frozen=True)
class MemoryModel:
    fixed: int
    per_item: int
    per_admitted: int = 0
    """Extra bytes for each of the `group` items that enter the batch together."""
    group: int = 1

    def peak(self, batch: int) -> int:
        return self.fixed + self.per_item * batch + self.per_admitted * min(batch, self.group)

    def largest_batch(self, budget: int, max_batch: int) -> int:
        """0 if not even one item fits."""
        return next((batch for batch in range(max_batch, 0, -1) if self.peak(batch) <= budget), 0)


@dataclass(frozen=True)
class Budget:
    total: int
    used: int
    """Bytes that the process held when the budget was made. They count towards the total."""
    is_given: bool

    @classmethod
    def of(cls, hardware: Hardware, backend: Backend) -> Budget:
        used = backend.used_memory()
        available = used + backend.free_memory()
        return cls(min(hardware.memory or available, available), used, (hardware.memory or available + 1) <= available)

    def __str__(self) -> str:
        return f"{'--memory is' if self.is_given else 'this machine has room for'} {size_text(self.total)}"

    def check_weights(self, weights: WeightBytes, remedy: str) -> None:
        if (needed := self.to_load(weights)) > self.total:
            raise self._refusal(f"Loading the model needs {size_text(needed)}", remedy)

    def to_load(self, weights: WeightBytes) -> int:
        """The loading peak counts only against --memory, because much of it is reclaimable."""
        return self.used + max(weights.resident, weights.loading if self.is_given else 0)

    def batch(self, model: MemoryModel, asked: int | None, max_batch: int, remedy: str) -> int:
        """The size that was `asked` for, or else the largest up to `max_batch` that fits."""
        fitting = model.largest_batch(self.total, asked or max_batch)
        if fitting == 0:
            raise self._refusal(f"One item needs {size_text(model.peak(1))}", remedy)
        if asked and fitting < asked:
            problem = f"--batch-size {asked} can need {size_text(model.peak(asked))}"
            if self.is_given:
                raise self._refusal(problem, f"--batch-size {fitting}")
            log.warning("%s, and %s.", problem, self)
        return asked or fitting

    def _refusal(self, problem: str, remedy: str) -> MmtoolError:
        return MmtoolError(f"{problem}, and {self}.\nGive it more memory, or use {remedy}.")

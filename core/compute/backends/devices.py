"""From `--device` to a back end. torch is imported only when a device is opened."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmtool.core.compute.threads import usable_cores
from mmtool.core.errors import UsageError, require

if TYPE_CHECKING:
    import torch

    from mmtool.core.compute.backends.base import Backend

REMOTE_GPU_PRECISION = "bfloat16"
"""What `--precision auto` means on a GPU that cannot be asked: a cluster's, or one that is only estimated for."""
MAX_CORES_PER_MODEL = 8
"""On a cluster. More cores run faster as several models."""


def check_device_name(name: str) -> None:
    require(
        re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name),
        f"--device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.",
    )


def is_absent_gpu(name: str) -> bool:
    import torch

    return name.startswith("cuda") and not torch.cuda.is_available()


def find_device(name: str) -> torch.device:
    """This also holds torch to the cores that the process may use."""
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices. Use --device auto.")
    require(device.type != "mps" or torch.backends.mps.is_available(), "--device mps is not available here.")
    if torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
    return device


def backend_for(device: torch.device) -> Backend:
    from mmtool.core.compute.backends.cpu import CpuBackend
    from mmtool.core.compute.backends.gpu import CudaBackend, MpsBackend

    kinds: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend, "mps": MpsBackend}
    return kinds[device.type](device)


@dataclass(frozen=True)
class Placement:
    """Where a cluster runs the replicas of a model."""

    nodes: list[str]
    replicas: int
    cores: int
    gpus: int
    """Both for each replica."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


def place_replicas(device: str, nodes: Mapping[str, Mapping[str, float]]) -> Placement:
    """A replica to each GPU, or else to each group of cores. `nodes` gives each one's `CPU` and `GPU` counts."""
    gpus = {name: int(own["GPU"]) for name, own in nodes.items() if own.get("GPU", 0) >= 1}
    if gpus and device != "cpu":
        cores = min(int(nodes[name].get("CPU", 0)) // count for name, count in gpus.items())
        return Placement(list(gpus), sum(gpus.values()), min(cores, MAX_CORES_PER_MODEL), 1)
    cpus = {name: int(own["CPU"]) for name, own in nodes.items() if own.get("CPU", 0) >= 1}
    require(cpus and device in ("auto", "cpu"), f"The cluster has no node for --device {device}.")
    cores = min(MAX_CORES_PER_MODEL, *cpus.values())
    return Placement(list(cpus), sum(count // cores for count in cpus.values()), cores, 0)

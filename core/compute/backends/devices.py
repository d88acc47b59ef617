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

_BEFORE_AMPERE = re.compile(r"accelerator_type:(K80|M60|P4|P40|P100|V100|T4|.*(GTX|RTX-?20|TITAN).*)")
"""Matches GPUs older than Ampere, as Ray names them among a node's resources."""
MAX_CORES_PER_MODEL = 8
"""The limit on a cluster. Beyond it, the cores are faster when split among several replicas."""


def check_device_name(name: str) -> None:
    require(
        re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3}(,(cuda:)?\d{1,3})*)?", name),
        f"--device must be auto, cpu, mps, cuda, cuda:N or a list such as cuda:0,1, not {name!r}.",
    )
    require(len(set(device_names(name))) == len(device_names(name)), f"--device {name} names a device twice.")


def device_names(name: str) -> list[str]:
    return [f"cuda:{int(number)}" for number in re.findall(r"\d+", name)] or [name]


def is_cpu(name: str) -> bool:
    return name == "cpu"


def is_absent_gpu(name: str) -> bool:
    import torch

    indexes = (torch.device(device_name).index or 0 for device_name in device_names(name))
    return name.startswith("cuda") and max(indexes) >= torch.cuda.device_count()


def find_devices(name: str) -> list[torch.device]:
    return [_find_device(device_name) for device_name in device_names(name)]


def _find_device(name: str) -> torch.device:
    """Resolve a device name. Also limits torch's threads to the cores that the process may use."""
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


def backend_for(device: torch.device, *others: torch.device) -> Backend:
    from mmtool.core.compute.backends.cpu import CpuBackend
    from mmtool.core.compute.backends.gpu import CudaBackend, MpsBackend

    if device.type == "cuda":
        return CudaBackend(device, *others)
    return MpsBackend(device) if device.type == "mps" else CpuBackend(device)


@dataclass(frozen=True)
class Placement:
    """Where a cluster runs the replicas of a model."""

    nodes: list[str]
    replicas: int
    cores: int
    gpus: int
    """`cores` and `gpus` are per replica."""
    has_bfloat16: bool = True

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


def place_replicas(device: str, nodes: Mapping[str, Mapping[str, float]]) -> Placement:
    """One replica per GPU, or else per group of cores. `nodes` gives each node's `CPU` and `GPU` counts."""
    require("," not in device, "--ray gives each GPU a model of its own, so --device cannot list several.")
    gpus = {name: int(resources["GPU"]) for name, resources in nodes.items() if resources.get("GPU", 0) >= 1}
    if gpus and device != "cpu":
        cores = min(int(nodes[name].get("CPU", 0)) // count for name, count in gpus.items())
        is_old = any(_BEFORE_AMPERE.fullmatch(resource) for name in gpus for resource in nodes[name])
        return Placement(list(gpus), sum(gpus.values()), min(cores, MAX_CORES_PER_MODEL), 1, not is_old)
    cpus = {name: int(resources["CPU"]) for name, resources in nodes.items() if resources.get("CPU", 0) >= 1}
    require(cpus and device in ("auto", "cpu"), f"The cluster has no node for --device {device}.")
    cores = min(MAX_CORES_PER_MODEL, *cpus.values())
    return Placement(list(cpus), sum(count // cores for count in cpus.values()), cores, 0)

"""Choosing the device and the number format, and finding what the machine really offers."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from mmtool.core.errors import UsageError, require

if TYPE_CHECKING:
    import torch

    from mmtool.core.registry.registry import Family

log = logging.getLogger(__name__)

PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Runtime:
    device: "torch.device"
    precision: str

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = torch.float32 if self.precision == "int8" else getattr(torch, self.precision)
        return dtype

    def send(self, tensor: "torch.Tensor") -> "torch.Tensor":
        """To the device. On CUDA the copy goes through pinned memory, and the host does not wait for it."""
        if self.device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


@dataclass(frozen=True)
class Hardware:
    """The user's wishes, checked without importing torch."""

    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    memory: int | None = None
    on_remote_gpus: bool = False
    """Whether the model runs on a cluster's GPUs, which this machine cannot ask."""

    @classmethod
    def parse(cls, device: str, precision: str, batch_size: int | str, memory: int | str | None) -> "Hardware":
        require(
            re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device),
            f"--device must be auto, cpu, mps, cuda or cuda:N, not {device!r}.",
        )
        require(precision in PRECISIONS, f"--precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
        require(
            re.fullmatch(r"auto|0*[1-9][0-9]*", str(batch_size)),
            f"--batch-size must be auto or a whole number from 1, not {batch_size!r}.",
        )
        batch = None if batch_size == "auto" else int(batch_size)
        return cls(device, precision, batch, None if memory is None else _parse_bytes(str(memory)))

    def settle_precision(
        self, stored: str | None, model: str = "", find_family: Callable[[], "type[Family]"] | None = None
    ) -> str:
        """`auto` keeps the precision of an output that is being resumed, without importing torch."""
        wanted = stored or "auto" if self.precision == "auto" else self.precision
        if wanted == stored or wanted not in ("auto", "int8"):
            return wanted
        from mmtool.core.compute.layers import why_no_int8

        if self.on_remote_gpus:
            require(wanted == "auto", "--precision int8 is for CPUs. Add --device cpu.")
            return "bfloat16"
        device = _find_device(self.device)
        if find_family is None:
            return _fast_precision(device)
        family = find_family()
        if wanted == "auto":
            safe = model in family.int8_measured and why_no_int8(device.type) is None
            return "int8" if safe else _fast_precision(device, for_captions=family.command == "caption")
        if reason := why_no_int8(device.type) if family.offers_int8 else "this model's family does not offer it":
            log.warning("Running in float32, not int8: %s.", reason)
            return "float32"
        return "int8"

    def runtime(self, precision: str) -> Runtime:
        device = _find_device(self.device)
        require(
            precision != "int8" or device.type == "cpu",
            "The output was begun in int8, which is for CPUs. Go on with --device cpu, or use --overwrite.",
        )
        return Runtime(device, precision)


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(ib?|b)?|b)?", text.strip().lower())
    size = 0
    if match:
        size = int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _UNITS.get(match[2], 0))
    require(size >= 1 << 20, f"--memory must be a size such as 8GiB or 500MB, not {text!r}.")
    return size


def _find_device(name: str) -> "torch.device":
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


def _fast_precision(device: "torch.device", *, for_captions: bool = False) -> str:
    import torch

    from mmtool.core.compute.layers import time_against_float32

    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    if device.type == "mps":
        return "float16"
    # A virtual machine can list an instruction set and still withhold it, so the flag is confirmed by timing.
    flags = ("amx_bf16", "avx512_bf16") if for_captions else ("amx_bf16",)
    listed = any(map(torch.cpu.get_capabilities().get, flags))
    return "bfloat16" if listed and time_against_float32(torch.bfloat16) < 0.75 else "float32"


@contextmanager
def helper_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool in whose threads torch stays on one core.

    Otherwise each starts an OpenMP team of its own. With more team threads than cores, OpenMP stops spinning between
    operations, and the model's many small ones slow down by a third.
    """
    import torch

    def stay_on_one_core() -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(1)

    own = torch.get_num_threads()
    pool = ThreadPoolExecutor(count, "mmtool-decode", stay_on_one_core)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(own)  # the last call also sets what new threads start with


@cache
def usable_cores() -> int:
    """Cores that this process may use, after CPU affinity and container quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [text.split() for text in _cgroup("", "cpu.max")]
    quotas += map(list, zip(_cgroup("cpu", "cpu.cfs_quota_us"), _cgroup("cpu", "cpu.cfs_period_us"), strict=False))
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def free_memory(device: "torch.device") -> int:
    """Bytes that can still be taken on the device, container limits included."""
    if device.type == "cuda":
        import torch

        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [psutil.virtual_memory().available]
    for controller, limit_file, used in ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"):
        for limit, stats in zip(_cgroup(controller, limit_file), _cgroup(controller, "memory.stat"), strict=False):
            if limit.isdigit():  # the page cache counts towards the limit too, but gives way
                free.append(int(limit) - int(dict(map(str.split, stats.splitlines())).get(used, 0)))
    return max(0, min(free))


def _cgroup(controller: str, name: str, root: Path = Path("/")) -> Iterator[str]:
    """The file in this process's control group and in each parent. Version 2 has no controller name."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            for folder in (Path(group), *Path(group).parents):
                path = root / "sys/fs/cgroup" / controller / folder.relative_to("/") / name
                if path.is_file():
                    yield path.read_text().strip()

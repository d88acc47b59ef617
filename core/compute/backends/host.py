"""The memory of this process and of the machine, container limits included."""

import ctypes
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from mmtool.core.storage import fs

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse tensors' pages instead of mapping fresh ones for each, at the cost of up to 256 MiB."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def release_freed_memory() -> None:
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def used_memory() -> int:
    release_freed_memory()
    return psutil.Process().memory_info().rss


def free_memory() -> int:
    free = [psutil.virtual_memory().available]
    for controller, limit_file, used in ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"):
        for limit, stats in zip(_cgroup(controller, limit_file), _cgroup(controller, "memory.stat"), strict=False):
            if limit.isdigit():  # the page cache counts towards the limit too, but gives way
                free.append(int(limit) - int(dict(map(str.split, stats.splitlines())).get(used, 0)))
    return max(0, min(free))


def peak_memory() -> int:
    with suppress(OSError):
        lines = fs.read_bytes("/proc/self/status").splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(b"VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory() -> None:
    """Only Linux can forget a process's peak. Elsewhere sizes are run in rising order, which comes to the same."""
    release_freed_memory()
    with suppress(OSError):
        fs.write_bytes("/proc/self/clear_refs", b"5")


def _cgroup(controller: str, name: str) -> Iterator[str]:
    """The file in this process's control group and in each parent. Version 2 has no controller name."""
    try:
        lines = fs.read_bytes("/proc/self/cgroup").decode().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            for folder in (Path(group), *Path(group).parents):
                path = Path("/sys/fs/cgroup", controller, folder.relative_to("/"), name)
                if fs.is_file(path):
                    yield fs.read_bytes(path).decode().strip()

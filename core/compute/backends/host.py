"""The memory of this process and of the machine, container limits included."""

import ctypes
import math
import mmap
import resource
import sys
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mmtool.core.storage import fs

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = 1, -1, -3, -8
_mapped: MutableMapping[Tensor, int] = WeakTensorKeyDictionary()
"""The address of each tensor that is a view of a file."""


def keep_freed_memory() -> None:
    """Have glibc reuse tensors' pages instead of mapping fresh ones for each, at the cost of up to 256 MiB."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        # Aligning a tensor leaves small chunks beside it. In fastbins they never merge, so no tensor fits its hole.
        ctypes.CDLL(None).mallopt(_M_MXFAST, 0)


def return_freed_memory() -> None:
    """Have glibc mmap each large tensor separately. Slower, but heap fragmentation then adds nothing to a peak."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def share_freed_memory() -> None:
    """Have glibc start no more malloc arenas. Each keeps its peak memory, which other threads cannot use."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def zero_pages(shape: Sequence[int], dtype: torch.dtype, *, dense: bool = False) -> Tensor:
    """Zeros that take no memory until written. Set `dense` if all of it will be written, to get huge pages."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has these flags
        pages.madvise(mmap.MADV_HUGEPAGE if dense else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


def note_mapped(tensors: Iterable[Tensor]) -> None:
    """Record which of these unmodified tensors are views of a mapped file, for `release_pages`."""
    with suppress(OSError):
        lines = [line for line in fs.read_bytes("/proc/self/maps").splitlines() if line.split()[4] != b"0"]
        spans = [range(*(int(end, 16) for end in line.split()[0].split(b"-"))) for line in lines if _is_weights(line)]
        for tensor in tensors:
            start = tensor.data_ptr()
            if tensor.is_cpu and any(start in span and start + tensor.nbytes - 1 in span for span in spans):
                _mapped[tensor] = start


def _is_weights(mapping: bytes) -> bool:
    """Skip shared libraries, which account for thousands of mappings."""
    return b".so" not in mapping.rpartition(b"/")[2]


def release_pages(tensor: Tensor) -> None:
    """Take a mapped tensor out of the process's resident memory. It is read from its file again if it is used.

    An in-place change to the tensor would be lost, so replace a weight with a new tensor instead.
    """
    if _mapped.get(tensor) == tensor.data_ptr():
        drop_pages(tensor)


def drop_pages(tensor: Tensor) -> None:
    """Give the system back every page that lies wholly within a contiguous tensor."""
    start, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    size = ctypes.c_size_t(max(0, end - start) * mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start * mmap.PAGESIZE), size, mmap.MADV_DONTNEED)


def used_memory() -> int:
    release_freed_memory()
    return psutil.Process().memory_info().rss


def free_memory() -> int:
    free = [psutil.virtual_memory().available]
    for controller, limit_file, used_key in (
        ("", "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),
    ):
        for limit, stats in zip(_cgroup(controller, limit_file), _cgroup(controller, "memory.stat"), strict=False):
            if limit.isdigit():  # the page cache counts towards the limit too, but is reclaimable
                free.append(int(limit) - int(dict(map(str.split, stats.splitlines())).get(used_key, 0)))
    return max(0, min(free))


def peak_memory() -> int:
    with suppress(OSError):
        lines = fs.read_bytes("/proc/self/status").splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(b"VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory() -> None:
    """Only Linux can reset a process's peak. Elsewhere sizes are run in rising order, which has the same effect."""
    release_freed_memory()
    with suppress(OSError):
        fs.write_bytes("/proc/self/clear_refs", b"5")


def _cgroup(controller: str, name: str) -> Iterator[str]:
    """The file's text in this process's cgroup and in each parent. For cgroup v2, `controller` is empty."""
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

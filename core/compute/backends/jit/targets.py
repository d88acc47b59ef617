"""The instruction sets that the kernels are compiled for, and which of them this CPU has."""

import ctypes
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    name: str
    """The kernel set, which a table records. Targets with one name give the same bits."""
    llvm_cpu: str
    llvm_features: str
    dot: str
    """The instruction for int8 products."""
    lanes: int
    """32-bit values in a register."""
    tile_rows: int
    tile_vectors: int
    """A product's register tile is `tile_rows` rows by `tile_vectors` registers of outputs."""

    @property
    def panel(self) -> int:
        """The number of outputs in a tile."""
        return self.lanes * self.tile_vectors

    @property
    def is_arm(self) -> bool:
        return self.dot in ("sdot", "usdot")

    @property
    def saturates(self) -> bool:
        """Whether two neighbouring int8 products are added in 16 bits."""
        return self.dot == "vpmaddubsw"

    @property
    def zero_code(self) -> int:
        """The code of an input of 0. Only `sdot` takes signed inputs."""
        return 0 if self.dot == "sdot" else 128


_WHOLE_DPWSSD = "+fast-dpwssd"
"""Without it LLVM splits `vpdpwssd` in two, which makes attention a sixth slower."""
AVX2 = Target("AVX2", "haswell", "", "vpmaddubsw", lanes=8, tile_rows=4, tile_vectors=2)
AVX_VNNI = Target("AVX-VNNI", "haswell", f"+avxvnni,{_WHOLE_DPWSSD}", "vpdpbusd", lanes=8, tile_rows=6, tile_vectors=2)
AVX512 = Target("AVX-512", "skylake-avx512", "", "vpmaddubsw", lanes=16, tile_rows=5, tile_vectors=4)
AVX512_VNNI = Target("AVX-512 VNNI", "cascadelake", _WHOLE_DPWSSD, "vpdpbusd", lanes=16, tile_rows=6, tile_vectors=4)
NEON = Target("NEON", "neoverse-n1", "", "sdot", lanes=4, tile_rows=5, tile_vectors=4)
NEON_I8MM = replace(NEON, llvm_features="+i8mm", dot="usdot")


@cache
def supported_targets() -> tuple[Target, ...]:
    """The targets that this CPU can run, best first. `ATEN_CPU_CAPABILITY` caps them as it caps torch's kernels."""
    flags, cap = torch.cpu.get_capabilities(), os.environ.get("ATEN_CPU_CAPABILITY")
    if cap == "default" or openmp_parallel() is None:
        return ()
    level = torch.backends.cpu.get_cpu_capability()
    runs = {
        AVX512_VNNI: level == "AVX512" and flags.get("avx512_vnni"),
        AVX_VNNI: flags.get("avx_vnni") and cap != "avx2",
        AVX512: level == "AVX512",
        AVX2: level in ("AVX2", "AVX512"),
        NEON_I8MM: flags.get("dot") and flags.get("i8mm"),
        NEON: flags.get("dot"),
    }
    return tuple(target for target, can_run in runs.items() if can_run)


@cache
def openmp_parallel() -> Any:
    """The entry point for `#pragma omp parallel` in torch's own OpenMP, if any. Another pool would compete with it."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # on ARM, it is no global symbol
    if function:
        function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return function

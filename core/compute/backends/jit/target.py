"""The instruction sets that the kernels are written for."""

import ctypes
from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Target:
    name: str
    llvm_cpu: str
    lanes: int
    """32-bit values in a register."""
    tile_rows: int
    tile_vectors: int
    """A product's register tile is `tile_rows` rows by `tile_vectors` registers of outputs."""
    has_vnni: bool

    @property
    def panel(self) -> int:
        """The number of outputs in a tile."""
        return self.lanes * self.tile_vectors


AVX2 = Target("AVX2", "haswell", lanes=8, tile_rows=4, tile_vectors=2, has_vnni=False)
AVX512 = Target("AVX-512", "skylake-avx512", lanes=16, tile_rows=5, tile_vectors=4, has_vnni=False)
VNNI = Target("AVX-512 VNNI", "cascadelake", lanes=16, tile_rows=6, tile_vectors=4, has_vnni=True)


@cache
def supported_targets() -> tuple[Target, ...]:
    """The targets that this CPU can run, best first. `ATEN_CPU_CAPABILITY` caps them as it caps torch's kernels."""
    flags, allowed = torch.cpu.get_capabilities(), torch.backends.cpu.get_cpu_capability()
    if allowed not in ("AVX2", "AVX512") or not hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        return ()
    if allowed == "AVX2":
        return (AVX2,)
    return (VNNI, AVX512, AVX2) if flags.get("avx512_vnni") else (AVX512, AVX2)

"""Common NVIDIA cards, for sizing a job on one that is not here."""

import re
from typing import NamedTuple

from mmtool.core.errors import UsageError


class Gpu(NamedTuple):
    name: str
    gib: float
    """What CUDA reports as its total, which is less than the figure on the box."""
    capability: float

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 8

    @property
    def cache_formats(self) -> tuple[str, ...]:
        """The quantized caches that vLLM has a kernel for."""
        return ("fp8", "int8", "int4", "nvfp4") if self.capability >= 8 else ("int8", "int4")


GPUS = (
    Gpu("T4", 14.6, 7.5),
    Gpu("L4", 22.0, 8.9),
    Gpu("A10", 22.0, 8.6),
    Gpu("RTX3090", 23.6, 8.6),
    Gpu("RTX4090", 23.5, 8.9),
    Gpu("RTX5090", 31.4, 12.0),
    Gpu("A100-40GB", 39.4, 8.0),
    Gpu("L40S", 44.4, 8.9),
    Gpu("A6000", 47.4, 8.6),
    Gpu("A100", 79.2, 8.0),
    Gpu("H100", 79.2, 9.0),
    Gpu("H20", 95.0, 9.0),
    Gpu("RTXPRO6000", 95.0, 12.0),
    Gpu("H200", 139.8, 9.0),
    Gpu("B200", 178.3, 10.0),
)


def gpu_named(name: str) -> Gpu:
    """`NVIDIA A100 80GB`, `A10G` and `4090` are understood too."""

    def plain(text: str) -> str:
        return re.sub(r"NVIDIA|GEFORCE|TESLA|RTX|SXM\d?|PCIE|80GB?|(?<=A10)G|(?<=40)GB?|[\W_]", "", text.upper())

    for gpu in GPUS:
        if plain(gpu.name) == plain(name):
            return gpu
    names = ", ".join(gpu.name for gpu in GPUS)
    raise UsageError(f"--gpu takes one of {names}. For another card, give --estimate --device cuda --memory SIZE.")

"""The flags that say what to run on: `--device`, `--precision`, `--batch-size` and `--memory`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmtool.core.compute.backends.devices import check_device_name, find_devices
from mmtool.core.errors import require
from mmtool.core.flags.common import HardwareFlags

if TYPE_CHECKING:
    from mmtool.core.compute.runtime import Runtime

PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Hardware:
    """What the user asked for, checked without importing torch."""

    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    memory: int | None = None
    on_remote_gpus: bool = False
    """Whether the model is for GPUs that this machine cannot ask."""
    remote_bfloat16: bool = True
    """Whether all of those compute in bfloat16."""

    @classmethod
    def parse(cls, flags: HardwareFlags) -> Hardware:
        device, precision, batch_size, memory = flags.device, flags.precision, flags.batch_size, flags.memory
        check_device_name(device)
        require(precision in PRECISIONS, f"--precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
        require(
            re.fullmatch(r"auto|0*[1-9][0-9]*", str(batch_size)),
            f"--batch-size must be auto or a whole number from 1, not {batch_size!r}.",
        )
        batch = None if batch_size == "auto" else int(batch_size)
        return cls(device, precision, batch, None if memory is None else _parse_bytes(str(memory)))

    def runtime(self, precision: str, kernels: str | None = None) -> Runtime:
        from mmtool.core.compute.runtime import Runtime

        first, *others = find_devices(self.device)
        runtime = Runtime(first, precision, tuple(others), kernels)
        require(
            precision != "int8" or runtime.backend.int8_kernels(kernels),
            f"The output was begun in int8, on the {kernels or 'x86'} kernels, which {runtime.device_names} here "
            "cannot run.\nGo on with --device cpu on a machine that can, or write the rest to another output.",
        )
        return runtime


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(ib?|b)?|b)?", text.strip().lower())
    size = 0
    if match:
        size = int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _UNITS.get(match[2], 0))
    require(size >= 1 << 20, f"--memory must be a size such as 8GiB or 500MB, not {text!r}.")
    return size

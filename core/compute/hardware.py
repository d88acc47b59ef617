"""What to run on: `--device`, `--precision`, `--batch-size` and `--memory`, and what `auto` comes to."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from mmtool.core.compute.backends.devices import backend_for, check_device_name, find_devices
from mmtool.core.errors import require
from mmtool.core.flags.common import HardwareFlags

if TYPE_CHECKING:
    from mmtool.core.compute.runtime import Runtime

PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}

log = logging.getLogger(__name__)

_OVERFLOWING = ("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "glm4", "plamo2")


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
    proof: Literal["always", "if it fits", "never"] = "always"
    """When `auto` measures a new checkpoint in a reduced precision. `profile` assumes a pass where it does not."""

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
            f"The output was begun in int8, on the {kernels or 'x86'} kernels, which this {first.type.upper()} "
            "cannot run.\nGo on with --device cpu on a machine that has them, or write the rest to another output.",
        )
        return runtime


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(ib?|b)?|b)?", text.strip().lower())
    size = 0
    if match:
        size = int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _UNITS.get(match[2], 0))
    require(size >= 1 << 20, f"--memory must be a size such as 8GiB or 500MB, not {text!r}.")
    return size


@dataclass(frozen=True)
class PrecisionTraits:
    """Which precisions a model supports and prefers."""

    offers_int8: bool = False
    prefers_bfloat16: bool = False
    overflows_float16: bool = False
    is_stored_in_bfloat16: bool = False
    """Such a model may overflow float16, so `auto` never takes that."""
    passes_proof: Callable[[str], bool] = lambda _: False
    """Whether the checkpoint is accurate in a reduced precision. The first call for each may take a while."""

    @classmethod
    def of(cls, config: Mapping[str, Any], **of_family: Any) -> PrecisionTraits:
        dtypes = {part.get(name) for part in _parts(config) for name in ("dtype", "torch_dtype")}
        return cls(overflows_float16=overflows_float16(config), is_stored_in_bfloat16="bfloat16" in dtypes, **of_family)


def overflows_float16(config: Mapping[str, Any]) -> bool:
    """Whether the model's activations are known to pass float16's largest number."""
    return any(part.get("model_type") in _OVERFLOWING for part in _parts(config))


def _parts(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]


def resolve_precision(
    hardware: Hardware, stored: str | None, traits_of_model: Callable[[], PrecisionTraits] = PrecisionTraits
) -> str:
    """`auto` keeps the precision of an output that is being resumed, without importing torch or finding the family.

    The size of the job and of its batches never counts, so an item's result does not depend on them.
    """
    wanted = stored or "auto" if hardware.precision == "auto" else hardware.precision
    if wanted == stored or wanted in ("float32", "bfloat16"):
        return wanted
    traits = traits_of_model()
    chosen = wanted if wanted == "float16" else _on_the_device(hardware, wanted, traits)
    if chosen != "float16" or not (traits.overflows_float16 or (wanted == "auto" and traits.is_stored_in_bfloat16)):
        return chosen
    if hardware.on_remote_gpus:
        safe = "bfloat16" if hardware.remote_bfloat16 else "float32"
    else:
        safe = backend_for(*find_devices(hardware.device)).wide_range_precision()
    if wanted == "float16":
        log.warning("Running in %s, not float16, in which this model overflows.", safe)
    return safe


def resolve_kernels(hardware: Hardware, precision: str, stored: Mapping[str, Any]) -> str | None:
    """The kernel set for int8. A resumed output keeps its stored set, even if a faster one is available."""
    if precision != "int8":
        return None
    if stored.get("precision") == "int8":
        return stored.get("kernels")
    return backend_for(*find_devices(hardware.device)).int8_kernels()


def _on_the_device(hardware: Hardware, wanted: str, traits: PrecisionTraits) -> str:
    """Resolve `auto` or `int8` to a precision that the device and the model support."""
    if hardware.on_remote_gpus:
        require(wanted == "auto", "--precision int8 is for CPUs. Add --device cpu.")
        return "bfloat16" if hardware.remote_bfloat16 else "float16"
    backend = backend_for(*find_devices(hardware.device))
    if wanted == "auto":
        candidates = backend.reduced_precisions() if traits.offers_int8 else []
        for precision in candidates:
            if (precision == "bfloat16" and traits.prefers_bfloat16) or traits.passes_proof(precision):
                return precision
        return "float32" if candidates else backend.float_precision(prefers_bfloat16=traits.prefers_bfloat16)
    if traits.offers_int8 and backend.int8_kernels():
        return "int8"
    reason = "it needs a CPU with AVX2 or ARM's sdot" if traits.offers_int8 else "this model's family does not offer it"
    log.warning("Running in float32, not int8: %s.", reason)
    return "float32"

"""Resolving `--precision` for a model on a device."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mmtool.core.compute.backends.devices import backend_for, find_devices
from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import require

log = logging.getLogger(__name__)

_OVERFLOWING = ("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "glm4", "plamo2")


@dataclass(frozen=True)
class PrecisionTraits:
    """Which precisions a model supports and prefers."""

    offers_int8: bool = False
    int8_by_default: bool = False
    prefers_bfloat16: bool = False
    overflows_float16: bool = False


def overflows_float16(config: Mapping[str, Any]) -> bool:
    """Whether the model's activations are known to pass float16's largest number."""
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return any(part.get("model_type") in _OVERFLOWING for part in parts)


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
    if chosen != "float16" or not traits.overflows_float16:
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
        if traits.int8_by_default and backend.int8_kernels():
            return "int8"
        return backend.float_precision(prefers_bfloat16=traits.prefers_bfloat16)
    if traits.offers_int8 and backend.int8_kernels():
        return "int8"
    reason = "it needs an x86 CPU with AVX2" if traits.offers_int8 else "this model's family does not offer it"
    log.warning("Running in float32, not int8: %s.", reason)
    return "float32"

"""What `--precision` comes to, for a model on a device."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from mmtool.core.compute.backends.devices import REMOTE_GPU_PRECISION, backend_for, find_device
from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrecisionTraits:
    """What a model allows."""

    offers_int8: bool = False
    int8_by_default: bool = False
    prefers_bfloat16: bool = False


def resolve_precision(
    hardware: Hardware, stored: str | None, traits_of_model: Callable[[], PrecisionTraits] = PrecisionTraits
) -> str:
    """`auto` keeps the precision of an output that is being resumed, without importing torch or finding the family.

    The size of the job and of its batches never counts, so an item's result does not depend on them.
    """
    wanted = stored or "auto" if hardware.precision == "auto" else hardware.precision
    if wanted == stored or wanted not in ("auto", "int8"):
        return wanted
    if hardware.on_remote_gpus:
        require(wanted == "auto", "--precision int8 is for CPUs. Add --device cpu.")
        return REMOTE_GPU_PRECISION
    backend, traits = backend_for(find_device(hardware.device)), traits_of_model()
    if wanted == "auto":
        if traits.int8_by_default and backend.why_no_int8() is None:
            return "int8"
        return backend.float_precision(prefers_bfloat16=traits.prefers_bfloat16)
    if reason := backend.why_no_int8() if traits.offers_int8 else "this model's family does not offer it":
        log.warning("Running in float32, not int8: %s.", reason)
        return "float32"
    return "int8"

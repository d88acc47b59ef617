"""Choosing a model's precision. `auto` takes a reduced one only by proof: a small KL from float32 on fixed samples.

The two models are loaded one after the other, and float32 reads one layer at a time, so a proof needs no more memory
than the run. Its result is cached by checkpoint and kernel set.
"""

from __future__ import annotations

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic

from mmtool.core.compute.hardware import (
    Hardware,
    PrecisionTraits,
    resolve_kernels,
    resolve_precision,
)
from mmtool.core.compute.memory import MIB, Budget
from mmtool.core.loading.checkpoint import Checkpoint, model_settings
from mmtool.core.registry.family import Family
from mmtool.core.registry.registry import F, registry
from mmtool.core.storage.cache import read_cached, write_cached
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import INT8_KL, Footer

if TYPE_CHECKING:
    from torch import Tensor

    from mmtool.core.compute.runtime import Runtime

log = logging.getLogger(__name__)

FEWEST_BYTES = 4 * MIB
"""A model with smaller weights spends its time outside the matrix products, and would gain nothing."""
_METHOD = "1"
"""Goes up when the samples or the quantization change, so that cached results are measured again."""


@dataclass(frozen=True)
class ResolvedModel(Generic[F]):
    base: type[F]
    """The kind of family that the command needs."""
    checkpoint: Checkpoint
    precision: str
    kernels: str | None = None
    int8_kl: float | None = None
    """What the proof of int8 measured, whether it passed or not."""

    def settings(self) -> dict[str, Any]:
        """For a table's footer."""
        entries = {"precision": self.precision, "kernels": self.kernels, INT8_KL: self.int8_kl}
        return {name: value for name, value in entries.items() if value is not None}

    def announce(self, runtime: Runtime) -> None:
        has_failed = self.precision != "int8" and (self.int8_kl or 0) > (self.family_type.kl_limit or math.inf)
        reason = ", as int8 failed its proof" if has_failed else ""
        log.info("Loading %s (%s on %s%s).", self.checkpoint.name, runtime.precision, runtime.device_names, reason)

    @property
    def family_type(self) -> type[F]:
        return registry.family_for(self.checkpoint, self.base)


def resolve_model(checkpoint: Checkpoint, base: type[F], hardware: Hardware, stored: Footer | None) -> ResolvedModel[F]:
    """A precision that was left on `auto` follows `stored`, the footer of an earlier run with the same model."""
    stored = stored or {}
    divergences: dict[str, float | None] = {"int8": stored.get(INT8_KL)}

    def traits() -> PrecisionTraits:
        family = registry.family_for(checkpoint, base)

        def passes_proof(precision: str) -> bool:
            if family.kl_limit is None:
                return False
            kl = _divergence(family, checkpoint, hardware, precision)
            divergences[precision] = None if kl == math.inf else kl
            return kl is None or kl <= family.kl_limit

        return PrecisionTraits.of(
            checkpoint.config,
            offers_int8=family.offers_int8,
            prefers_bfloat16=family.prefers_bfloat16,
            passes_proof=passes_proof,
        )

    precision = resolve_precision(hardware, stored.get("precision"), traits)
    return ResolvedModel(base, checkpoint, precision, resolve_kernels(hardware, precision, stored), divergences["int8"])


def _divergence(family: type[Family], checkpoint: Checkpoint, hardware: Hardware, precision: str) -> float | None:
    """The KL from float32. Infinite if there is nothing to gain, and None if `hardware.proof` leaves it unmeasured."""
    runtime = hardware.runtime(precision)
    model = model_settings(checkpoint, None)
    key = digest(_METHOD, model["revision"], model.get("config", ""), precision, runtime.backend.int8_kernels() or "")
    if isinstance(kl := read_cached("proofs", key), float):
        return kl
    weights, budget = family.with_defaults(checkpoint).weight_bytes(runtime), Budget.of(hardware, runtime.backend)
    if weights.resident < FEWEST_BYTES:
        return math.inf
    if hardware.proof == "never" or (hardware.proof == "if it fits" and budget.to_load(weights) > budget.total):
        log.info("This assumes that the model is accurate in %s, which its first run will measure.", precision)
        return None
    budget.check_weights(weights, "a smaller model")
    log.info("Measuring %s in %s against float32. This is done once, and may take minutes.", checkpoint.name, precision)
    kl = float(f"{measure_divergence(family, checkpoint, runtime):.2g}")
    if kl < math.inf:
        verdict = "within" if kl <= (family.kl_limit or 0) else "not used, being over"
        log.info(
            "Its %s is %g: %s is %s the limit of %g.", family.divergence_name, kl, precision, verdict, family.kl_limit
        )
    write_cached("proofs", key, kl)
    return kl


def measure_divergence(family: type[Family], checkpoint: Checkpoint, runtime: Runtime) -> float:
    """The mean KL of the predictions in `runtime` from those in float32. Infinite if any is missing or not finite."""
    import torch

    from mmtool.core.compute.backends.base import STREAMED

    if not (tested := _predicted(family, checkpoint, runtime, None)):
        return math.inf
    exact = _predicted(family, checkpoint, replace(runtime, precision="float32", kernels=STREAMED), tested)
    kl = torch.cat([family.divergences(p.float(), q.float()) for p, q in zip(exact, tested, strict=True)]).mean()
    runtime.backend.reset_peak_memory()
    return float(kl.clamp(min=0)) if kl.isfinite() else math.inf


def _predicted(
    family: type[Family], checkpoint: Checkpoint, runtime: Runtime, followed: Sequence[Tensor] | None
) -> list[Tensor]:
    import torch

    model = family.with_defaults(checkpoint)
    model.load(runtime)
    with torch.inference_mode():
        logits = model.predict_samples(followed)
    del model
    gc.collect()
    runtime.backend.release_cached_memory()
    return logits

"""Which caches are worth scoring, and which one to recommend."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmtool.core.compute.backends.coding import VLLM_CACHE_DTYPES
from mmtool.quant.settings import CalibrationSettings
from mmtool.quant.target_model import TargetModel
from mmtool.quant.vllm_caches import VllmCache

Entries = Mapping[str, Any]

_WORTHWHILE = 0.8
"""KL varies by about a fifth between sets of samples, so a smaller gain is noise."""
_WITHIN_REACH = 4
"""More bits for a few layers do not cut a KL by more than this factor."""


def vllm_caches(settings: CalibrationSettings, target: TargetModel) -> list[VllmCache]:
    """fp8 alone is scored without --compare, if it is the chosen format. Latent attention takes no other."""
    if not settings.compare or target.latent_size:
        return [VllmCache("fp8")] if settings.compare or settings.scheme.format == "fp8" else []
    return [VllmCache(name) for name in VLLM_CACHE_DTYPES if name != "nvfp4" or target.head_size % 16 == 0]


def mixtures(caches: Sequence[VllmCache], scores: Mapping[str, Entries], max_kl: float) -> Iterator[VllmCache]:
    """For each cache over the limit: wider keys, and its costliest eighth and quarter of the layers left exact."""
    for cache in (cache for cache in caches if worst_kl(scores[cache.name]) > max_kl):
        yield replace(cache, wide_keys=True)
        errors = sorted(scores[cache.name]["layer_errors"], key=lambda error: -error["share"])
        if worst_kl(scores[cache.name]) < _WITHIN_REACH * max_kl:
            for count in sorted({-(-len(errors) // parts) for parts in (8, 4)} - {len(errors)}):
                yield replace(cache, exact_layers=tuple(sorted(error["layer"] for error in errors[:count])))


def calibration_helps(report: Entries) -> bool:
    return bool(report["kl"] < _WORTHWHILE * report["scale_one"]["kl"])


def worst_kl(entries: Entries) -> float:
    return float(max(entries["kl"], entries.get("kl_joined") or 0))


def smallest_under(caches: Sequence[Entries], max_kl: float) -> Entries:
    """The smallest cache that stays under the limit, on the samples as given and joined. Empty if none does."""
    acceptable = (cache for cache in caches if worst_kl(cache) <= max_kl)
    return min(acceptable, key=lambda cache: (cache["cache_bytes_per_token"], worst_kl(cache)), default={})


def recommendation(report: Entries, max_kl: float) -> dict[str, Any]:
    own = smallest_under(report["comparison"], max_kl)
    chosen = {"max_kl": max_kl, "recommended": own.get("format"), "recommended_scales": own.get("scales")}
    if "vllm" in report:  # an older calibration has not scored those
        chosen["recommended_vllm"] = smallest_under([c for c in report["vllm"] if c["flags"]], max_kl).get("flags")
    return chosen

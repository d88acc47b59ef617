"""What the report says of each scheme: its size, the engines that load it, and which scheme is recommended."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from mmtool.core.compute.backends.coding import FORMATS, code_bytes
from mmtool.quant.settings import Scheme
from mmtool.quant.statistics import LayerStatistics

_WORTHWHILE = 0.8
"""KL varies by about a fifth between sets of samples, so a smaller gain is noise."""


def sizes(scheme: Scheme, layers: Mapping[int, LayerStatistics], angle_bytes: int, length: int) -> dict[str, Any]:
    """The rotated scheme also stores RoPE's angles, and a first token, which counts as 16 bits over `length` tokens."""
    shapes = [value_range.low.shape for statistics in layers.values() for value_range in statistics.ranges]
    kind, values = FORMATS[scheme.format] if scheme.is_rotated else scheme.format, sum(map(math.prod, shapes))
    size = sum(heads * code_bytes(kind, channels) for heads, channels in shapes) + angle_bytes * scheme.is_rotated
    bits = round(8 * size / values + 16 / length, 3) if scheme.is_rotated else scheme.bits
    return {"bits_per_value": bits, "cache_bytes_per_token": size, "cache_bytes_per_token_16_bit": 2 * values}


def compared(scheme: Scheme, entries: Mapping[str, Any], engines: list[str], scales: str) -> dict[str, Any]:
    return {**asdict(scheme), **entries, "engines": engines, "scales": scales}


def calibration_helps(report: Mapping[str, Any]) -> bool:
    return bool(report["kl"] < _WORTHWHILE * report["scale_one"]["kl"])


def worst_kl(entries: Mapping[str, Any]) -> float:
    return float(max(entries["kl"], entries.get("kl_joined") or 0))


def recommendation(report: Mapping[str, Any], max_kl: float) -> dict[str, Any]:
    """The smallest cache that stays under the limit, on the samples as given and joined."""
    acceptable = [entry for entry in report["comparison"] if worst_kl(entry) <= max_kl]
    best: Mapping[str, Any] = min(
        acceptable, key=lambda entry: (entry["cache_bytes_per_token"], worst_kl(entry)), default={}
    )
    return {"max_kl": max_kl, "recommended": best.get("format"), "recommended_scales": best.get("scales")}

"""The settings of a KV cache calibration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import require
from mmtool.core.flags.caption import PromptFlags
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.sources.datasets.rows import Selection
from mmtool.quant.flags import DataFlags

BITS = {"fp8": 8, "int8": 8, "int4": 4}
GRANULARITIES = ("tensor", "head", "channel")
"""The granularities of the static schemes."""
ROTATED = "vector"
"""The granularity of the rotated scheme, which has a scale for each token and head."""


@dataclass(frozen=True)
class Scheme:
    format: str = "fp8"
    granularity: str = "tensor"
    symmetric: bool = True

    def __post_init__(self) -> None:
        require(self.format in BITS, f"--format must be fp8, int8 or int4, not {self.format!r}.")
        if self.format == "fp8":
            require(self.granularity != "channel", "fp8 has a scale per tensor or per head, not per channel.")
            require(self.symmetric, "fp8 is always symmetric.")

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def is_rotated(self) -> bool:
        return self.granularity == ROTATED

    def __str__(self) -> str:
        if self.is_rotated:
            return f"{self.format}, rotated"
        return f"{self.format} per {self.granularity}{'' if self.symmetric else ', asymmetric'}"


@dataclass(frozen=True, kw_only=True)
class DataOptions(DataFlags):
    video: str = "native"

    def __post_init__(self) -> None:
        GenerationOptions(**vars(PromptFlags.within(self)))  # validates the prompt flags
        require(self.samples >= 1 and self.eval_samples >= 1, "--samples and --eval-samples must be at least 1.")
        require(self.seq_len >= 2, "--seq-len must be at least 2.")

    def settings(self) -> dict[str, Any]:
        return self.footer() | {"video": self.video}


def choose_scheme(format: str, granularity: str | None, symmetric: bool | None, engines: Sequence[str]) -> Scheme:
    """Integers get the rotated scheme, unless a flag or an engine asks for a static one."""
    require(granularity in (None, *GRANULARITIES), f"--granularity must be one of {', '.join(GRANULARITIES)}.")
    if format != "fp8" and granularity is None and symmetric is None and "aphrodite" not in engines:
        return Scheme(format, ROTATED)
    finest = "tensor" if format == "fp8" or "aphrodite" in engines else "channel"
    return Scheme(format, granularity or finest, format == "fp8" if symmetric is None else symmetric)


@dataclass(frozen=True)
class CalibrationSettings:
    """The flags of `mmtool calibrate-kv`, parsed and checked."""

    model: ModelChoice
    hardware: Hardware
    scheme: Scheme
    data: DataOptions
    selection: Selection
    sources: tuple[str, ...]
    held_out: tuple[str, ...] | None
    """Empty to hold samples out of `sources`, and None for no evaluation."""
    null: bool
    engines: tuple[str, ...]
    tensor_parallel: int
    compare: bool
    max_kl: float

    @property
    def others(self) -> dict[str, Scheme]:
        """The schemes that are scored beside the chosen one, by their format."""
        usual = {name: choose_scheme(name, None, None, ()) for name in BITS} if self.compare else {}
        return {name: scheme for name, scheme in usual.items() if scheme != self.scheme}

    def __post_init__(self) -> None:
        require(self.held_out is not None or not self.compare, "--compare scores each format, so leave out --no-eval.")
        require(0 < self.max_kl < float("inf"), "--max-kl must be above 0, such as 0.01.")
        in_int8 = self.hardware.precision == "int8"
        require(not in_int8, "Calibration needs the model's own activations, so --precision int8 does not apply.")
        require("," not in self.hardware.device, "calibrate-kv holds one layer at a time. Name one --device.")

"""What the user asks of a calibration."""

from dataclasses import asdict, dataclass
from typing import Any

from mmtool.core.errors import require

DEFAULT_SAMPLES = 128
DEFAULT_SEQ_LEN = 512
DEFAULT_EVAL_SAMPLES = 16
DEFAULT_ANSWER_TOKENS = 48
BITS = {"fp8": 8, "int8": 8, "int4": 4}
GRANULARITIES = ("tensor", "head", "channel")


@dataclass(frozen=True)
class Scheme:
    format: str = "fp8"
    granularity: str = "tensor"
    symmetric: bool = True

    def __post_init__(self) -> None:
        require(self.format in BITS, f"--format must be fp8, int8 or int4, not {self.format!r}.")
        require(self.granularity in GRANULARITIES, f"--granularity must be one of {', '.join(GRANULARITIES)}.")
        if self.format == "fp8":
            require(self.granularity != "channel", "fp8 has a scale per tensor or per head, not per channel.")
            require(self.symmetric, "fp8 is always symmetric.")

    @property
    def bits(self) -> int:
        return BITS[self.format]

    def __str__(self) -> str:
        return f"{self.format} per {self.granularity}{'' if self.symmetric else ', asymmetric'}"


@dataclass(frozen=True)
class DataOptions:
    samples: int
    seq_len: int
    eval_samples: int
    prompt: tuple[str, ...]
    max_new_tokens: int
    detail: str
    frames: int
    text_column: str | None

    def __post_init__(self) -> None:
        require(self.samples >= 1 and self.eval_samples >= 1, "--samples and --eval-samples must be at least 1.")
        require(self.seq_len >= 2, "--seq-len must be at least 2.")

    def settings(self) -> dict[str, Any]:
        return asdict(self) | {"prompt": list(self.prompt)}

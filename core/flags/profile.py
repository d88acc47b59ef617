"""The flags of `mmtool profile`. Which of them apply depends on the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmtool.core.flags.caption import EngineFlags, LocalCaptionFlags
from mmtool.core.flags.common import DEFAULT_CAPTION_MODEL, ListingFlags, Path
from mmtool.core.flags.declaration import Flags, flag
from mmtool.core.flags.segment import MappingFlags

_COUNT = (lambda count: 1 <= count < 1 << 31, "a whole number from 1")


@dataclass(frozen=True, kw_only=True)
class ServingFlags(Flags):
    context: int | None = flag(None, "Deployment", "Tokens in a sequence. Default: up to 4096.", "N", valid=_COUNT)
    concurrency: int | None = flag(None, "Deployment", "Sequences at once. Default: 1.", "N", valid=_COUNT)
    tensor_parallel: int | None = flag(None, "Deployment", "GPUs, each of --memory.", "N", valid=_COUNT)
    kv_cache: Path | None = flag(None, "Deployment", "A calibration; fp8, int8, int4, nvfp4.", "FOLDER|FORMAT")
    vllm_args: str | Sequence[str] | None = flag(None, "Deployment", "Your own flags of `vllm serve`.", "WORDS")


@dataclass(frozen=True, kw_only=True)
class ProfilingFlags(Flags):
    """`profile`'s own, which the command that it advises does not take."""

    estimate: bool = flag(False, "Common", "Download no weights, and run nothing.")
    gpu: str | None = flag(None, "Deployment", "Estimate for this card, such as H100.", "NAME")
    trace: Path | None = flag(None, "Output", "Write a Chrome trace.", "FILE")
    overwrite: bool = flag(False, "Output", "Replace a profile of other settings.")


@dataclass(frozen=True, kw_only=True)
class ProfileFlags(ProfilingFlags, ServingFlags, ListingFlags, MappingFlags, EngineFlags, LocalCaptionFlags):
    score: str | None = flag(None, "Input", "For an encoder: as in `embed`.", "COLUMN")
    model: Path = flag(
        DEFAULT_CAPTION_MODEL, "Common", "A captioner, segmenter, encoder or language model.", "NAME", alias="-m"
    )

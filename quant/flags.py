"""The flags of `mmtool calibrate-kv`."""

from dataclasses import dataclass

from mmtool.core.flags.caption import PromptFlags
from mmtool.core.flags.common import DatasetFlags, HardwareFlags, ModelFlags, OverwriteFlags, Path, StdinFlags
from mmtool.core.flags.declaration import flag


@dataclass(frozen=True, kw_only=True)
class DataFlags(PromptFlags):
    """How samples are made from the sources."""

    samples: int = flag(128, "Common", "To calibrate on.", "N", alias="--limit", recorded=True)
    seq_len: int = flag(512, "Input", "Tokens in a sample of text.", "N", recorded=True)
    text_column: str | None = flag(None, "Input", "Default: input_ids, messages or text.", "COLUMN", recorded=True)
    max_new_tokens: int = flag(48, "Captions", "The longest answer about an image.", "N", recorded=True)
    eval_samples: int = flag(16, "Evaluation", "To score.", "N", recorded=True)


@dataclass(frozen=True, kw_only=True)
class CalibrationFlags(OverwriteFlags, StdinFlags, HardwareFlags, DatasetFlags, DataFlags, ModelFlags):
    format: str = flag("fp8", "Common", "Of the cache.", "fp8|int8|int4", recorded=True)
    export: tuple[str, ...] = flag(
        (), "Common", "Also write this engine's files.", "vllm|sglang|aphrodite", repeats=True
    )
    granularity: str | None = flag(
        None,
        "Quantization",
        "Of static scales. Default: tensor for fp8; integers are rotated.",
        "tensor|head|channel",
        recorded=True,
    )
    symmetric: bool | None = flag(
        None, "Quantization", "For static integer scales.", negatable=True, negation="--asymmetric", recorded=True
    )
    eval: tuple[Path, ...] = flag((), "Evaluation", "Default: samples held out of the sources.", "SOURCE", repeats=True)
    no_eval: bool = flag(False, "Evaluation", "Do not evaluate the quantized cache.")
    compare: bool = flag(False, "Evaluation", "Score mmtool's and vLLM's formats, and recommend one.", recorded=True)
    max_kl: float = flag(0.01, "Evaluation", "What a recommended format must stay under.", "KL")
    tensor_parallel: int = flag(1, "Output", "Ranks, for sglang and aphrodite.", "N")
    device: str = flag("auto", "Hardware", "auto, cpu, mps, cuda or cuda:N.")
    precision: str = flag("auto", "Hardware", "auto, float32, bfloat16 or float16.")

"""The flags of `vllm serve` that decide its memory."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from mmtool.core.compute.backends.coding import VLLM_CACHE_DTYPES
from mmtool.core.errors import UsageError, flag_of, require

FORMAT_OF = {
    **dict.fromkeys(("auto", "float16", "bfloat16")),
    **{dtype: name for name, dtype in VLLM_CACHE_DTYPES.items()},
    **{
        "fp8_e4m3": "fp8",
        "fp8_e5m2": "fp8",
        "fp8_ds_mla": "fp8",
        "fp8_per_token_head": "int8",
        "nvfp4_4over6": "nvfp4",
    },
}
"""The format of the same size."""
LONGEST_THAT_FITS = -1
_DTYPES = {"auto": "auto", "half": "float16", "float": "float32"} | {n: n for n in ("float16", "bfloat16", "float32")}
_ALIASES = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "data_parallel_size": "-dp"}
_ALIASES |= {"enable_expert_parallel": "-ep", "quantization": "-q"}


@dataclass(frozen=True)
class VllmArgs:
    """None leaves a flag out, for vLLM to choose."""

    dtype: str | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    data_parallel_size: int | None = None
    kv_cache_dtype: str | None = None
    kv_cache_dtype_skip_layers: list[str] | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    block_size: int | None = None
    quantization: str | None = None
    limit_mm_per_prompt: str | None = None
    enforce_eager: bool | None = None
    enable_expert_parallel: bool | None = None
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    async_scheduling: bool | None = None
    language_model_only: bool | None = None
    skip_mm_profiling: bool | None = None

    @classmethod
    def parse(cls, words: Sequence[str], model: str) -> tuple["VllmArgs", list[str]]:
        """Also gives the names of the other flags. Their values are dropped, since one may be a key."""
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words if word.strip()]
        words = words[2:] if words[:2] == ["vllm", "serve"] else words
        if words and not words[0].startswith("-"):
            require(words.pop(0) == model, "--vllm-args takes flags alone. Name the model with -m.")
        parser = _Parser(add_help=False, allow_abbrev=False)
        for field in fields(cls):
            spellings = filter(None, [flag_of(field.name), _ALIASES.get(field.name)])
            parser.add_argument(*spellings, **_reading(field.name, str(field.type)))
        known, rest = parser.parse_known_args(words)
        others = [word.partition("=")[0] for word in rest if re.match(r"--?[A-Za-z]", word)]
        return cls(**vars(known)), list(dict.fromkeys(others))

    def words(self) -> list[str]:
        words = []
        for name, value in vars(self).items():
            if isinstance(value, bool):
                words.append(flag_of(name if value else f"no_{name}"))
            elif value is not None:
                words += [flag_of(name), *(value if isinstance(value, list) else [str(value)])]
        return words

    def allows(self, modality: str) -> bool:
        limit = json.loads(self.limit_mm_per_prompt or "{}").get(modality, 1)
        return not self.language_model_only and (limit.get("count", 1) if isinstance(limit, dict) else limit) != 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"--vllm-args: {message}.")


def _reading(name: str, kind: str) -> dict[str, Any]:
    special: dict[str, dict[str, Any]] = {
        "dtype": {"type": lambda text: _DTYPES.get(text, text), "choices": sorted(set(_DTYPES.values()))},
        "kv_cache_dtype": {"type": cache_dtype},
        "kv_cache_dtype_skip_layers": {"nargs": "+"},
        "max_model_len": {"type": length},
        "gpu_memory_utilization": {"type": share},
        "limit_mm_per_prompt": {"type": json_object},
        "quantization": {},
    }
    return special.get(name, {"action": argparse.BooleanOptionalAction} if "bool" in kind else {"type": count})


# argparse names these functions in its messages, as in "invalid share value".
def count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?(?=[kmgt])|\d+)([kmgtKMGT]?)", text)):
        raise ValueError(text)
    unit = (1024 if match[2].isupper() else 1000) ** ("kmgt".index(match[2].lower()) + 1 if match[2] else 0)
    if not 1 <= (number := int(float(match[1]) * unit)) < 1 << 50:
        raise ValueError(text)
    return number


def length(text: str) -> int:
    return LONGEST_THAT_FITS if text in ("-1", "auto") else count(text)


def cache_dtype(text: str) -> str:
    if text not in FORMAT_OF:
        raise argparse.ArgumentTypeError(f"{text} is not modelled, only {', '.join(FORMAT_OF)}")
    return text


def share(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise ValueError(text)
    return value


def json_object(text: str) -> str:
    return json.dumps(dict(json.loads(text)))

"""Scales as serving engines load them. The engines ignore a wrong name or a zero silently, so each export is
read back and checked."""

import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mmtool.core.compute.backends.coding import FP8_LARGEST
from mmtool.core.errors import MmtoolError, UsageError, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside
from mmtool.quant.formats import Quantizer, Range
from mmtool.quant.output import vllm
from mmtool.quant.output.tables import Ranges
from mmtool.quant.settings import Scheme
from mmtool.quant.target_model import TargetModel

_SGLANG_READS = re.compile(r"llama|qwen[23]|glm4|opt|apertus|arcee|hunyuan\w*|mimo\w*|solar")


def check_scheme(engines: Sequence[str], scheme: Scheme, ranks: int) -> None:
    for engine in engines:
        require(engine in _WRITERS, f"--export must be one of {', '.join(_WRITERS)}, not {engine!r}.")
    loads = {
        "vllm": (scheme.format == "fp8", "fp8, per tensor or per head"),
        "sglang": (scheme == Scheme("fp8", "tensor"), "fp8 per tensor"),
        "aphrodite": (scheme == Scheme("int8", "tensor", symmetric=False), "int8 per tensor, asymmetric"),
    }
    for engine in engines:
        require(loads[engine][0], f"--export {engine} cannot load {scheme}. It loads {loads[engine][1]}.")
    require(ranks >= 1, "--tensor-parallel must be at least 1.")
    require(
        ranks == 1 or {"sglang", "aphrodite"} & set(engines),
        "--tensor-parallel applies to --export sglang and aphrodite.",
    )


def engines_for(target: TargetModel, scheme: Scheme) -> list[str]:
    """The engines that can load this model's cache in this scheme."""
    engines = []
    for engine in _WRITERS:
        with suppress(UsageError):
            check_scheme([engine], scheme, 1)
            check_model([engine], target, scheme, 1)
            engines.append(engine)
    return engines


def check_model(engines: Sequence[str], target: TargetModel, scheme: Scheme, ranks: int) -> None:
    config, text = target.checkpoint.config, target.text_config
    kind = config.get("model_type")
    heads = 1 if target.latent_size else getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    if "vllm" in engines:
        vllm.check_weights(target.checkpoint, scheme.granularity == "head")
        require(
            not target.latent_size or scheme.granularity == "tensor",
            "--export vllm: a latent has one scale, not one a head.",
        )
    is_tarsier = "Tarsier" in str(config.get("architectures")) or "image_newline_idx" in config
    require("vllm" not in engines or not is_tarsier, "--export vllm: vLLM no longer runs Tarsier.")
    require(
        "sglang" not in engines or _SGLANG_READS.fullmatch(str(kind)),
        f"--export sglang: SGLang reads no scales file for {kind}.",
    )
    require(
        "aphrodite" not in engines or kind == "llama", f"--export aphrodite: its loader takes only Llama, not {kind}."
    )
    fits = heads % ranks == 0 or (ranks % heads == 0 and "aphrodite" not in engines)
    require(fits, f"--tensor-parallel {ranks} does not divide the model's {heads} KV heads.")


@dataclass(frozen=True)
class Export:
    checkpoint: Checkpoint
    scheme: Scheme
    ranges: Ranges
    prefixes: Mapping[int, str]
    """Each layer's attention module, as the checkpoint's files name it."""
    ranks: int

    @property
    def per_head(self) -> bool:
        return self.scheme.granularity == "head"

    def write(self, engine: str, output: Path) -> Path:
        """The engine's folder appears only once it has passed its check."""
        folder = output / engine
        draft, old = hidden_beside(folder, "tmp"), hidden_beside(folder, "old")
        for leftover in (draft, old):
            fs.remove_tree(leftover)
        fs.make_folder(draft)
        _WRITERS[engine](self, draft)
        for path in fs.matching(draft, "*"):
            if not fs.is_link(path):
                fs.sync(path)
        if fs.exists(folder):
            fs.rename(folder, old)
        fs.rename(draft, folder)
        fs.remove_tree(old)
        return folder

    def of_rank(self, seen: Range, rank: int) -> Range:
        """Each rank has a block of consecutive heads. With more ranks than heads, they repeat them."""
        first = rank * len(seen.low) // self.ranks
        heads = slice(first, first + max(1, len(seen.low) // self.ranks))
        return Range(seen.low[heads].min(), seen.high[heads].max())


def _checked(engine: str, scales: Sequence[float], count: int) -> None:
    if len(scales) != count or not all(0 < scale < float("inf") for scale in scales):
        raise MmtoolError(f"The {engine} export does not read back as {count} positive scales, so it is not written.")


def _vllm(export: Export, folder: Path) -> None:
    scales = {}
    for layer, pair in export.ranges.items():
        fitted = [
            Quantizer.fit(export.scheme, value_range, f"keys or values of layer {layer}").scale for value_range in pair
        ]
        scales[export.prefixes[layer]] = [
            scale.reshape(-1, 1, 1) if export.per_head else scale.reshape(1) for scale in fitted
        ]
    read_back = vllm.write_model(export.checkpoint, scales, export.per_head, folder)
    _checked(
        "vllm",
        read_back,
        sum(len(value_range.low) if export.per_head else 1 for pair in export.ranges.values() for value_range in pair),
    )


def _sglang(export: Export, folder: Path) -> None:
    """SGLang takes one scale for both keys and values, so the larger is written."""
    factors = {
        rank: {
            layer: max(float(export.of_rank(value_range, rank).absmax / FP8_LARGEST) for value_range in pair)
            for layer, pair in export.ranges.items()
        }
        for rank in range(export.ranks)
    }
    config, path = export.checkpoint.config, folder / "kv_cache_scales.json"
    document = {"model_type": config["model_type"], "kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": factors}}
    fs.write_bytes(path, json.dumps(document, indent=2).encode())
    stored, layers = json.loads(fs.read_bytes(path))["kv_cache"]["scaling_factor"], range(config["num_hidden_layers"])
    read_back = [stored[str(rank)].get(str(layer), 0) for rank in range(export.ranks) for layer in layers]
    _checked("sglang", read_back, export.ranks * len(layers))


def _aphrodite(export: Export, folder: Path) -> None:
    """Four floats a file: the keys' scale and midpoint, then the values'."""
    for layer, pair in export.ranges.items():
        for rank in range(export.ranks):
            rank_ranges = [export.of_rank(value_range, rank) for value_range in pair]
            numbers = [
                float(n)
                for value_range in rank_ranges
                for n in ((value_range.high - value_range.low) / 255, (value_range.high + value_range.low) / 2)
            ]
            fs.write_bytes(folder / f"layers.{layer}.past_kv_scale.{rank}.weight", struct.pack("4f", *numbers))
    read_back = [scale for path in fs.matching(folder, "*") for scale in struct.unpack("4f", fs.read_bytes(path))[::2]]
    _checked("aphrodite", read_back, 2 * export.ranks * export.checkpoint.config["num_hidden_layers"])


_WRITERS: dict[str, Callable[[Export, Path], None]] = {"vllm": _vllm, "sglang": _sglang, "aphrodite": _aphrodite}
ENGINES = tuple(_WRITERS)

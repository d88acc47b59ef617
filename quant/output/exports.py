"""Scales as serving engines load them. The engines ignore a wrong name or a zero without a word, so each export is
read back and checked."""

import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mmtool.core.errors import MmtoolError, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.quantization import quantization_of
from mmtool.core.loading.tensor_files import opened, tensor_files
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside
from mmtool.quant.formats import FP8_LARGEST, Range, quantizers
from mmtool.quant.output.tables import Ranges
from mmtool.quant.settings import Scheme

_SGLANG_READS = re.compile(r"llama|qwen[23]|glm4|opt|apertus|arcee|hunyuan\w*|mimo\w*|solar")
_NOT_COPIED = re.compile(r"\..*|.*\.(safetensors|bin|pt|pth|ckpt|onnx|gguf|h5|msgpack)(\.index\.json)?", re.DOTALL)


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


def check_model(engines: Sequence[str], checkpoint: Checkpoint, heads: int, ranks: int) -> None:
    config = checkpoint.config
    kind = config.get("model_type")
    if "vllm" in engines:
        require(
            not checkpoint.adapter, "--export vllm links to a model's files. Merge the adapter, and name the result."
        )
        require(not quantization_of(checkpoint), "--export vllm cannot add scales to weights that are quantized.")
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


def _write_json(path: Path, document: object) -> None:
    fs.write_bytes(path, json.dumps(document, indent=2).encode())


def _checked(engine: str, scales: Sequence[float], count: int) -> None:
    if len(scales) != count or not all(0 < scale < float("inf") for scale in scales):
        raise MmtoolError(f"The {engine} export does not read back as {count} positive scales, so it is not written.")


def _vllm(export: Export, folder: Path) -> None:
    originals = tensor_files(export.checkpoint)
    shards = sorted(set(originals.values()))
    # Never model.safetensors: transformers would prefer it to the index, and leave the scales unset.
    *names, own = (f"model-{number + 1:05}-of-{len(shards) + 1:05}.safetensors" for number in range(len(shards) + 1))
    for shard, name in zip(shards, names, strict=True):
        fs.link(shard, folder / name)
    for path in fs.matching(shards[0].parent, "*"):
        if fs.is_file(path) and not _NOT_COPIED.fullmatch(path.name):
            fs.copy(path, folder / path.name)
    scales, per_head = {}, export.scheme.granularity == "head"
    for layer, pair in export.ranges.items():
        prefix = export.prefixes[layer]
        if not any(key.startswith(f"{prefix}.") for key in originals):
            raise MmtoolError(f"The checkpoint has no tensor under {prefix}, so vLLM would drop that layer's scales.")
        prefix += ".attn" if prefix.endswith(".attn") else ""  # vLLM adds this itself, except to such a name
        for letter, fitted in zip("kv", quantizers(export.scheme, pair, layer), strict=True):
            scales[f"{prefix}.{letter}_scale"] = fitted.scale.reshape(-1, 1, 1) if per_head else fitted.scale.reshape(1)
    save_file(scales, fs.local_path(folder / own), {"format": "pt"})
    fs.set_mode(folder / own, fs.status(folder).st_mode & 0o666)
    where = {key: names[shards.index(path)] for key, path in originals.items()} | dict.fromkeys(scales, own)
    index = {
        "metadata": {"total_size": sum(fs.size(folder / name) for name in [*names, own])},
        "weight_map": where,
    }
    _write_json(folder / "model.safetensors.index.json", index)
    kinds = {"type": "float", "num_bits": 8, "strategy": "attn_head" if per_head else "tensor"}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "quantization_status": "compressed",
        "config_groups": {},  # without this key, vLLM does not tell its per-head loader how many heads there are
        "ignore": [],
        "kv_cache_scheme": kinds | {"symmetric": True, "dynamic": False, "group_size": None},
    }
    _write_json(folder / "config.json", {**export.checkpoint.config, "quantization_config": quantization})
    for name in names:
        with opened(folder / name) as file:
            if any(where.get(key) != name for key in list(file.keys())):
                raise MmtoolError("The vllm export's index does not match its shards, so it is not written.")
    found = torch.cat([scale.flatten() for scale in load_file(fs.local_path(folder / own)).values()])
    _checked(
        "vllm",
        found.tolist(),
        sum(len(seen.low) if per_head else 1 for pair in export.ranges.values() for seen in pair),
    )


def _sglang(export: Export, folder: Path) -> None:
    """One number serves keys and values, so it is the larger."""
    factors = {
        rank: {
            layer: max(float(export.of_rank(seen, rank).absmax / FP8_LARGEST) for seen in pair)
            for layer, pair in export.ranges.items()
        }
        for rank in range(export.ranks)
    }
    config, path = export.checkpoint.config, folder / "kv_cache_scales.json"
    document = {"model_type": config["model_type"], "kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": factors}}
    _write_json(path, document)
    stored, layers = json.loads(fs.read_bytes(path))["kv_cache"]["scaling_factor"], range(config["num_hidden_layers"])
    found = [stored[str(rank)].get(str(layer), 0) for rank in range(export.ranks) for layer in layers]
    _checked("sglang", found, export.ranks * len(layers))


def _aphrodite(export: Export, folder: Path) -> None:
    """Four floats a file: the keys' scale and midpoint, then the values'."""
    for layer, pair in export.ranges.items():
        for rank in range(export.ranks):
            own = [export.of_rank(seen, rank) for seen in pair]
            numbers = [float(n) for seen in own for n in ((seen.high - seen.low) / 255, (seen.high + seen.low) / 2)]
            fs.write_bytes(folder / f"layers.{layer}.past_kv_scale.{rank}.weight", struct.pack("4f", *numbers))
    found = [scale for path in fs.matching(folder, "*") for scale in struct.unpack("4f", fs.read_bytes(path))[::2]]
    _checked("aphrodite", found, 2 * export.ranks * export.checkpoint.config["num_hidden_layers"])


_WRITERS: dict[str, Callable[[Export, Path], None]] = {"vllm": _vllm, "sglang": _sglang, "aphrodite": _aphrodite}
ENGINES = tuple(_WRITERS)

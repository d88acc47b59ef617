"""Scales as serving engines load them. The engines ignore a wrong name or a zero silently, so each export is
read back and checked.
"""

import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmtool.core.compute.backends.coding import FP8_LARGEST
from mmtool.core.errors import MmtoolError, UsageError, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.config_files import read_config
from mmtool.core.loading.quantization import CONFIG_KEYS, MODELOPT_FILE, stated_quantization
from mmtool.core.loading.weights import opened, tensor_files
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside
from mmtool.quant.formats import Quantizer, Range
from mmtool.quant.output.tables import Ranges
from mmtool.quant.settings import Scheme
from mmtool.quant.target_model import TargetModel

_SGLANG_READS = re.compile(r"llama|qwen[23]|glm4|opt|apertus|arcee|hunyuan\w*|mimo\w*|solar")

_NOT_COPIED = re.compile(r"\..*|.*\.(safetensors|bin|pt|pth|ckpt|onnx|gguf|h5|msgpack)(\.index\.json)?", re.DOTALL)
_CACHE_SCALE = re.compile(r".*\.(k|v|kv)_(scale|zero_point)")
_COMPRESSED = ("", "compressed-tensors", "compressed_tensors")
"""Unquantized weights go into a compressed-tensors folder too."""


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
        _check_vllm_weights(target.checkpoint, scheme.granularity == "head")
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
    read_back = _write_vllm_model(export.checkpoint, scales, export.per_head, folder)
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


def takes_scales(checkpoint: Checkpoint) -> bool:
    """Whether vLLM loads cache scales beside these weights."""
    return _method(checkpoint) in (*_COMPRESSED, "fp8", "modelopt")


def _check_vllm_weights(checkpoint: Checkpoint, per_head: bool) -> None:
    require(not checkpoint.adapter, "--export vllm links to a model's files. Merge the adapter, and name the result.")
    method = _method(checkpoint)
    advice = "Use the model's compressed-tensors or unquantized weights"
    require(
        takes_scales(checkpoint),
        f"--export vllm: vLLM loads no cache scales for quant_method {method}, and runs fp8 at a scale of 1. "
        f"Leave out --export to measure that. {advice} to give it scales.",
    )
    require(
        method in _COMPRESSED or not per_head,
        f"--export vllm: a {method} model has no cache scale for each head. {advice}, or --granularity tensor.",
    )


def _write_vllm_model(
    checkpoint: Checkpoint, scales: Mapping[str, Sequence[Tensor]], per_head: bool, folder: Path
) -> list[float]:
    """`scales` has the key and value scales of each attention module. Returns all scales, read back from the file."""
    originals = tensor_files(checkpoint)
    shards = sorted(set(originals.values()))
    # Never model.safetensors: transformers would prefer it to the index, and leave the scales unset.
    *names, scales_file = (
        f"model-{number + 1:05}-of-{len(shards) + 1:05}.safetensors" for number in range(len(shards) + 1)
    )
    outdated = {path for key, path in originals.items() if _CACHE_SCALE.fullmatch(key)}
    kept = {key: path for key, path in originals.items() if not _CACHE_SCALE.fullmatch(key)}
    for shard, name in zip(shards, names, strict=True):
        if shard in outdated:  # vLLM reads all of a shard, so old scales in it could win
            with opened(shard) as file:
                _save({key: file.get_tensor(key) for key, path in kept.items() if path == shard}, folder / name)
        else:
            fs.link(shard, folder / name)
    for path in fs.matching(shards[0].parent, "*"):
        if fs.is_file(path) and not _NOT_COPIED.fullmatch(path.name):
            fs.copy(path, folder / path.name)
    scale_tensors: dict[str, Tensor] = {}
    for prefix, pair in scales.items():
        if not any(key.startswith(f"{prefix}.") for key in originals):
            raise MmtoolError(f"The checkpoint has no tensor under {prefix}, so vLLM would drop that layer's scales.")
        prefix += ".attn" if prefix.endswith(".attn") else ""  # vLLM adds this itself, except to such a name
        scale_tensors |= {f"{prefix}.{letter}_scale": scale.clone() for letter, scale in zip("kv", pair, strict=True)}
    _save(scale_tensors, folder / scales_file)
    weight_map = {key: names[shards.index(path)] for key, path in kept.items()} | dict.fromkeys(
        scale_tensors, scales_file
    )
    size = sum(fs.size(folder / name) for name in [*names, scales_file])
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})
    _write_configs(checkpoint, per_head, folder)
    for name in names:
        with opened(folder / name) as file:
            if any(weight_map.get(key) != name for key in list(file.keys())):
                raise MmtoolError("The vllm export's index does not match its shards, so it is not written.")
    return torch.cat([scale.flatten() for scale in load_file(fs.local_path(folder / scales_file)).values()]).tolist()


def _method(checkpoint: Checkpoint) -> str:
    return str(stated_quantization(checkpoint).get("quant_method", "")).lower()


def _write_configs(checkpoint: Checkpoint, per_head: bool, folder: Path) -> None:
    config, method = json.loads(json.dumps(checkpoint.config)), _method(checkpoint)
    kinds = {"type": "float", "num_bits": 8, "strategy": "attn_head" if per_head else "tensor"}
    scheme = kinds | {"symmetric": True, "dynamic": False, "group_size": None}
    if not method:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "quantization_status": "compressed",
            "config_groups": {},  # without this key, vLLM does not tell its per-head loader how many heads there are
            "ignore": [],
        }
    parts = (part.get(key) for part in (config, config.get("text_config") or {}) for key in CONFIG_KEYS)
    for quantization in (part for part in parts if isinstance(part, dict)):
        if method in _COMPRESSED:
            quantization["kv_cache_scheme"] = scheme
        elif method == "modelopt":
            quantization.get("quantization", quantization).update(
                kv_cache_quant_algo="FP8", kv_cache_scheme={"dynamic": False, "num_bits": 8, "type": "float"}
            )
    _write_json(folder / "config.json", config)
    if fs.exists(path := folder / MODELOPT_FILE):
        modelopt_config: dict[str, Any] = dict(read_config(path))
        modelopt_config.get("quantization", modelopt_config)["kv_cache_quant_algo"] = "FP8"
        _write_json(path, modelopt_config)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, fs.local_path(path), {"format": "pt"})
    fs.set_mode(path, fs.status(path.parent).st_mode & 0o666)


def _write_json(path: Path, document: object) -> None:
    fs.write_bytes(path, json.dumps(document, indent=2).encode())

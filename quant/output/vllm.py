"""A model folder for vLLM: the original weights in their own scheme, and the cache's scales beside them."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmtool.core.errors import MmtoolError, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.config_files import read_config
from mmtool.core.loading.quantization import CONFIG_KEYS, MODELOPT_FILE, stated_quantization
from mmtool.core.loading.tensor_files import opened, tensor_files
from mmtool.core.storage import fs

_NOT_COPIED = re.compile(r"\..*|.*\.(safetensors|bin|pt|pth|ckpt|onnx|gguf|h5|msgpack)(\.index\.json)?", re.DOTALL)
_CACHE_SCALE = re.compile(r".*\.(k|v|kv)_(scale|zero_point)")
_COMPRESSED = ("", "compressed-tensors", "compressed_tensors")
"""Unquantized weights go into a compressed-tensors folder too."""


def check_weights(checkpoint: Checkpoint, per_head: bool) -> None:
    require(not checkpoint.adapter, "--export vllm links to a model's files. Merge the adapter, and name the result.")
    method = _method(checkpoint)
    advice = "Use the model's compressed-tensors or unquantized weights"
    require(
        method in (*_COMPRESSED, "fp8", "modelopt"), f"--export vllm: a {method} model has no cache scales. {advice}."
    )
    require(
        method in _COMPRESSED or not per_head,
        f"--export vllm: a {method} model has no cache scale for each head. {advice}, or --granularity tensor.",
    )


def write_model(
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

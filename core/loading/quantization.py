"""Which scheme a checkpoint's weights are quantized by, from its config files. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmtool.core.errors import MmtoolError, engine_command
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.config_files import read_config
from mmtool.core.storage import fs

CONFIG_KEYS = ("quantization_config", "compression_config")
MODELOPT_FILE = "hf_quant_config.json"
_SIDE_FILES = {MODELOPT_FILE: "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Older exports name their scheme only in one of these files, not in config.json."""
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "mlx": "MLX", "modelopt": "ModelOpt"}
_LAYOUTS = {"dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"}
_FP4_LAYOUTS = {"nvfp4-pack-quantized", "mxfp4-pack-quantized"}
_MODELOPT_FP8 = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NONE"}


@dataclass(frozen=True)
class Quantization:
    """A scheme whose weights are (code - zero point) x scale. Its scales for activations and the cache are not used."""

    block_sizes: frozenset[int] = frozenset()
    """The config's group or block sizes. Shapes alone do not give them when the last block is short."""
    layerwise: str | None = None
    """The name of a scheme that only calibration reads. A whole model of it would grow fourfold in memory."""


def quantization_of(checkpoint: Checkpoint) -> Quantization | None:
    """The checkpoint's scheme, or None if it is unquantized. Refuses a scheme that cannot be dequantized."""
    stated = stated_quantization(checkpoint)
    if not stated:
        return None
    is_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
    method = str(stated.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method")).lower()
    if method in ("fp8", "fbgemm_fp8"):
        return Quantization(frozenset(stated.get("weight_block_size") or ()))
    if method == "modelopt":
        algorithm = str(stated.get("quantization", stated).get("quant_algo")).upper()
        if algorithm in ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"):
            return Quantization(frozenset([128]), f"ModelOpt's {algorithm}")
        if algorithm not in _MODELOPT_FP8:
            raise refusal(checkpoint, f"ModelOpt's {algorithm}")
        return Quantization(frozenset([128]))
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(checkpoint, stated)
    packing = str(stated.get("version") if method == "awq" else stated.get("checkpoint_format")).lower()
    if method in ("awq", "gptq", "mxfp4") and packing in ("none", "gemm", "gptq", "gptq_v2"):
        return Quantization(layerwise=method.upper())
    raise refusal(checkpoint, _NAMES.get(method, method))


def refuse_unless_held(checkpoint: Checkpoint) -> None:
    """For a job that loads the whole model."""
    if (scheme := quantization_of(checkpoint)) and scheme.layerwise:
        raise refusal(checkpoint, scheme.layerwise)


def refusal(checkpoint: Checkpoint, scheme: str) -> MmtoolError:
    where = "base_model_name_or_path in adapter_config.json" if checkpoint.adapter else "-m"
    return MmtoolError(
        f"The weights of {checkpoint.base.name} are quantized with {scheme}, which this command does not read.\n"
        f"Name the unquantized model, or an FP8, W8A8 or W4A16 one, with {where}."
        + f" Or run these as they are: {engine_command(checkpoint.name, 'vllm')}"
        * (scheme != "MLX")
    )


def stated_quantization(checkpoint: Checkpoint) -> Mapping[str, Any]:
    config = checkpoint.config
    if isinstance(config.get("quantization"), Mapping) and "group_size" in config["quantization"]:
        return {"quant_method": "mlx"}
    parts = (part.get(key) for part in (config, config.get("text_config") or {}) for key in CONFIG_KEYS)
    stated = next((part for part in parts if isinstance(part, Mapping)), {})
    for name, method in _SIDE_FILES.items():
        if "quant_method" not in stated and fs.exists(path := checkpoint.small_files() / name):
            return {**read_config(path), "quant_method": method}
    return {"quant_method": "modelopt", **stated} if "quant_algo" in stated else stated


def _compressed_tensors(checkpoint: Checkpoint, stated: Mapping[str, Any]) -> Quantization:
    groups = [group for group in (stated.get("config_groups") or {}).values() if isinstance(group, Mapping)]
    layouts = {part.get("format") for part in (stated, stated.get("sparsity_config") or {}, *groups)} - {None}
    if others := layouts - _LAYOUTS - _FP4_LAYOUTS:
        raise refusal(checkpoint, f"compressed-tensors' {', '.join(sorted(map(str, others)))} format")
    if (stated.get("transform_config") or {}).get("config_groups"):
        raise refusal(checkpoint, "compressed-tensors' rotations (transform_config)")
    weights = [group.get("weights") or {} for group in groups]
    sizes = [size for scheme in weights for size in [scheme.get("group_size"), *(scheme.get("block_structure") or ())]]
    blocks = frozenset(size for size in sizes if isinstance(size, int) and size > 0)
    return Quantization(blocks, min(_FP4_LAYOUTS & layouts, default=None))

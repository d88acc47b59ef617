"""What a served model's config says of its memory. No weight is read."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from mmtool.core.compute.memory import layer_working_bytes
from mmtool.core.compute.split import decoder_layers
from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.loading.cache_layout import cache_layout
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import plain_config
from mmtool.core.loading.quantization import stated_quantization
from mmtool.core.storage import fs

log = logging.getLogger(__name__)

_PATCHES_PER_TOKEN = 4
"""Most vision towers merge so many into one of the language model's positions."""
_UNQUANTIZED = re.compile(r".*(\.(gate|router|shared_expert_gate|conv1d)\.weight|bias)")
_LISTS_OF_EXEMPT = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers", "llm_int8_skip_modules")


def is_language_model(config: Mapping[str, Any]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known

    return config.get("model_type") in known or "AutoModelForCausalLM" in config.get("auto_map", {})


class ServedModel:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        self.checkpoint, self.dtype = checkpoint, dtype
        self.config = config = plain_config(checkpoint)
        self.text = text = config.get_text_config(decoder=True)
        require(not config.is_encoder_decoder, f"{checkpoint.name} is an encoder-decoder, which cannot be sized.")
        remote_sees = "AutoModelForImageTextToText" in checkpoint.config.get("auto_map", {})
        self.sees_images = remote_sees or type(config) in AutoModelForImageTextToText._model_mapping
        self.loader = AutoModelForImageTextToText if self.sees_images else AutoModelForCausalLM
        try:
            # Always in 16 bits, since only those have a grouped product of experts on the meta device.
            with torch.device("meta"):
                remote = checkpoint.trust_remote_code
                self._network = self.loader.from_config(config, dtype=torch.bfloat16, trust_remote_code=remote).eval()
            self.layers = cache_layout(self._network)
        except Exception as error:
            raise MmtoolError(
                f"Cannot tell from its config what {checkpoint.name} caches: {describe(error)}"
            ) from error
        self.context_limit: int | None = getattr(text, "max_position_embeddings", None)
        self.heads: int = getattr(text, "num_attention_heads", None) or 0
        if getattr(text, "cross_attention_layers", None):
            log.warning("This model also caches each image for cross attention, and that is not counted.")

    def weight_bytes(self, ranks: int, *, as_stored: bool = True) -> int:
        """On each of the ranks, which divide every matrix and repeat every vector."""
        parameters = list(self._network.parameters())
        vectors = sum(own.numel() for own in parameters if own.ndim < 2) * self.dtype.itemsize
        total = sum(own.numel() for own in parameters) * self.dtype.itemsize
        if as_stored and (stated := stated_quantization(self.checkpoint)):
            total = self._file_bytes() or self._quantized_bytes(stated, total)
        return vectors + (total - vectors) // ranks

    def layer_bytes(self, tokens: int, ranks: int) -> int:
        """The most that a layer holds at once. Each token goes through only some of a mixture's experts."""
        text = self.text
        dense, chosen = _number(text, "intermediate_size", "n_inner", "ffn_dim"), _number(text, "num_experts_per_tok")
        experts = chosen * (_number(text, "moe_intermediate_size") or dense)
        width = _number(text, "hidden_size")
        mlp = max(dense, experts + _number(text, "shared_expert_intermediate_size")) or 4 * width
        return layer_working_bytes(tokens, width, mlp // ranks, self.dtype.itemsize)

    def vision_bytes(self, tokens: int) -> int:
        """For the images of as many positions."""
        if not self.sees_images or (tower := getattr(self.config, "vision_config", None)) is None:
            return 0
        width = _number(tower, "embed_dim", "hidden_size")
        mlp = _number(tower, "intermediate_size") or 4 * width
        return layer_working_bytes(_PATCHES_PER_TOKEN * tokens, width, mlp, self.dtype.itemsize)

    def _file_bytes(self) -> int:
        folder = self.checkpoint.base.fetch("model.safetensors.index.json")
        with suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads(fs.read_bytes(folder / "model.safetensors.index.json"))["metadata"]["total_size"])
        if not fs.is_file(path := folder / "model.safetensors"):
            return 0
        header = 8 + int.from_bytes(fs.read_bytes(path, 8), "little")
        return fs.size(path) - header

    def _quantized_bytes(self, stated: Mapping[str, Any], plain: int) -> int:
        """Every scheme quantizes the decoder layers' matrices, apart from routers and what it lists."""
        stated = {**stated, **stated.get("quantization", {})}
        exempt = [name for key in _LISTS_OF_EXEMPT for name in stated.get(key) or ()]
        patterns = [
            name[3:] if name.startswith("re:") else ".*" + re.escape(name).replace(r"\*", ".*") + r"(\.|$)"
            for name in exempt
        ]
        in_layers = {id(own) for own in (decoder_layers(self._network) or self._network).parameters()}
        count = sum(
            own.numel()
            for name, own in self._network.named_parameters()
            if id(own) in in_layers and own.ndim > 1 and not _UNQUANTIZED.fullmatch(name)
            if not any(re.match(pattern, name.removesuffix(".weight")) for pattern in patterns)
        )
        bits = _bits_of(stated, self.checkpoint.name, scale_bits=8 * self.dtype.itemsize)
        return plain - count * self.dtype.itemsize + round(count * bits / 8)


def _bits_of(stated: Mapping[str, Any], model: str, scale_bits: int) -> float:
    """For a weight, with its share of its group's scale and zero point."""
    method = f"{stated.get('quant_method', '')} {stated.get('quant_algo', '')} {stated.get('format', '')}".lower()
    groups = (
        group.get("weights") for group in (stated.get("config_groups") or {}).values() if isinstance(group, Mapping)
    )
    own = next(({"num_bits": 8, "symmetric": True, **group} for group in groups if group), stated)
    if stated.get("load_in_4bit"):
        return 4.127 if stated.get("bnb_4bit_use_double_quant") else 4.5
    if "fp4" in method:
        return 4.25 if "mxfp4" in method else 4.5
    bits = (
        own.get("num_bits")
        or own.get("bits")
        or own.get("w_bit")
        or 8 * bool("fp8" in method or stated.get("load_in_8bit"))
    )
    require(bits, f"The config of {model} does not say how many bits its weights have.")
    group = max(0, own.get("group_size") or own.get("q_group_size") or 0)
    return float(bits + ((scale_bits + bits * (not own.get("symmetric"))) / group if group else 0))


def _number(config: Any, *names: str) -> int:
    """The first that the config has. Of a list, which has one for each layer, the largest."""
    values = (getattr(config, name, None) for name in names)
    return next((max(value) if isinstance(value, list) else int(value) for value in values if value), 0)

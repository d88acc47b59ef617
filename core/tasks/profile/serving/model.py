"""A served model, as its config describes it: what it caches, and how much memory a step works in."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from mmtool.core.compute.backends.coding import vllm_vector_bytes
from mmtool.core.compute.memory import layer_working_bytes
from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.loading.cache_layout import LayerCache, cache_layout
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.config_files import read_config
from mmtool.core.loading.pretrained import plain_config
from mmtool.core.loading.quantization import CONFIG_KEYS, stated_quantization
from mmtool.core.storage import fs

log = logging.getLogger(__name__)

_SHAPED_LIKE = {"mimo": "qwen2", "internlm2": "llama", "internlm3": "llama", "minicpm": "llama"}
"""Types that come with code of their own, and have the tensor sizes and the cache of one that transformers knows."""
_UNSPLIT_ITEM_TOKENS = {"gemma3": 260, "gemma4": 280, "paligemma": 1024}
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_GEMMA_4_VIDEO_TOKENS = 32 * 78
_MOST_IMAGE_TOKENS = 16384
"""Qwen-VL's usual limit, for a tower that takes any size and has no processor's config beside it."""
_COMPRESSED_ENTRY_BYTES = 584
"""DeepSeek-V4's 448 values in fp8, 64 in 16 bits, and their scales."""


def is_language_model(config: Mapping[str, Any]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal_models

    return config.get("model_type") in causal_models or "AutoModelForCausalLM" in config.get("auto_map", {})


def takes_float16(checkpoint: Checkpoint) -> bool:
    """Whether vLLM runs it in that type."""
    return checkpoint.config.get("model_type") not in _OVERFLOW_IN_FLOAT16


@dataclass(frozen=True)
class Pool:
    """One thing that one layer keeps for each sequence, on one rank."""

    token_bytes: float
    window: int | None = None
    state_bytes: int = 0


class ServedModel:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        self.checkpoint, self.dtype = checkpoint, dtype
        kind, remote = checkpoint.config.get("model_type"), checkpoint.trust_remote_code
        try:
            self.config = config = _native_config(checkpoint.config) or plain_config(checkpoint)
            self.text = text = config.get_text_config(decoder=True)
            require(not config.is_encoder_decoder, "it is an encoder-decoder")
            self.sees_images = type(config) in AutoModelForImageTextToText._model_mapping
            self.loader = AutoModelForImageTextToText if self.sees_images else AutoModelForCausalLM
            # Always in 16 bits: only those types have a grouped product of experts on the meta device.
            with torch.device("meta"):
                self.network = self.loader.from_config(config, dtype=torch.bfloat16, trust_remote_code=remote).eval()
            self.layers = self._compressed_layers() or cache_layout(self.network)
        except Exception as error:
            cause = describe(error) if remote or _is_known(kind) else "transformers does not know that architecture"
            raise MmtoolError(f"Cannot size {checkpoint.name}, of the type {kind}: {cause}.") from error
        self.context_limit = number(text, "max_position_embeddings", "max_seq_len", "seq_length") or None
        self.heads: int = getattr(text, "num_attention_heads", None) or 0
        if getattr(text, "cross_attention_layers", None):
            log.warning("This model also caches each image for cross attention, and that is not counted.")

    @cached_property
    def quantization(self) -> Mapping[str, Any]:
        stated = stated_quantization(self.checkpoint)
        return {**stated, **stated.get("quantization", {})}

    @property
    def has_experts(self) -> bool:
        return bool(number(self.text, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"))

    @property
    def weight_groups(self) -> int:
        """How many scales lie along the input of a dense MLP's last matrix, or 0. Ranks cannot share a group."""
        schemes = (group.get("weights") or {} for group in self.quantization.get("config_groups", {}).values())
        size = max(scheme.get("group_size") or 0 for scheme in (self.quantization, *schemes))
        return 0 if size <= 0 or self.has_experts else number(self.text, "intermediate_size") // int(size)

    @property
    def is_compressed(self) -> bool:
        return any(layer.compression for layer in self.layers)

    @property
    def is_latent(self) -> bool:
        return any(layer.is_latent for layer in self.layers)

    @property
    def declares_fp8_cache(self) -> bool:
        """Whether vLLM takes an FP8 cache without being asked."""
        scheme = self.quantization.get("kv_cache_scheme") or {}
        is_fp8 = isinstance(scheme, Mapping) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        return is_fp8 or str(self.quantization.get("kv_cache_quant_algo")).upper() == "FP8" or self.is_compressed

    def pools(self, layer: LayerCache, cache_format: str | None, ranks: int) -> list[Pool]:
        """As vLLM stores them. Ranks divide the KV heads, and repeat them if there are too few."""
        itemsize = self.dtype.itemsize
        if ratio := layer.compression:
            # Beside the window and an entry for every `ratio` tokens, each compressor holds recent tokens in float32.
            size, index, overlap = layer.sizes[0], layer.index_size, 1 + bool(layer.index_size)
            pools = [Pool(_COMPRESSED_ENTRY_BYTES, layer.window)]
            if ratio > 1:
                pools.append(Pool((_COMPRESSED_ENTRY_BYTES + (index and index + 4)) / ratio))
                pools.append(Pool(8 * overlap * (size + index), overlap * ratio))
            return pools
        head = sum(vllm_vector_bytes(cache_format, size, itemsize) for size in layer.sizes)
        index = layer.index_size + 4 if layer.is_latent and layer.index_size else layer.index_size * itemsize
        if index and layer.is_latent and cache_format:  # the rotary key keeps 16 bits, and 128 values share a scale
            head = layer.sizes[0] + layer.sizes[0] // 32 + 2 * layer.sizes[1]
        state = (layer.state[0] * itemsize + layer.state[1] * 4) // ranks
        pools = [Pool(-(-layer.heads // ranks) * head + index, layer.window), Pool(0, state_bytes=state)]
        return [pool for pool in pools if pool.token_bytes or pool.state_bytes]

    def layer_bytes(self, tokens: int, ranks: int) -> int:
        """A layer's peak working memory. In a mixture of experts, each token goes through only some experts."""
        text, width = self.text, number(self.text, "hidden_size")
        dense = number(text, "intermediate_size", "n_inner", "ffn_dim")
        chosen = number(text, "num_experts_per_tok", "top_k_experts")
        experts = chosen * (number(text, "moe_intermediate_size") or dense)
        mlp = max(dense, experts + number(text, "shared_expert_intermediate_size")) or 4 * width
        streams = (chosen + 2 * max(0, number(text, "hc_mult") - 1)) * width * tokens * self.dtype.itemsize
        return layer_working_bytes(tokens, width, mlp // ranks, self.dtype.itemsize) + streams

    def vision_bytes(self, step: int, context: int) -> int:
        """The tower's working memory for a step's worth of images, or for the largest if that is more."""
        if not self.sees_images or (tower := getattr(self.config, "vision_config", None)) is None:
            return 0
        tokens, side = step, number(tower, "spatial_merge_size")
        if side:
            tokens = max(step, min(context, self._most_image_tokens(side * number(tower, "patch_size"))))
        side = side or number(tower, "pooling_kernel_size") or number(self.config, "scale_factor") or 2
        width = number(tower, "embed_dim", "hidden_size")
        mlp = number(tower, "intermediate_size") or 4 * width
        return tokens * (side**2 * (8 * width + 2 * mlp) + number(self.text, "hidden_size")) * self.dtype.itemsize

    def unsplit_item_tokens(self, *, has_videos: bool) -> int:
        """Tokens that attend to each other in both directions must be in one step."""
        kind = self.config.model_type
        if kind == "gemma4" and getattr(self.text, "use_bidirectional_attention", None) != "vision":
            return 0
        return _GEMMA_4_VIDEO_TOKENS if kind == "gemma4" and has_videos else _UNSPLIT_ITEM_TOKENS.get(kind, 0)

    def _most_image_tokens(self, side: int) -> int:
        stated = self._processor_config
        pixels = stated.get("max_pixels") or (stated.get("size") or {}).get("longest_edge")
        return int(pixels) // side**2 if pixels and side else _MOST_IMAGE_TOKENS

    @cached_property
    def _processor_config(self) -> Mapping[str, Any]:
        path = self.checkpoint.small_files() / "preprocessor_config.json"
        return read_config(path) if fs.exists(path) else {}

    def _compressed_layers(self) -> list[LayerCache]:
        """transformers' cache shows nothing of these until a whole block of tokens has passed."""
        if not (ratios := getattr(text := self.text, "compress_rates", None)):
            return []
        require(text.model_type == "deepseek_v4", "its compressed attention is of an unknown kind")
        layer = LayerCache(1, (text.head_dim,), text.sliding_window)
        return [
            replace(layer, compression=ratios.get(kind, 1), index_size=text.index_head_dim * ("sparse" in kind))
            for kind in text.layer_types
        ]


def number(config: Any, *names: str) -> int:
    """The first of `names` that the config sets, or 0. For a per-layer list, its largest value."""
    values = (getattr(config, name, None) for name in names)
    return next((max(value) if isinstance(value, list) else int(value) for value in values if value), 0)


def _is_known(kind: object) -> bool:
    from transformers import CONFIG_MAPPING

    return kind in CONFIG_MAPPING


def _native_config(stated: Mapping[str, Any]) -> Any:
    """For a model that comes with code of its own: the config of transformers' model of the same shapes, if any."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal_models

    if _is_known(kind := stated.get("model_type")):
        return None
    by_class = (known for known, name in causal_models.items() if name in (stated.get("architectures") or ()))
    if (like := next(by_class, _SHAPED_LIKE.get(str(kind)))) is None:
        return None
    dropped = ("model_type", "auto_map", *CONFIG_KEYS)
    return AutoConfig.for_model(like, **{name: value for name, value in stated.items() if name not in dropped})

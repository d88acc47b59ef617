"""A deployed model's weights and cache, and the memory that they take on each device."""

import json
import logging
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmtool.core.compute.backends.coding import FORMATS, code_bytes
from mmtool.core.compute.memory import layer_working_bytes
from mmtool.core.compute.split import decoder_layers
from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.loading.cache_layout import LayerCache, cache_layout
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.pretrained import plain_config
from mmtool.core.loading.quantization import stated_quantization
from mmtool.core.storage import fs

log = logging.getLogger(__name__)

_PATCHES_PER_TOKEN = 4
"""Most vision towers merge this many patches into one position of the language model."""
_UNQUANTIZED = re.compile(r".*(\.(gate|router|shared_expert_gate|conv1d)\.weight|bias)")
_REPLICATED = re.compile(r".*\.(gate|router|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa)\.weight")
_LISTS_OF_EXEMPT = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers", "llm_int8_skip_modules")

_LOGIT_BYTES = 16
"""Bytes per sequence and vocabulary entry: the logits, and the sampler's copies in float32."""
MOST = 1 << 24
"""The upper bound of the search for the most sequences and the longest context."""


def is_language_model(config: Mapping[str, Any]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal_models

    return config.get("model_type") in causal_models or "AutoModelForCausalLM" in config.get("auto_map", {})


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
            # Always in 16 bits: only those types have a grouped product of experts on the meta device.
            with torch.device("meta"):
                remote = checkpoint.trust_remote_code
                self._network = self.loader.from_config(config, dtype=torch.bfloat16, trust_remote_code=remote).eval()
            self.layers = cache_layout(self._network)
        except Exception as error:
            raise MmtoolError(
                f"Cannot tell from its config what {checkpoint.name} caches: {describe(error)}"
            ) from error
        self.context_limit = _number(text, "max_position_embeddings", "max_seq_len", "seq_length") or None
        self.heads: int = getattr(text, "num_attention_heads", None) or 0
        if getattr(text, "cross_attention_layers", None):
            log.warning("This model also caches each image for cross attention, and that is not counted.")

    @property
    def declares_fp8_cache(self) -> bool:
        """Whether the config declares an FP8 KV cache, which vLLM then uses without being asked."""
        stated = self._stated
        scheme = stated.get("kv_cache_scheme") or {}
        is_fp8 = isinstance(scheme, Mapping) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        return is_fp8 or str(stated.get("kv_cache_quant_algo")).upper() == "FP8"

    def weight_bytes(self, ranks: int, *, as_stored: bool = True) -> int:
        """Bytes of weights on each rank. Ranks shard the matrices, except those that every rank needs whole."""
        sizes = {name: parameter.numel() * self.dtype.itemsize for name, parameter in self._network.named_parameters()}
        total = sum(sizes.values())
        if as_stored and self._stated and self._stated.get("config_groups") != {}:
            sizes = self._quantized_sizes(sizes)
            total = self._file_bytes() or sum(sizes.values())
        kv_heads = max(1, *(layer.heads for layer in self.layers))
        whole, keys_and_values = 0, 0
        for name, parameter in self._network.named_parameters():
            if parameter.ndim < 2 or _REPLICATED.fullmatch(name):
                whole += sizes[name]
            elif name.endswith((".k_proj.weight", ".v_proj.weight")):
                keys_and_values += sizes[name]
        return whole + keys_and_values // min(ranks, kv_heads) + (total - whole - keys_and_values) // ranks

    def layer_bytes(self, tokens: int, ranks: int) -> int:
        """A layer's peak working memory. In a mixture of experts, each token goes through only some experts."""
        text = self.text
        dense, chosen = _number(text, "intermediate_size", "n_inner", "ffn_dim"), _number(text, "num_experts_per_tok")
        experts = chosen * (_number(text, "moe_intermediate_size") or dense)
        width = _number(text, "hidden_size")
        mlp = max(dense, experts + _number(text, "shared_expert_intermediate_size")) or 4 * width
        return layer_working_bytes(tokens, width, mlp // ranks, self.dtype.itemsize)

    def vision_bytes(self, tokens: int) -> int:
        """The vision tower's working memory for images that fill `tokens` positions."""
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

    @property
    def _stated(self) -> Mapping[str, Any]:
        stated = stated_quantization(self.checkpoint)
        return {**stated, **stated.get("quantization", {})}

    def _quantized_sizes(self, plain: dict[str, int]) -> dict[str, int]:
        """Quantized sizes. Schemes cover the decoder layers' matrices, except routers and exempt or untargeted ones."""
        stated, sizes = self._stated, dict(plain)
        exempt = [name for key in _LISTS_OF_EXEMPT for name in stated.get(key) or ()]
        groups = [group for group in (stated.get("config_groups") or {}).values() if isinstance(group, Mapping)]
        groups.sort(key=lambda group: "Linear" in group.get("targets", ["Linear"]))  # named targets take precedence
        in_layers = {id(parameter) for parameter in (decoder_layers(self._network) or self._network).parameters()}
        for name, parameter in self._network.named_parameters():
            if (
                id(parameter) not in in_layers
                or parameter.ndim < 2
                or _UNQUANTIZED.fullmatch(name)
                or _is_among(name, exempt)
            ):
                continue
            group = next(
                (candidate for candidate in groups if _is_target(name, candidate.get("targets", ["Linear"]))), {}
            )
            if group.get("weights") or not groups:
                scheme = {"num_bits": 8, "symmetric": True, **group["weights"]} if groups else stated
                bits = _bits_of(stated, scheme, self.checkpoint.name, scale_bits=8 * self.dtype.itemsize)
                sizes[name] = round(parameter.numel() * bits / 8)
        return sizes


def _is_among(parameter: str, modules: Iterable[str]) -> bool:
    """Whether the parameter is in one of the modules, given by name, by wildcard, or as `re:` and a pattern."""
    patterns = (
        name[3:] if name.startswith("re:") else ".*" + re.escape(name).replace(r"\*", ".*") + r"(\.|$)"
        for name in modules
    )
    return any(re.match(pattern, parameter.removesuffix(".weight")) for pattern in patterns)


def _is_target(parameter: str, targets: list[str]) -> bool:
    """Whether `targets` covers the parameter. transformers stacks a layer's experts; a checkpoint names each one."""
    names = {
        parameter,
        *(parameter.replace(".experts.", ".experts.0.").replace("gate_up", half) for half in ("gate", "up")),
    }
    return "Linear" in targets or any(_is_among(name, targets) for name in names)


def _bits_of(stated: Mapping[str, Any], scheme: Mapping[str, Any], model: str, scale_bits: int) -> float:
    """Bits per weight in a scheme, including the weight's share of its group's scale and zero point."""
    method = f"{stated.get('quant_method', '')} {stated.get('quant_algo', '')} {stated.get('format', '')}".lower()
    if stated.get("load_in_4bit"):
        return 4.127 if stated.get("bnb_4bit_use_double_quant") else 4.5
    if "fp4" in method:
        return 4.25 if "mxfp4" in method else 4.5
    bits = (
        scheme.get("num_bits")
        or scheme.get("bits")
        or scheme.get("w_bit")
        or 8 * bool("fp8" in method or stated.get("load_in_8bit"))
    )
    require(bits, f"The config of {model} does not say how many bits its weights have.")
    group = max(0, scheme.get("group_size") or scheme.get("q_group_size") or 0)
    return float(bits + ((scale_bits + bits * (not scheme.get("symmetric"))) / group if group else 0))


def _number(config: Any, *names: str) -> int:
    """The first of `names` that the config sets, or 0. For a per-layer list, its largest value."""
    values = (getattr(config, name, None) for name in names)
    return next((max(value) if isinstance(value, list) else int(value) for value in values if value), 0)


@dataclass(frozen=True)
class Deployment:
    model: ServedModel
    context: int
    concurrency: int
    ranks: int
    cache_kind: str | None
    """A `Coding.kind`, or None for the model's own precision."""
    chunk: int
    """The most tokens in one step."""
    fixed: int
    """Bytes that the engine takes before any model is loaded."""
    weights: int

    def with_format(self, name: str | None) -> "Deployment":
        return replace(self, cache_kind=name and FORMATS[name])

    @property
    def token_bytes(self) -> int:
        """Cache bytes over all layers, for a token that is still inside every sliding window."""
        return sum(map(self.layer_token_bytes, self.model.layers))

    def layer_token_bytes(self, layer: LayerCache) -> int:
        """Cache bytes per token on one rank. Ranks divide the KV heads, and replicate them if there are too few."""
        kind, itemsize = self.cache_kind, self.model.dtype.itemsize
        head = sum(code_bytes(kind, size) if kind else size * itemsize for size in layer.sizes)
        return -(-layer.heads // self.ranks) * head + layer.index_bytes

    @property
    def sequence_bytes(self) -> int:
        itemsize, layers = self.model.dtype.itemsize, self.model.layers
        states = sum(layer.state[0] * itemsize + layer.state[1] * 4 for layer in layers) // self.ranks
        return states + sum(
            self.layer_token_bytes(layer) * min(self.context, layer.window or self.context) for layer in layers
        )

    @property
    def cache(self) -> int:
        return self.concurrency * self.sequence_bytes

    @property
    def step_tokens(self) -> int:
        return max(self.concurrency, min(self.chunk, self.context * self.concurrency))

    @property
    def activations(self) -> int:
        """Peak working memory. During prefill, a sliding-window layer holds the whole chunk besides its window."""
        model, tokens = self.model, self.step_tokens
        beyond = (
            self.layer_token_bytes(layer) * min(tokens, self.context - layer.window)
            for layer in model.layers
            if layer.window
        )
        logits = self.concurrency * int(model.text.vocab_size) * _LOGIT_BYTES
        return (
            max(model.layer_bytes(tokens, self.ranks), model.vision_bytes(tokens))
            + sum(max(0, size) for size in beyond)
            + logits
        )

    @property
    def peak(self) -> int:
        return self.fixed + self.weights + self.cache + self.activations

    def most_sequences(self, budget: int) -> int:
        return _largest(lambda count: replace(self, concurrency=count).peak, budget, MOST)

    def longest_context(self, budget: int) -> int:
        """The longest context that fits, up to the model's limit."""
        return _largest(lambda length: replace(self, context=length).peak, budget, self.model.context_limit or MOST)


def _largest(peak_at: Callable[[int], int], budget: int, limit: int) -> int:
    return bisect_right(range(1, limit + 1), budget, key=peak_at)

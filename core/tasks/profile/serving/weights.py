"""A served model's weights on each GPU: from the safetensors headers, checked against what the config gives."""

import logging
import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from mmtool.core.compute.memory import size_text
from mmtool.core.compute.split import decoder_layers
from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.loading.weights import opened, tensor_files
from mmtool.core.tasks.profile.serving.model import ServedModel, number

log = logging.getLogger(__name__)

_UNQUANTIZED = re.compile(r".*(\.(gate|router|router\.proj|shared_expert_gate|conv1d)\.weight|bias|\.fn)")
_REPLICATED = re.compile(
    r"\.(gate|router|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|kv_proj|indexer|compressor)\."
)
_KEYS_AND_VALUES = re.compile(r"\.[kv]_proj\.")
_TOWER = re.compile(r"vis(ion|ual)|audio|multi_modal_projector|connector")
_ENDS = re.compile(r"(^|\.)(embed_tokens|embed|wte|lm_head|head)\.")
_NOT_LOADED = re.compile(r"(^|\.)mtp|\.attn\.(masked_)?bias$|inv_freq$")
"""The layers for speculative decoding, and buffers that older checkpoints stored."""
_LISTS_OF_EXEMPT = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers", "llm_int8_skip_modules")
_AGREEMENT = 0.1


class Size(NamedTuple):
    bytes: float
    is_matrix: bool


class Split(NamedTuple):
    """How a model is spread over GPUs, and which of its weights are loaded."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    by_experts: bool = False
    has_tower: bool = True
    to_fp8: bool = False


class ServedWeights:
    def __init__(self, model: ServedModel) -> None:
        self._model, self._known = model, dict[Split, int]()
        self._sizes, self.source = self._from_config(model.quantization), "config"
        try:
            stored = self._from_headers()
        except MmtoolError as error:
            log.warning("%s The weights are counted from the config.", error)
            stored = {}
        in_files, expected = (sum(size.bytes for size in sizes.values()) for sizes in (stored, self._sizes))
        if stored and abs(in_files / expected - 1) > _AGREEMENT:
            message = "The files hold %s of weights, and the config gives %s. The larger is counted."
            log.warning(message, size_text(in_files), size_text(expected))
        if in_files >= (1 - _AGREEMENT) * expected:
            self._sizes, self.source = stored, "safetensors headers"

    def on_a_gpu(self, split: Split) -> int:
        """On the fullest. Ranks divide the matrices, except those that every rank needs whole."""
        if split not in self._known:
            self._known[split] = round(self._counted(split))
        return self._known[split]

    def _counted(self, split: Split) -> float:
        kv_heads, in_layers, ends = max(1, *(layer.heads for layer in self._model.layers)), 0.0, [0.0]
        sizes = self._in_fp8 if split.to_fp8 and not self._model.quantization else self._sizes
        experts_share = self._padding(split) / split.tensor / split.data
        for name, (size, is_matrix) in sizes.items():
            if not split.has_tower and _TOWER.search(name):
                continue
            if ".experts." in name:
                size *= experts_share
            elif is_matrix and not _REPLICATED.search(name):
                size /= min(split.tensor, kv_heads) if _KEYS_AND_VALUES.search(name) else split.tensor
            if _ENDS.search(name):
                ends.append(size)
            elif _TOWER.search(name):
                in_layers += size * split.pipeline  # each stage builds it
            else:
                in_layers += size
        if split.pipeline == 1:
            return in_layers + sum(ends)
        depth = len(self._model.layers)
        return in_layers * math.ceil(depth / split.pipeline) / depth + max(ends)

    def _padding(self, split: Split) -> float:
        """The kernels for MXFP4 experts take whole tiles, of 256 across the model's width and 128 across a rank's."""
        text = self._model.text
        if self._model.quantization.get("quant_method") != "mxfp4" and getattr(text, "expert_dtype", "") != "fp4":
            return 1
        width, inner = number(text, "hidden_size"), number(text, "moe_intermediate_size", "intermediate_size")
        share = inner / (1 if split.by_experts else split.tensor * split.data)
        return math.ceil(width / 256) * 256 / width * math.ceil(share / 128) * 128 / share

    def _from_headers(self) -> dict[str, Size]:
        """Floats are counted in the type that they are served in."""
        model, sizes = self._model, {}
        is_tied = getattr(model.config, "tie_word_embeddings", False)
        for name, (dtype, shape) in _headers(model.checkpoint.base).items():
            layer = re.search(r"layers\.(\d+)\.", name)
            is_beyond = layer and int(layer[1]) >= len(model.layers) and not _TOWER.search(name)
            if not (is_beyond or _NOT_LOADED.search(name) or (is_tied and name.endswith("lm_head.weight"))):
                bits = int(found[0]) if (found := re.search(r"\d+", dtype)) else 8
                bits = 8 * model.dtype.itemsize if dtype in ("F32", "BF16", "F16") and "scale" not in name else bits
                sizes[name] = Size(math.prod(shape) * bits / 8, len(shape) > 1)
        return sizes

    @cached_property
    def _in_fp8(self) -> dict[str, Size]:
        return self._from_config({"quant_method": "fp8"})

    def _from_config(self, stated: Mapping[str, Any]) -> dict[str, Size]:
        """Schemes cover the decoder layers' matrices and what they target by name, but no router and none exempt."""
        network, plain_bits = self._model.network, 8 * self._model.dtype.itemsize
        exempt = [name for key in _LISTS_OF_EXEMPT for name in stated.get(key) or ()]
        groups = [group for group in (stated.get("config_groups") or {}).values() if isinstance(group, Mapping)]
        groups.sort(key=lambda group: "Linear" in group.get("targets", ["Linear"]))  # named targets take precedence
        targets = [(_pattern(group.get("targets", ["Linear"])), group) for group in groups]
        in_layers = {id(parameter) for parameter in (decoder_layers(network) or network).parameters()}
        is_exempt, has_fp4_experts = _pattern(exempt).match, getattr(self._model.text, "expert_dtype", "") == "fp4"

        def bits_of(name: str, is_in_layers: bool) -> float:
            spellings = _spellings(name)
            if not stated or _UNQUANTIZED.fullmatch(name) or is_exempt(spellings[0]):
                return plain_bits
            if has_fp4_experts and ".experts." in name:
                return 4.25
            if "config_groups" not in stated:
                return _bits_of(stated, stated, plain_bits) if is_in_layers else plain_bits
            for pattern, group in targets:
                if any(map(pattern.match, spellings)) or (is_in_layers and pattern.match("Linear")):
                    weights = group.get("weights")
                    scheme = weights and {"num_bits": 8, "symmetric": True, **weights}
                    return _bits_of(stated, scheme, plain_bits) if scheme else plain_bits
            return plain_bits

        sizes = {}
        for name, parameter in network.named_parameters():
            bits = bits_of(name, id(parameter) in in_layers) if parameter.ndim > 1 else plain_bits
            sizes[name] = Size(parameter.numel() * bits / 8, parameter.ndim > 1)
        return sizes


def _headers(checkpoint: Checkpoint) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's type and shape. From the hub, only the first bytes of each file are fetched."""
    if checkpoint.is_local:
        tensors: dict[str, tuple[str, list[int]]] = {}
        for path in set(tensor_files(checkpoint).values()):
            with opened(path) as file:
                slices = {name: file.get_slice(name) for name in list(file.keys())}
                tensors |= {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
        return tensors
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(checkpoint.name, revision=checkpoint.revision).files_metadata.values()
    except Exception as error:  # the hub's client has many
        raise MmtoolError(f"Cannot read the safetensors headers of {checkpoint.name}: {describe(error)}.") from error
    return {name: (tensor.dtype, tensor.shape) for file in files for name, tensor in file.tensors.items()}


def _pattern(modules: Iterable[str]) -> re.Pattern[str]:
    """For all that is in any of the modules, which are given by name, by wildcard, or as `re:` and a pattern."""
    patterns = (
        name[3:] if name.startswith("re:") else ".*" + re.escape(name).replace(r"\*", ".*") + r"(\.|$)"
        for name in modules
    )
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def _spellings(parameter: str) -> list[str]:
    """The module's names. transformers stacks a layer's experts, and a checkpoint names each one."""
    name = parameter.removesuffix(".weight")
    return [name, *(name.replace(".experts.", ".experts.0.").replace("gate_up", half) for half in ("gate", "up"))]


def _bits_of(stated: Mapping[str, Any], scheme: Mapping[str, Any], scale_bits: int) -> float:
    """Bits per weight in a scheme, including the weight's share of its group's scale and zero point."""
    method = f"{stated.get('quant_method', '')} {stated.get('quant_algo', '')} {stated.get('format', '')}".lower()
    group = max(0, scheme.get("group_size") or scheme.get("q_group_size") or 0)
    if stated.get("load_in_4bit"):
        return 4.127 if stated.get("bnb_4bit_use_double_quant") else 4.5
    if scheme.get("type") == "float" and scheme.get("num_bits") == 4:
        return 4 + 8 / (group or 16)
    if "fp4" in method and scheme is stated:
        return 4.25 if "mxfp4" in method else 4.5
    bits = scheme.get("num_bits") or scheme.get("bits") or scheme.get("w_bit")
    bits = bits or 8 * bool("fp8" in method or stated.get("load_in_8bit"))
    require(bits, f"The config does not say how many bits the weights have in {method.strip()}.")
    return float(bits + ((scale_bits + bits * (not scheme.get("symmetric"))) / group if group else 0))

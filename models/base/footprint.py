"""Estimating a transformers model's memory use from its config."""

from typing import Any

from torch import Tensor, nn

from mmtool.core.compute.memory import MIB, WeightBytes, layer_working_bytes
from mmtool.core.compute.runtime import Runtime
from mmtool.core.registry.caption_family import TextSizes

_WITHOUT_KEYS = ("linear_attention", "conv", "mamba", "moe", "mlp")
_LOADING_BYTES = 200 * MIB
"""Extra memory while loading: for calibration, and what the allocator retains of converted layers."""


def _first(config: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)


def text_sizes(config: Any) -> TextSizes:
    width, layers = _first(config, "hidden_size", "d_model"), _first(config, "num_hidden_layers", "decoder_layers")
    heads = _first(config, "num_attention_heads", "decoder_attention_heads") or 1
    head = _first(config, "head_dim") or width // heads
    latent = _first(config, "kv_lora_rank") + _first(config, "qk_rope_head_dim") * bool(_first(config, "kv_lora_rank"))
    recurrent = sum(kind in _WITHOUT_KEYS for kind in getattr(config, "layer_types", None) or ())
    caching = layers - recurrent - _first(config, "num_kv_shared_layers")
    cached = caching * (latent or 2 * (_first(config, "num_key_value_heads") or heads) * head)
    mlp = _first(config, "intermediate_size") or 4 * width
    return TextSizes(width, mlp, layers, _first(config, "vocab_size"), cached, head or TextSizes.head)


def weight_bytes(network: nn.Module, config: Any, runtime: Runtime, *, packs: bool, is_derived: bool) -> WeightBytes:
    """`network` has no weights yet. With `packs`, the back end may repack its linear layers, a tied head included.

    `is_derived` weights are dequantized or merged, and so all held in memory before the first is packed.
    """
    size, count = runtime.dtype.itemsize, sum(tensor.numel() for tensor in network.parameters())
    if not runtime.backend.uses_host_memory:
        return WeightBytes(count * size, count * size)
    stored_itemsize = getattr(getattr(config, "dtype", None), "itemsize", 4)
    if not (packs and runtime.packs):  # transformers holds the mapped file and all converted copies
        return WeightBytes(
            count * size, count * size + (0 if stored_itemsize == size else count * stored_itemsize) + _LOADING_BYTES
        )
    weights = [module.weight for module in network.modules() if type(module) is nn.Linear]
    tables = [network.get_input_embeddings().weight] if hasattr(network, "get_input_embeddings") else []  # type: ignore[operator]
    unread = {id(weight): weight.numel() for weight in [*weights, *tables]}  # these stay in the mapped file
    packed = sum(weight.numel() for weight in weights) * (1 if runtime.precision == "int8" else size)
    resident = (count - sum(unread.values())) * size + packed
    largest = 0 if runtime.precision == "int8" else max(weight.numel() for weight in weights) * (size + stored_itemsize)
    derived_bytes = (
        count * (stored_itemsize if runtime.precision == "int8" else size + stored_itemsize) if is_derived else 0
    )
    resident += sum(table.numel() for table in tables) * size if is_derived else 0
    return WeightBytes(resident, max(resident, derived_bytes) + largest + _LOADING_BYTES)


def vision_bytes(config: Any, pixels: Tensor | None, runtime: Runtime, workers: int | None) -> int:
    """`workers` is the number of views that a fused tower runs in parallel, or None for an unfused tower."""
    width, patch = _first(config, "embed_dim", "hidden_size"), _first(config, "patch_size")
    if not isinstance(pixels, Tensor) or not patch:
        return 0
    size, mlp = runtime.dtype.itemsize, _first(config, "intermediate_size") or 4 * width
    patches = len(pixels) if pixels.ndim == 2 else pixels.numel() // (3 * patch**2)
    view = pixels.shape[-2:].numel() // patch**2
    at_once = min(patches, workers * view) if workers and not runtime.backend.batches_views else patches
    # Without a fused tower, every layer's output may be kept, to choose the features from.
    kept_outputs = 5 if workers else 2 + _first(config, "num_hidden_layers")
    working = layer_working_bytes(at_once, width, mlp, size)
    if workers and runtime.precision == "int8":  # the int8 MLP processes one block of rows at a time
        in_mlp = min(at_once, runtime.ops.row_block())
        working = layer_working_bytes(at_once, width, 0, size) + layer_working_bytes(in_mlp, 0, mlp, size)
    return working + kept_outputs * patches * width * size + 2 * pixels.numel() * size

"""Fusing the blocks of transformers' vision towers in place. The rest of each tower is unchanged."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from mmtool.core.compute.backends.ops import ACTIVATIONS, Ops
from mmtool.models.layers.encoder import BlockParts, FusedBlock

_CLIP_LIKE = ("CLIPEncoderLayer", "SiglipEncoderLayer", "Idefics3EncoderLayer", "SmolVLMEncoderLayer")
_QWEN = ("Qwen2VLVisionBlock", "Qwen2_5_VLVisionBlock", "Qwen3VLVisionBlock", "Qwen3VLMoeVisionBlock")


def fuse_tower(model: nn.Module, config: Any, ops: Ops, patches: int) -> bool:
    """Returns whether any block was fused. In int8, the tower's next input is its calibration data."""
    layers = [module for module in model.modules() if type(module).__name__ in (*_CLIP_LIKE, *_QWEN)]
    if not layers or config.hidden_act not in ACTIVATIONS:
        return False
    for layer in layers:
        is_qwen = type(layer).__name__ in _QWEN
        parts = (_qwen_parts if is_qwen else _clip_parts)(layer, config.hidden_act)
        for name in [name for name, _ in layer.named_children()]:  # so that no weight is held twice
            delattr(layer, name)
        # The module itself stays, because transformers collects hidden states by hooks on its class.
        block = FusedBlock(parts, ops, rows=patches, calibrated=True)
        vars(layer)["forward"] = partial(_qwen_forward if is_qwen else _clip_forward, block)
    return True


def _clip_parts(layer: Any, activation: str) -> BlockParts:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return BlockParts(
        layer.layer_norm1,
        qkv,
        attention.out_proj,
        layer.layer_norm2,
        [mlp.fc1],
        mlp.fc2,
        activation,
        attention.num_heads,
    )


def _clip_forward(
    block: FusedBlock, hidden_states: Tensor, attention_mask: Tensor | None = None, **_: object
) -> Tensor:
    result: Tensor = block(hidden_states, mask=attention_mask)
    return result


def _qwen_parts(layer: Any, activation: str) -> BlockParts:
    *up, down = (child for child in layer.mlp.children() if isinstance(child, nn.Linear))
    return BlockParts(
        layer.norm1, [layer.attn.qkv], layer.attn.proj, layer.norm2, up, down, activation, layer.attn.num_heads
    )


def _qwen_forward(
    block: FusedBlock,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **_: object,
) -> Tensor:
    cos, sin = position_embeddings
    result: Tensor = block(hidden_states[None], (cos.float(), sin.float()), cu_seqlens.diff().tolist())
    return result[0]

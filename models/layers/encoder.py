"""A pre-norm transformer block for vision towers: SigLIP's, CLIP's, DINOv2's, Qwen-VL's and Prithvi's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends.ops import ACTIVATIONS, Heads, Ops, Prologue, plain_linear
from mmtool.models.layers.norms import prologue_of

_CLIP_LIKE = ("CLIPEncoderLayer", "SiglipEncoderLayer", "Idefics3EncoderLayer", "SmolVLMEncoderLayer")
_QWEN = ("Qwen2VLVisionBlock", "Qwen2_5_VLVisionBlock", "Qwen3VLVisionBlock", "Qwen3VLMoeVisionBlock")
_DINO = "Dinov2Layer"


@dataclass(frozen=True)
class BlockParts:
    """The modules that a block is made from. With two `up` layers, the MLP is gated."""

    first_norm: nn.Module
    qkv: Sequence[nn.Linear]
    out: nn.Linear
    second_norm: nn.Module
    up: Sequence[nn.Linear]
    down: nn.Linear
    activation: str
    heads: int


class FusedBlock(nn.Module):
    def __init__(self, parts: BlockParts, ops: Ops, *, rows: int = 0, calibrated: bool = False) -> None:
        """`rows` is the usual number of positions. With `calibrated`, the first call must be on sample data."""
        super().__init__()
        size = parts.out.weight.shape[1] // parts.heads
        project = partial(ops.projection, rows=rows, calibrated=calibrated)
        self._ops, self._heads, self._is_new = ops, Heads(parts.heads, parts.heads, size, size**-0.5), True
        self.qkv = project(parts.qkv, prologue_of(parts.first_norm, ops.dtype))
        self.out = project([parts.out], Prologue())
        self.up = project(parts.up, prologue_of(parts.second_norm, ops.dtype))
        self.down = project([parts.down], Prologue(parts.activation, gated=len(parts.up) == 2))

    def forward(
        self,
        hidden: Tensor,
        rope: tuple[Tensor, Tensor] | None = None,
        windows: Sequence[Tensor] = (),
        mask: Tensor | None = None,
    ) -> Tensor:
        """`hidden` is (images, positions, width), and is not modified. Attention stays within `windows`, if any.

        Each of those is (windows, positions): the indexes of all the windows of one length, which share a call.
        """
        mixed = self.qkv(hidden)
        if rope is not None:
            self._ops.rope_(mixed, self._heads, *rope)
        if windows:
            attended = torch.empty_like(hidden[0])
            for indexes in windows:
                attended[indexes] = self._ops.full_attention(mixed[0, indexes], self._heads)
        else:
            attended = self._ops.full_attention(mixed, self._heads, mask).flatten(0, 1)
        step = len(attended) if self._is_new else self._ops.row_block()  # calibration needs all rows
        self._is_new = False
        blocks = []
        for part, residual in zip(torch.split(attended, step), torch.split(hidden.flatten(0, 1), step), strict=True):
            block = self.out(part, residual.clone())
            blocks.append(self.down(self.up(block), block))
        return (blocks[0] if len(blocks) == 1 else torch.cat(blocks)).view(hidden.shape)


def fuse_tower(model: nn.Module, config: Any, ops: Ops, patches: int) -> bool:
    """Returns whether any block was fused. In int8, the tower's next input is its calibration data."""
    layers = [module for module in model.modules() if type(module).__name__ in (*_CLIP_LIKE, *_QWEN, _DINO)]
    if not layers or config.hidden_act not in ACTIVATIONS:
        return False
    for layer in layers:
        is_qwen, is_dino = type(layer).__name__ in _QWEN, type(layer).__name__ == _DINO
        parts = (_qwen_parts if is_qwen else _dino_parts if is_dino else _clip_parts)(layer, config.hidden_act)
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


def _dino_parts(layer: Any, activation: str) -> BlockParts:
    """Each LayerScale is folded into the projection before it."""

    def scaled(linear: nn.Linear, scale: Any) -> nn.Linear:
        weight, bias = linear.weight * scale.lambda1[:, None], linear.bias * scale.lambda1
        return plain_linear(weight, bias, weight.dtype)

    attention, (*up, down) = layer.attention, (child for child in layer.mlp.children() if isinstance(child, nn.Linear))
    return BlockParts(
        layer.norm1,
        [attention.q_proj, attention.k_proj, attention.v_proj],
        scaled(attention.o_proj, layer.layer_scale1),
        layer.norm2,
        up,
        scaled(down, layer.layer_scale2),
        "silu" if len(up) == 2 else activation,
        attention.num_attention_heads,
    )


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
    result: Tensor = block(hidden_states[None], (cos.float(), sin.float()), _windows(cu_seqlens))
    return result[0]


@lru_cache(2)
def _windows(bounds: Tensor) -> list[Tensor]:
    """Cached by the tensor's identity: reading it waits for the device, and a tower's blocks share two of them."""
    if len(bounds) == 2:
        return []
    starts_by_length = defaultdict(list)
    for start, end in pairwise(bounds.tolist()):
        starts_by_length[end - start].append(start)
    return [
        (torch.tensor(starts)[:, None] + torch.arange(length)).to(bounds.device)
        for length, starts in starts_by_length.items()
    ]

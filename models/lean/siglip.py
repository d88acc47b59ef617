"""A SigLIP encoder layer with fused projections, which works in place."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.kernels import fused_linear, gelu_in_place


def fits(config: Any) -> bool:
    return bool(config.hidden_act == "gelu_pytorch_tanh")


class LeanSiglipLayer(nn.Module):
    def __init__(self, layer: Any, precision: str) -> None:
        super().__init__()
        attention = layer.self_attn
        self.heads = attention.num_heads
        self.first_norm, self.second_norm = layer.layer_norm1, layer.layer_norm2
        self.qkv = fused_linear([attention.q_proj, attention.k_proj, attention.v_proj], precision)
        self.out = fused_linear([attention.out_proj], precision)
        self.up = fused_linear([layer.mlp.fc1], precision)
        self.down = fused_linear([layer.mlp.fc2], precision)

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **_: object) -> Tensor:
        if hidden.is_cpu and len(hidden) > 1 and attention_mask is None:
            for view in torch.split(hidden, 1):  # one view fills a CPU's cores, and more only leave its caches
                view.copy_(self(view))
            return hidden
        mixed = self.qkv(self.first_norm(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(mixed[0], mixed[1], mixed[2], attention_mask)
        hidden = self.out(attended.transpose(1, 2).flatten(2)).add_(hidden)
        result: Tensor = self.down(gelu_in_place(self.up(self.second_norm(hidden)), "tanh")).add_(hidden)
        return result

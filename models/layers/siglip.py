"""SigLIP's encoder layers with fused projections, which work in place."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.layers import fused_linear, gelu_in_place
from mmtool.core.compute.threads import in_lanes


def fits(config: Any) -> bool:
    return bool(config.hidden_act == "gelu_pytorch_tanh")


class LeanSiglipLayer(nn.Module):
    def __init__(self, layer: Any, precision: str, patches: int = 0) -> None:
        super().__init__()
        attention = layer.self_attn
        self.heads = attention.num_heads
        self.first_norm, self.second_norm = layer.layer_norm1, layer.layer_norm2
        self.qkv = fused_linear([attention.q_proj, attention.k_proj, attention.v_proj], precision, patches)
        self.out = fused_linear([attention.out_proj], precision, patches)
        self.up = fused_linear([layer.mlp.fc1], precision, patches)
        self.down = fused_linear([layer.mlp.fc2], precision, patches)

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **_: object) -> Tensor:
        mixed = self.qkv(self.first_norm(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(mixed[0], mixed[1], mixed[2], attention_mask)
        hidden = self.out(attended.transpose(1, 2).flatten(2)).add_(hidden)
        result: Tensor = self.down(gelu_in_place(self.up(self.second_norm(hidden)), "tanh")).add_(hidden)
        return result


class LeanSiglip(nn.Module):
    """All of the layers as one. On a CPU each view goes through them alone, since more would only leave its caches."""

    def __init__(self, layers: nn.ModuleList, precision: str, patches: int = 0) -> None:
        """The list gives up its layers one by one, so that no weight is held twice."""
        super().__init__()
        self.layers = nn.ModuleList(LeanSiglipLayer(layers.pop(0), precision, patches) for _ in range(len(layers)))

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **_: object) -> Tensor:
        if hidden.is_cpu and attention_mask is None:
            return torch.cat(in_lanes(self._through, torch.split(hidden, 1)))
        return self._through(hidden, attention_mask)

    def _through(self, hidden: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, attention_mask)
        return hidden

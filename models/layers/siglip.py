"""SigLIP's encoder layers with fused projections, which work in place."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.layers import fused_linear
from mmtool.core.compute.runtime import Runtime


def fits(config: Any) -> bool:
    return bool(config.hidden_act == "gelu_pytorch_tanh")


class _Layer(nn.Module):
    def __init__(self, layer: Any, runtime: Runtime, patches: int = 0) -> None:
        super().__init__()
        attention, linear = layer.self_attn, partial(runtime.linear, rows=patches)
        self.backend = runtime.backend
        self.heads = attention.num_heads
        self.first_norm, self.second_norm = layer.layer_norm1, layer.layer_norm2
        self.qkv = fused_linear([attention.q_proj, attention.k_proj, attention.v_proj], linear)
        self.out = fused_linear([attention.out_proj], linear)
        self.up = fused_linear([layer.mlp.fc1], linear)
        self.down = fused_linear([layer.mlp.fc2], linear)

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **_: object) -> Tensor:
        mixed = self.qkv(self.first_norm(hidden)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(mixed[0], mixed[1], mixed[2], attention_mask)
        hidden = self.out(attended.transpose(1, 2).flatten(2)).add_(hidden)
        result: Tensor = self.down(self.backend.tanh_gelu_(self.up(self.second_norm(hidden)))).add_(hidden)
        return result


class FusedSiglip(nn.Module):
    """All of the layers as one. The back end decides whether views go through them together or side by side."""

    def __init__(self, layers: nn.ModuleList, runtime: Runtime, patches: int = 0) -> None:
        """The list gives up its layers one by one, so that no weight is held twice."""
        super().__init__()
        self.backend = runtime.backend
        self.layers = nn.ModuleList(_Layer(layers.pop(0), runtime, patches) for _ in range(len(layers)))

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None, **_: object) -> Tensor:
        if attention_mask is None:
            return self.backend.map_views(self._through, hidden)
        return self._through(hidden, attention_mask)

    def _through(self, hidden: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, attention_mask)
        return hidden

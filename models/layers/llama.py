"""A Llama decoder with fused projections, and without the bookkeeping that transformers does for every token."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.layers import fused_linear, quantize_on_the_way, rms_norm
from mmtool.core.engine.kv_cache import LayerStates, SlotCache

_ONE = torch.ones(())


def fits(config: Any) -> bool:
    return bool(config.model_type == "llama" and config.hidden_act == "silu")


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """On CPUs this beats torch's attention for so few queries, and a row's sums do not depend on the mask's width.

    That matters in int8, where the last bit of one value can move its rounding, and from there the whole answer.
    """
    if not queries.is_cpu or queries.dtype != torch.float32:
        return functional.scaled_dot_product_attention(queries, keys, values, mask)
    rows, heads, width, size = values.shape
    shares = (queries * size**-0.5 @ keys.mT).add_(mask).softmax(-1)
    room = values.stride(1) // size
    table = values.as_strided(((rows * heads - 1) * room + width, size), (size, 1))
    places = _places(rows * heads, queries.shape[2], width, room)
    return functional.embedding_bag(places, table, mode="sum", per_sample_weights=shares.view(-1, width))


@lru_cache(1)
def _places(heads: int, group: int, width: int, room: int) -> Tensor:
    return (torch.arange(heads).repeat_interleave(group)[:, None] * room + torch.arange(width)).int()


class _Layer(nn.Module):
    def __init__(self, layer: Any, config: Any, precision: str | None) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.first_norm, self.second_norm = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.epsilon = config.rms_norm_eps
        self.qkv = fused_linear([attention.q_proj, attention.k_proj, attention.v_proj], precision)
        self.out = fused_linear([attention.o_proj], precision)
        self.gate_up = fused_linear([mlp.gate_proj, mlp.up_proj], precision)
        self.down = fused_linear([mlp.down_proj], precision)

    def project(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(rows, positions, width) -> queries, keys and values, each (rows, heads, positions, head size)."""
        mixed = self.qkv(rms_norm(hidden, self.first_norm, self.epsilon))
        mixed = mixed.view(*hidden.shape[:2], self.heads + 2 * self.kv_heads, -1).transpose(1, 2)
        turning, values = mixed[:, : -self.kv_heads], mixed[:, -self.kv_heads :]
        turned = turning.roll(turning.shape[-1] // 2, -1).mul_(sin).add_(turning * cos)
        return turned[:, : self.heads], turned[:, self.heads :], values

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self.out(attended).add_(hidden)
        normed = rms_norm(hidden, self.second_norm, self.epsilon)
        gate, up = self.gate_up(normed).chunk(2, dim=-1)
        # SiLU by its parts, because torch's own rounds a value differently at the end of a thread's share.
        gated = gate.div(gate.neg().exp_().add_(_ONE)) if gate.is_cpu else functional.silu(gate)
        result: Tensor = self.down(gated.mul_(up)).add_(hidden)
        return result

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, states: list[LayerStates], last_only: bool = False
    ) -> Tensor:
        """Whole prompts. Their keys and values are added to `states`."""
        queries, keys, values = self.project(hidden, cos, sin)
        states.append((keys.contiguous(), values.contiguous()))
        if last_only:
            queries, hidden = queries[:, :, -1:], hidden[:, -1:]
        attended = functional.scaled_dot_product_attention(
            queries, *states[-1], is_causal=not last_only, enable_gqa=True
        )
        return self.finish(hidden, attended.transpose(1, 2).flatten(2))


class LeanLlama(nn.Module):
    def __init__(self, decoder: Any, head: nn.Linear, precision: str, example: list[int]) -> None:
        """The decoder gives up its layers one by one, so that no weight is held twice.

        In int8, the `example` tokens show each layer which of its channels are large.
        """
        super().__init__()
        self.embed, self.rotary, self.norm = decoder.embed_tokens, decoder.rotary_emb, decoder.norm
        self._layers: list[_Layer] = []
        hidden = self.embed(torch.tensor([example], device=head.weight.device))
        angles = self._angles(hidden, torch.arange(len(example), device=hidden.device)[None])
        while decoder.layers:
            layer = _Layer(decoder.layers.pop(0), decoder.config, None if precision == "int8" else precision)
            if precision == "int8":
                hidden = quantize_on_the_way(layer, partial(layer, hidden, *angles, []))
            self._layers.append(layer)
        self.head = fused_linear([head], precision) if head.weight.is_cpu else head

    def prefill(self, hidden: Tensor) -> tuple[Tensor, list[LayerStates]]:
        """(rows, positions, width) embeddings -> the last position's logits, and every layer's keys and values."""
        cos, sin = self._angles(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        states: list[LayerStates] = []
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, states, last_only=layer is self._layers[-1])
        return self.head(self.norm(hidden[:, -1])), states

    def step(self, tokens: Tensor, positions: Tensor, cache: SlotCache) -> Tensor:
        hidden = self.embed(tokens[:, None])
        cos, sin = self._angles(hidden, positions[:, None])
        mask = cache.mask(hidden.dtype)
        for index, layer in enumerate(self._layers):
            queries, keys, values = layer.project(hidden, cos, sin)
            # The heads that share a key pose as positions of one head, so that each key is read once.
            grouped = queries.reshape(len(tokens), layer.kv_heads, -1, queries.shape[-1])
            attended = _attend(grouped, *cache.update(keys, values, index), mask)
            hidden = layer.finish(hidden, attended.reshape(len(tokens), 1, -1))
        logits: Tensor = self.head(self.norm(hidden[:, 0]))
        return logits

    def _angles(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The sine carries the sign that rotating by halves would give."""
        cos, sin = self.rotary(hidden, positions)
        first, second = sin.chunk(2, dim=-1)
        return cos[:, None], torch.cat([-first, second], dim=-1)[:, None]

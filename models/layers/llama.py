"""A Llama decoder with fused projections, and without the bookkeeping that transformers does for every token."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends.base import Backend, plain_linear
from mmtool.core.compute.layers import LinearFactory, calibrate_int8, fused_linear
from mmtool.core.compute.runtime import Runtime
from mmtool.core.registry.caption_family import KVCache, LayerStates


def fits(config: Any) -> bool:
    return bool(config.model_type == "llama" and config.hidden_act == "silu")


def apply_rope(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return heads.roll(heads.shape[-1] // 2, -1).mul_(signed_sin).add_(heads * cos)


class _Layer(nn.Module):
    def __init__(self, layer: Any, config: Any, backend: Backend, linear: LinearFactory) -> None:
        super().__init__()
        self.backend = backend
        attention, mlp = layer.self_attn, layer.mlp
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.first_norm, self.second_norm = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.epsilon = config.rms_norm_eps
        self.qkv = fused_linear([attention.q_proj, attention.k_proj, attention.v_proj], linear)
        self.out = fused_linear([attention.o_proj], linear)
        self.gate_up = fused_linear([mlp.gate_proj, mlp.up_proj], linear)
        self.down = fused_linear([mlp.down_proj], linear)

    def project(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(rows, positions, width) -> queries, keys and values, each (rows, heads, positions, head size)."""
        mixed = self.qkv(self.backend.rms_norm(hidden, self.first_norm, self.epsilon))
        mixed = mixed.view(*hidden.shape[:2], self.heads + 2 * self.kv_heads, -1).transpose(1, 2)
        rotated = apply_rope(mixed[:, : -self.kv_heads], cos, sin)
        return rotated[:, : self.heads], rotated[:, self.heads :], mixed[:, -self.kv_heads :]

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self.out(attended).add_(hidden)
        normed = self.backend.rms_norm(hidden, self.second_norm, self.epsilon)
        gate, up = self.gate_up(normed).chunk(2, dim=-1)
        result: Tensor = self.down(self.backend.silu(gate).mul_(up)).add_(hidden)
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


class FusedLlama(nn.Module):
    def __init__(self, decoder: Any, head: nn.Linear, runtime: Runtime, example: list[int]) -> None:
        """The decoder gives up its layers one by one, so that no weight is held twice.

        In int8, the `example` tokens are the calibration data for SmoothQuant.
        """
        super().__init__()
        self.embed, self.rotary, self.norm = decoder.embed_tokens, decoder.rotary_emb, decoder.norm
        self._layers: list[_Layer] = []
        hidden = self.embed(torch.tensor([example], device=head.weight.device))
        angles = self._angles(hidden, torch.arange(len(example), device=hidden.device)[None])
        int8 = runtime.precision == "int8"
        while decoder.layers:
            layer = _Layer(
                decoder.layers.pop(0), decoder.config, runtime.backend, plain_linear if int8 else runtime.linear
            )
            if int8:
                hidden = calibrate_int8(layer, partial(layer, hidden, *angles, []))
            self._layers.append(layer)
        self.head = runtime.linear(head.weight, head.bias)

    def prefill(self, hidden: Tensor) -> tuple[Tensor, list[LayerStates]]:
        """(rows, positions, width) embeddings -> the last position's logits, and every layer's keys and values."""
        cos, sin = self._angles(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        states: list[LayerStates] = []
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, states, last_only=layer is self._layers[-1])
        return self.head(self.norm(hidden[:, -1])), states

    def step(self, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
        hidden = self.embed(tokens[:, None])
        cos, sin = self._angles(hidden, positions[:, None])
        mask = cache.mask(hidden.dtype)
        for index, layer in enumerate(self._layers):
            queries, keys, values = layer.project(hidden, cos, sin)
            # GQA: fold each group's query heads into the sequence axis, so that each key is read once.
            grouped = queries.reshape(len(tokens), layer.kv_heads, -1, queries.shape[-1])
            attended = layer.backend.decode_attention(grouped, *cache.update(keys, values, index), mask)
            hidden = layer.finish(hidden, attended.reshape(len(tokens), 1, -1))
        logits: Tensor = self.head(self.norm(hidden[:, 0]))
        return logits

    def _angles(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's tables. The sine carries the sign of `rotate_half`."""
        cos, sin = self.rotary(hidden, positions)
        first, second = sin.chunk(2, dim=-1)
        return cos[:, None], torch.cat([-first, second], dim=-1)[:, None]

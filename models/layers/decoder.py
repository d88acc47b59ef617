"""A decoder of Llama's kind with fused projections: Llama, Mistral, Qwen2, Qwen3 and Gemma 3."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends.ops import ACTIVATIONS, Heads, Ops, Prologue
from mmtool.core.compute.split import moved
from mmtool.core.registry.caption_family import KVCache, LayerStates
from mmtool.models.layers.norms import prologue_of

_MODEL_TYPES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "qwen3_vl_text",
    "gemma3_text",
)
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
_CACHED_PREFIXES = 4

T = TypeVar("T")
Angles = tuple[Tensor, Tensor]
"""RoPE's cosines and sines, each (rows, positions, head size)."""


def fits(config: Any) -> bool:
    plain = not any(getattr(config, name, None) for name in _UNSUPPORTED)
    whole_rope = "partial_rotary_factor" not in str(getattr(config, "rope_parameters", ""))
    return config.model_type in _MODEL_TYPES and _activation(config) in ACTIVATIONS and plain and whole_rope


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _activation(config: Any) -> str:
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


@dataclass(frozen=True)
class PromptBatch:
    """Prompts of one length, or padded to it."""

    embeddings: Tensor
    """(rows, positions, width)."""
    positions: Tensor
    """(rows, positions), or for M-RoPE (3, rows, positions)."""
    image_spans: Tensor | None = None
    """(rows, positions): 0 for text, and one number for all positions that attend to each other in both directions."""
    deepstack: Sequence[Tensor] = ()
    """Like `embeddings`, to be added after each of the first layers."""
    ancestors: Tensor | None = None
    """For tree attention, (positions, positions): [i, j] is true if j is i or an ancestor of i."""

    def part(self, rows: slice, columns: slice) -> "PromptBatch":
        spans = None if self.image_spans is None else self.image_spans[rows, columns]
        deepstack = [level[rows, columns] for level in self.deepstack]
        return PromptBatch(self.embeddings[rows, columns], self.positions[..., rows, columns], spans, deepstack)


class _Layer(nn.Module):
    def __init__(self, layer: Any, config: Any, kind: str, ops: Ops) -> None:
        super().__init__()
        attention, mlp, project = layer.self_attn, layer.mlp, partial(ops.projection, calibrated=True)
        norms = {
            name: prologue_of(norm, ops.dtype) for name, norm in layer.named_children() if name.endswith("layernorm")
        }
        window = config.sliding_window if kind == "sliding_attention" else None
        self.ops, self.kind, self.device = ops, kind, attention.q_proj.weight.device
        self.heads = heads = Heads(
            config.num_attention_heads, config.num_key_value_heads, head_size(config), attention.scaling, window
        )
        self.qk_norm = None
        if hasattr(attention, "q_norm"):
            query_norm, key_norm = (prologue_of(norm, ops.dtype) for norm in (attention.q_norm, attention.k_norm))
            assert query_norm.weight is not None
            assert key_norm.weight is not None
            weights = torch.cat([query_norm.weight.expand(heads.queries, -1), key_norm.weight.expand(heads.keys, -1)])
            self.qk_norm = replace(query_norm, weight=weights)
        # Gemma 3 also normalises each branch's output ("sandwich norm"), and so names its norms differently.
        is_sandwich = "pre_feedforward_layernorm" in norms
        self.after_attention = norms["post_attention_layernorm"] if is_sandwich else None
        self.after_mlp = norms.get("post_feedforward_layernorm")
        self.qkv = project([attention.q_proj, attention.k_proj, attention.v_proj], norms["input_layernorm"])
        self.out = project([attention.o_proj], Prologue())
        self.gate_up = project(
            [mlp.gate_proj, mlp.up_proj],
            norms["pre_feedforward_layernorm" if is_sandwich else "post_attention_layernorm"],
        )
        self.down = project([mlp.down_proj], Prologue(_activation(config), gated=True))

    def received(self, hidden: Tensor) -> Tensor:
        return hidden if hidden.device == self.device else hidden.to(self.device)

    def project(self, hidden: Tensor, angles: Angles) -> Tensor:
        mixed: Tensor = self.qkv(hidden)
        self.ops.rope_(mixed, self.heads, *angles, self.qk_norm)
        return mixed

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer after attention. It may overwrite `hidden`."""
        hidden = self._added(self.out, attended, self.after_attention, hidden)
        return self._added(self.down, self.gate_up(hidden), self.after_mlp, hidden)

    def _added(self, projection: nn.Module, rows: Tensor, norm: Prologue | None, hidden: Tensor) -> Tensor:
        result: Tensor = (
            projection(rows, hidden) if norm is None else self.ops.apply(norm, projection(rows)).add_(hidden)
        )
        return result


class FusedDecoder(nn.Module):
    def __init__(self, decoder: Any, head: nn.Linear, ops: Ops, example: Tensor) -> None:
        """The weights are moved out of `decoder` layer by layer, so that none is held twice.

        In int8, the (1, positions) `example` tokens are the calibration data for SmoothQuant.
        """
        super().__init__()
        config, self._ops = decoder.config, ops
        default_kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
        kinds = getattr(config, "layer_types", None) or [default_kind] * len(decoder.layers)
        self._rotary, self._rope_by_kind = decoder.rotary_emb, config.model_type == "gemma3_text"
        # Left in its stored type, so that only the rows in use are read.
        self._table = decoder.embed_tokens.weight.detach()
        self._embedding_scale = config.hidden_size**0.5 if config.model_type == "gemma3_text" else 1
        self._cache_dtype = ops.cache_dtype(head_size(config))
        self._layers = [_Layer(decoder.layers.pop(0), config, kind, ops) for kind in kinds]
        self._head = ops.projection([head], prologue_of(decoder.norm, ops.dtype), calibrated=True)
        self._prefixes: dict[tuple[int, ...], list[LayerStates]] = {}
        del decoder.embed_tokens
        if ops.quantizes:
            batch = PromptBatch(self.embed(example), torch.arange(example.shape[1])[None])
            self._head(self._through(batch, None, None, last_only=False))

    def embed(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self._table).to(self._ops.dtype)
        return rows if self._embedding_scale == 1 else rows * torch.tensor(self._embedding_scale, dtype=rows.dtype)

    def prefill(
        self, batch: PromptBatch, prefix: tuple[int, ...] = (), padding: Tensor | None = None
    ) -> tuple[Tensor, list[LayerStates]]:
        """The last position's logits, and every layer's keys and values.

        Prefix caching: `prefix` is the text tokens with which all of the prompts begin. It is computed only once.
        `padding` is the number of positions that follow each prompt's last.
        """
        if prefix and prefix not in self._prefixes:
            self._prefixes = dict(list(self._prefixes.items())[1 - _CACHED_PREFIXES :])
            computed: list[LayerStates] = []
            self._through(batch.part(slice(1), slice(len(prefix))), None, computed)
            self._prefixes[prefix] = computed
        states: list[LayerStates] = []
        rest = batch.part(slice(None), slice(len(prefix), None))
        hidden = self._through(rest, self._prefixes.get(prefix), states, last_only=padding is None)
        last = (
            hidden[:, -1] if padding is None else hidden[torch.arange(len(hidden), device=hidden.device), -1 - padding]
        )
        return self._head(last), states

    def branch_out(self, batch: PromptBatch, past: list[LayerStates], wanted: Tensor) -> Tensor:
        """The logits at the `wanted` positions of one row that continues `past`."""
        logits: Tensor = self._head(self._through(batch, past, None, last_only=False)[0, wanted])
        return logits

    def step(self, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
        hidden, ops = self.embed(tokens[:, None]), self._ops
        angles_for, mask_for = self._angles(hidden, positions[:, None]), _by_device(partial(cache.mask, hidden.dtype))
        for index, layer in enumerate(self._layers):
            hidden = layer.received(hidden)
            mixed, heads = layer.project(hidden, angles_for(layer.device, layer.kind)), layer.heads
            if self._cache_dtype != ops.dtype and (stored := cache.storage(index)):
                attended = ops.attend_in_cache(mixed, heads, *stored)
            elif (fused := cache.attend(mixed, heads, index)) is not None:
                attended = fused
            else:
                queries, keys, values = heads.split(mixed)
                # GQA: fold each group's query heads into the sequence axis, so that each key is read once.
                grouped = queries.reshape(len(tokens), heads.keys, -1, heads.size)
                attended = ops.decode_attention(
                    grouped, *cache.update(keys, values, index), mask_for(layer.device, heads.window), heads.scale
                )
            hidden = layer.finish(hidden, attended.reshape(len(tokens), 1, -1))
        logits: Tensor = self._head(hidden[:, 0].to(tokens.device))
        return logits

    def _through(
        self,
        batch: PromptBatch,
        past: list[LayerStates] | None,
        states: list[LayerStates] | None,
        last_only: bool = True,
    ) -> Tensor:
        """Each layer's keys and values, the `past` ones included, are added to `states`."""
        hidden = batch.embeddings.clone(memory_format=torch.contiguous_format)
        angles_for = self._angles(hidden, batch.positions)
        mask_for = _by_device(partial(_prompt_mask, batch, past[0][0].shape[2] if past else 0))
        for index, layer in enumerate(self._layers):
            hidden = layer.received(hidden)
            queries, *new = layer.heads.split(layer.project(hidden, angles_for(layer.device, layer.kind)))
            if past:
                new = [
                    torch.cat([cached.expand(len(current), -1, -1, -1), current], dim=2)
                    for cached, current in zip(past[index], new, strict=True)
                ]
            keys, values = (tensor.contiguous() for tensor in new)
            if states is not None:
                states.append((self._stored(keys), self._stored(values)))
            mask = mask_for(layer.device, layer.heads.window)
            if last_only and layer is self._layers[-1] and index >= len(batch.deepstack):
                queries, hidden = queries[:, :, -1:], hidden[:, -1:].contiguous()
                mask = mask if mask is None else mask[..., -1:, :]
            hidden = layer.finish(hidden, self._ops.prefill_attention(queries, keys, values, mask, layer.heads.scale))
            if index < len(batch.deepstack):
                hidden += layer.received(batch.deepstack[index])
        return hidden.to(batch.embeddings.device)

    def _stored(self, states: Tensor) -> Tensor:
        if states.dtype == self._cache_dtype:
            return states
        limits = torch.finfo(self._cache_dtype)
        return states.to(self._cache_dtype).clamp_(limits.min, limits.max)

    def _angles(self, hidden: Tensor, positions: Tensor) -> Callable[[torch.device, str], Angles]:
        if self._rope_by_kind:
            return _by_device(partial(self._rotary, hidden, positions))
        angles = self._rotary(hidden, positions)
        return _by_device(lambda _: angles)


def _by_device(make: Callable[[Any], T]) -> Callable[[torch.device, Any], T]:
    """What layers share is made once, and copied once to each device that they are on."""
    once = functools.cache(make)
    return functools.cache(lambda device, argument: moved(once(argument), device))


def _prompt_mask(batch: PromptBatch, past: int, window: int | None) -> Tensor | None:
    """Which keys each position sees. None stands for the plain causal mask."""
    length, spans = past + batch.embeddings.shape[1], batch.image_spans
    if (ancestors := batch.ancestors) is not None:
        depths = torch.cat([torch.arange(past, device=ancestors.device), past + ancestors.sum(dim=1) - 1])
        is_near = depths[past:, None] - depths < (window or length)
        return functional.pad(ancestors, (past, 0), value=True) & is_near
    if spans is None and (window is None or window >= length):
        return None
    columns = torch.arange(length, device=batch.embeddings.device)
    distance = columns[past:, None] - columns
    visible = (distance >= 0) & (distance < (window or length))
    if spans is None:
        return visible
    same_image = (spans[:, :, None] == functional.pad(spans, (past, 0))[:, None]) & (spans[:, :, None] > 0)
    return (visible | same_image)[:, None]

"""The operations that fused layers are made of, in plain torch. A back end overrides those that it does better."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends import host

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda rows: rows * torch.sigmoid(1.702 * rows),
    "silu": functional.silu,
}
"""Keyed by transformers' activation names."""


@dataclass(frozen=True)
class Prologue:
    """The function applied to a projection's input: `rms_norm`, `layer_norm`, one of `ACTIVATIONS`, or `identity`."""

    function: str = "identity"
    weight: Tensor | None = None
    bias: Tensor | None = None
    epsilon: float = 0.0
    gated: bool = False
    """Whether the input is twice as wide, and its second half multiplies the activation of the first, as in SwiGLU."""


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer, whose projection gives all queries, then all keys, then all values."""

    queries: int
    keys: int
    size: int
    scale: float
    window: int | None = None

    def split(self, mixed: Tensor) -> tuple[Tensor, ...]:
        """(rows, positions, ...) -> views of the queries, keys and values, each (rows, heads, positions, size)."""
        heads = torch.unflatten(mixed, -1, (-1, self.size)).transpose(1, 2)
        return tuple(torch.split(heads, [self.queries, self.keys, self.keys], dim=1))


class Projection(nn.Module):
    """prologue -> linear layer -> plus the residual, if there is one. That sum may be written over the residual."""

    def __init__(self, prologue: Callable[[Tensor], Tensor], linear: nn.Module) -> None:
        super().__init__()
        self._prologue, self._linear = prologue, linear

    def forward(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        product: Tensor = self._linear(self._prologue(rows))
        return product if residual is None else product.add_(residual)


class CalibratedOnFirstCall(nn.Module):
    """A projection calibrated on its first input.

    That input must be fixed sample data, never a user's, or one item's result would depend on another.
    """

    def __init__(self, prologue: Callable[[Tensor], Tensor], build: Callable[[Tensor], nn.Module]) -> None:
        super().__init__()
        self._prologue = prologue
        self._build: Callable[[Tensor], nn.Module] | None = build

    def forward(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._build:
            flat = rows.flatten(0, -2)
            self._built, self._build = self._build(self._prologue(flat[:: len(flat) // 128 | 1].clone())), None
            vars(self)["forward"] = self._built.forward
        result: Tensor = self._built(rows, residual)
        return result


class Ops:
    quantizes = False

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def linear(self, weight: Tensor, bias: Tensor | None, rows: int = 0) -> nn.Module:
        """Give `rows` if every call will have that many."""
        return plain_linear(weight, bias, self.dtype)

    def projection(
        self, layers: Sequence[nn.Linear], prologue: Prologue, *, rows: int = 0, calibrated: bool = False
    ) -> nn.Module:
        """Fuse layers that share an input into one product, with concatenated outputs. Call it as a `Projection`.

        With `calibrated`, a quantized projection takes its first input as calibration data.
        """
        if calibrated and self.quantizes:
            return CalibratedOnFirstCall(
                partial(self.apply, prologue), partial(self._projection, layers, prologue, rows)
            )
        return self._projection(layers, prologue, rows, None)

    def apply(self, prologue: Prologue, rows: Tensor) -> Tensor:
        """Apply the prologue. An activation may overwrite `rows`."""
        if prologue.function == "layer_norm":
            return functional.layer_norm(rows, rows.shape[-1:], prologue.weight, prologue.bias, prologue.epsilon)
        if prologue.function == "rms_norm":
            assert prologue.weight is not None
            return self.rms_norm(rows, prologue.weight, prologue.epsilon)
        if prologue.gated:
            gate, up = rows.chunk(2, dim=-1)
            return self.activate(prologue.function, gate).mul_(up)
        return rows if prologue.function == "identity" else self.activate(prologue.function, rows)

    def rms_norm(self, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(rows, rows.shape[-1:], weight, epsilon)

    def activate(self, function: str, rows: Tensor) -> Tensor:
        return ACTIVATIONS[function](rows)

    def rope_(self, mixed: Tensor, heads: Heads, cos: Tensor, sin: Tensor, norm: Prologue | None = None) -> None:
        """Rotate the queries and keys of (rows, positions, ...) in place. `norm` has a weight for each head."""
        queries_keys = torch.unflatten(mixed[..., : (heads.queries + heads.keys) * heads.size], -1, (-1, heads.size))
        unrotated = queries_keys.to(cos.dtype)
        if norm is not None and norm.weight is not None:
            unrotated = functional.rms_norm(unrotated, unrotated.shape[-1:], None, norm.epsilon).mul_(norm.weight)
        first, second = unrotated.chunk(2, dim=-1)
        torch.add(
            unrotated * cos[..., None, :], torch.cat([-second, first], dim=-1).mul_(sin[..., None, :]), out=queries_keys
        )

    def full_attention(self, mixed: Tensor, heads: Heads, mask: Tensor | None = None) -> Tensor:
        """Bidirectional: (images, positions, ...) -> (images, positions, width)."""
        queries, keys, values = heads.split(mixed)
        return (
            functional.scaled_dot_product_attention(queries, keys, values, mask, scale=heads.scale)
            .transpose(1, 2)
            .flatten(2)
        )

    def prefill_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        """The last positions of a prompt over all of them, causally if there is no `mask`.

        All are (rows, heads, positions, head size), and the result is (rows, positions, width).
        """
        count, group = queries.shape[2], queries.shape[1] // keys.shape[1]
        if is_causal := mask is None and count > 1:  # torch's causal mask starts at the first key, not the last
            queries = functional.pad(queries, (0, 0, keys.shape[2] - count, 0))
        if not keys.is_cpu and (mask is not None or keys.dtype == torch.float32):  # GQA is then not fused before 2.14
            keys, values = (states.repeat_interleave(group, dim=1) for states in (keys, values))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )
        return attended[:, :, -count:].transpose(1, 2).flatten(2)

    def decode_attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        """A few queries over a view of the KV cache. All are (rows, heads, positions, head size)."""
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)

    def cache_dtype(self, head_size: int) -> torch.dtype:
        """The KV cache's type. If it differs from `dtype`, a decoding step must use `attend_in_cache`."""
        return self.dtype

    def attend_in_cache(self, mixed: Tensor, heads: Heads, keys: Tensor, values: Tensor, columns: Tensor) -> Tensor:
        """Store a step's keys and values at `columns` of the whole cache, and attend. Returns (rows, 1, width)."""
        raise NotImplementedError

    def row_block(self) -> int:
        """How many positions should go through an MLP at once."""
        return 1 << 30

    def _projection(
        self, layers: Sequence[nn.Linear], prologue: Prologue, rows: int, examples: Tensor | None
    ) -> nn.Module:
        return Projection(partial(self.apply, prologue), self.linear(*joined(layers), rows))


def joined(layers: Sequence[nn.Linear]) -> tuple[Tensor, Tensor | None]:
    """The layers' weights and biases, concatenated along the outputs."""
    if len(layers) == 1:
        return layers[0].weight, layers[0].bias
    biases: list[Tensor] = [
        layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers
    ]
    weight = torch.cat(tuple(layer.weight for layer in layers))
    for layer in layers:
        host.release_pages(layer.weight)
    return weight, torch.cat(biases) if any(layer.bias is not None for layer in layers) else None


def plain_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Linear:
    """An `nn.Linear` that shares the tensors if they already have type `dtype`."""
    layer = nn.Linear(1, 1, bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
    return layer

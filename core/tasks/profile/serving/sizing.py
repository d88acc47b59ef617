"""A deployment's memory per device, for an engine with a paged cache and chunked prefill."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

from mmtool.core.compute.backends.coding import FORMATS, code_bytes
from mmtool.core.loading.cache_layout import LayerCache
from mmtool.core.tasks.profile.serving.model import ServedModel

_LOGIT_BYTES = 16
"""Bytes per sequence and vocabulary entry: the logits, and the sampler's copies in float32."""
MOST = 1 << 24
"""The upper bound of the search for the most sequences and the longest context."""


@dataclass(frozen=True)
class Deployment:
    model: ServedModel
    context: int
    concurrency: int
    ranks: int
    cache_kind: str | None
    """A `Coding.kind`, or None for the model's own precision."""
    chunk: int
    """The most tokens in one step."""
    fixed: int
    """Bytes that the engine takes before any model is loaded."""
    weights: int

    def with_format(self, name: str | None) -> "Deployment":
        return replace(self, cache_kind=name and FORMATS[name])

    @property
    def token_bytes(self) -> int:
        """Cache bytes over all layers, for a token that is still inside every sliding window."""
        return sum(map(self.layer_token_bytes, self.model.layers))

    def layer_token_bytes(self, layer: LayerCache) -> int:
        """Cache bytes per token on one rank. Ranks divide the KV heads, and replicate them if there are too few."""
        kind, itemsize = self.cache_kind, self.model.dtype.itemsize
        head = sum(code_bytes(kind, size) if kind else size * itemsize for size in layer.sizes)
        return -(-layer.heads // self.ranks) * head + layer.index_bytes

    @property
    def sequence_bytes(self) -> int:
        itemsize, layers = self.model.dtype.itemsize, self.model.layers
        states = sum(layer.state[0] * itemsize + layer.state[1] * 4 for layer in layers) // self.ranks
        return states + sum(
            self.layer_token_bytes(layer) * min(self.context, layer.window or self.context) for layer in layers
        )

    @property
    def cache(self) -> int:
        return self.concurrency * self.sequence_bytes

    @property
    def step_tokens(self) -> int:
        return max(self.concurrency, min(self.chunk, self.context * self.concurrency))

    @property
    def activations(self) -> int:
        """Peak working memory. During prefill, a sliding-window layer holds the whole chunk besides its window."""
        model, tokens = self.model, self.step_tokens
        beyond = (
            self.layer_token_bytes(layer) * min(tokens, self.context - layer.window)
            for layer in model.layers
            if layer.window
        )
        logits = self.concurrency * int(model.text.vocab_size) * _LOGIT_BYTES
        return (
            max(model.layer_bytes(tokens, self.ranks), model.vision_bytes(tokens))
            + sum(max(0, size) for size in beyond)
            + logits
        )

    @property
    def peak(self) -> int:
        return self.fixed + self.weights + self.cache + self.activations

    def most_sequences(self, budget: int) -> int:
        return _largest(lambda count: replace(self, concurrency=count).peak, budget, MOST)

    def longest_context(self, budget: int) -> int:
        """The longest context that fits, up to the model's limit."""
        return _largest(lambda length: replace(self, context=length).peak, budget, self.model.context_limit or MOST)


def _largest(peak_at: Callable[[int], int], budget: int, limit: int) -> int:
    return bisect_right(range(1, limit + 1), budget, key=peak_at)

"""Running a deployment's worst step through transformers: a full cache, a prompt's last chunk, and a step."""

from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from mmtool.core.compute.backends import host
from mmtool.core.compute.memory import MIB
from mmtool.core.compute.runtime import Runtime
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.serving.sizing import Deployment

_TIMED_STEPS = 3
_RETAINED = 24 * MIB
"""What the allocator keeps of the small blocks that were freed."""


@dataclass(frozen=True)
class TransformersRun(Deployment):
    """A deployment run by transformers, which copies a layer's cache to extend it and repeats heads under a mask."""

    @property
    def activations(self) -> int:
        model, chunk, itemsize = self.model, min(self.chunk, self.context), self.model.dtype.itemsize
        layers = [
            (layer, self.layer_token_bytes(layer) * min(self.context, (layer.window or self.context) + chunk))
            for layer in model.layers
        ]
        repeated = max(model.heads * sum(layer.sizes) * itemsize * self.context for layer in model.layers)
        has_window = any(layer.window and layer.window < self.context for layer in model.layers)
        masks = (chunk < self.context or has_window) * (repeated + chunk * self.context * (1 + itemsize))
        windows = sum(
            size - self.layer_token_bytes(layer) * min(self.context, layer.window)
            for layer, size in layers
            if layer.window
        )
        prefill = model.layer_bytes(chunk, 1) + masks + windows + max(size for _, size in layers) + self._scores(chunk)
        copied = max(
            self.layer_token_bytes(layer) * min(self.context, layer.window or self.context) for layer in model.layers
        )
        step = self.concurrency * (copied + 8 * int(model.text.vocab_size))
        return int(max(prefill, step)) + _RETAINED

    def _scores(self, chunk: int) -> int:
        """Bytes of the attention matrix, held where no fused kernel applies, as with unequal key and value sizes."""
        model, text = self.model, self.model.text
        sizes = [getattr(text, name, 0) for name in ("qk_head_dim", "v_head_dim")]
        if text._attn_implementation == "eager":
            score_bytes = 3 * model.dtype.itemsize + 4 * (model.dtype.itemsize < 4)
        else:
            score_bytes = 9 * (all(sizes) and sizes[0] != sizes[1])
        expanded = sum(sizes) * model.dtype.itemsize  # a latent is expanded to each head's keys and values
        return int(model.heads * self.context * (chunk * score_bytes + 2 * expanded))


@dataclass(frozen=True)
class TextRunner:
    network: Any
    runtime: Runtime
    watch: Stopwatch

    def warm_up(self) -> None:
        """Read every weight, since mapped weights take memory only once they are read."""
        host.return_freed_memory()
        for parameter in self.network.parameters():
            parameter.sum()
        self._filled(1, 2)

    def step_seconds(self, deployment: Deployment) -> float:
        """Prefill one sequence's last chunk beside the others' full caches, then time the last steps of all."""
        rows, context = deployment.concurrency, deployment.context
        chunk = min(deployment.chunk, context)
        others, prefill_cache = self._filled(rows - 1, context), self._filled(1, context - chunk)
        with self.watch.stage("prefill", tokens=chunk):
            self._forward(1, chunk, prefill_cache)
        del others, prefill_cache
        self.runtime.backend.release_cached_memory()
        steps = min(_TIMED_STEPS, context)
        cache = self._filled(rows, context - steps)
        for _ in range(steps):
            with self.watch.stage("step", batch=rows):
                self._forward(rows, 1, cache)
        return median(self.watch.laps["step"][-steps:])

    def _filled(self, rows: int, length: int) -> Any:
        """A cache of `rows` sequences, filled as if each had seen `length` tokens."""
        from transformers import DynamicCache

        cache = DynamicCache(config=self.network.config)
        if rows and length:
            self._forward(rows, 1, cache)
        for layer in cache.layers if rows and length > 1 else ():
            if getattr(layer, "keys", None) is not None and layer.keys.ndim == 4:
                held = min(length, getattr(layer, "sliding_window", length + 1) - 1)
                layer.keys, layer.values = (
                    tensor.expand(-1, -1, held, -1).clone() for tensor in (layer.keys, layer.values)
                )
                if hasattr(layer, "cumulative_length"):
                    layer.cumulative_length = length
        return cache

    def _forward(self, rows: int, tokens: int, cache: Any) -> None:
        vocabulary = self.network.get_input_embeddings().num_embeddings
        ids = self.runtime.send(torch.arange(rows * tokens).view(rows, tokens) % (vocabulary // 4) + vocabulary // 2)
        self.network(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)

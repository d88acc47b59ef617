"""Running a deployment's most demanding step in transformers, and predicting the memory that this takes."""

from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from mmtool.core.compute.backends import host
from mmtool.core.compute.memory import MIB
from mmtool.core.compute.runtime import Runtime
from mmtool.core.tasks.profile.meters import Stopwatch
from mmtool.core.tasks.profile.serving.deployment import Deployment
from mmtool.core.tasks.profile.serving.model import Pool

_CHUNK = 2048
_TIMED_STEPS = 3
_RETAINED = 24 * MIB
"""What the allocator keeps of the small blocks that were freed."""


@dataclass(frozen=True)
class TransformersRun(Deployment):
    """A deployment run by transformers, which copies a layer's cache to extend it and repeats heads under a mask."""

    process: int = 0

    @property
    def chunk(self) -> int:
        return min(_CHUNK, self.context)

    @property
    def weights(self) -> int:
        """It dequantizes them."""
        return sum(parameter.numel() for parameter in self.model.network.parameters()) * self.model.dtype.itemsize

    @property
    def parts(self) -> dict[str, int]:
        return {"process": self.process, "weights": self.weights, "cache": self.cache, "activations": self.activations}

    @property
    def fits(self) -> bool:
        return self.peak <= self.memory

    @property
    def activations(self) -> int:
        model, chunk, context, itemsize = self.model, self.chunk, self.context, self.model.dtype.itemsize

        def held(pool: Pool, more: int) -> float:
            return pool.token_bytes * min(context, (pool.window or context) + more)

        repeated = max(model.heads * sum(layer.sizes) * itemsize * context for layer in model.layers)
        has_window = any(pool.window and pool.window < context for pool in self.pools)
        masks = (chunk < context or has_window) * (repeated + chunk * context * (1 + itemsize))
        windows = sum(held(pool, chunk) - held(pool, 0) for pool in self.pools.elements())
        prefill = model.layer_bytes(chunk, 1) + masks + windows + self._scores(chunk)
        prefill += max(held(pool, chunk) for pool in self.pools)
        step = self.concurrency * (max(held(pool, 0) for pool in self.pools) + 8 * int(model.text.vocab_size))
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

    def step_seconds(self, deployment: TransformersRun) -> float:
        """Prefill one sequence's last chunk beside the others' full caches, then time the last steps of all."""
        rows, context = deployment.concurrency, deployment.context
        chunk = deployment.chunk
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

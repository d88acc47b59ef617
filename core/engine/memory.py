"""The memory that generation needs, and the batch sizes that follow from it."""

from dataclasses import dataclass, replace

from PIL import Image
from torch import Tensor

from mmtool.core.compute.memory import MIB, SLACK, Budget, MemoryModel, layer_working_bytes, size_text
from mmtool.core.compute.runtime import Runtime
from mmtool.core.compute.threads import decode_threads
from mmtool.core.engine.kv_cache import cache_capacity
from mmtool.core.engine.sequence import BatchLimits
from mmtool.core.errors import ItemError
from mmtool.core.registry.caption_family import CaptionFamily, TunedFamily, fallback_reason
from mmtool.core.registry.inputs import Prompt

REMEDY = "a smaller model, a lower --precision, --detail low, or fewer --frames or --max-new-tokens"
_MAX_STEPS_PER_GROUP = 4
_DECODING_BYTES = 40 * MIB
"""For each thread: a photo at up to 2048 px, and its resized copies."""


@dataclass(frozen=True)
class EngineMemory:
    family: CaptionFamily
    runtime: Runtime
    max_new_tokens: int
    cache_bits: float | None
    resident: int
    """The process's bytes with the weights loaded."""
    items: int = 1 << 30
    """The number of items in the job, if known. A small job cannot fill the prefetch queue."""
    cache_share: float = 1.0
    """For a model split over devices, the fraction of the KV cache on this device."""

    def holding(self, layers: int) -> "EngineMemory":
        return replace(self, cache_share=layers / self.family.text_sizes.layers)

    @property
    def is_tuned(self) -> bool:
        return fallback_reason(self.family) is None

    @property
    def pads_prompts(self) -> bool:
        return (
            self.runtime.backend.is_launch_bound and isinstance(self.family, TunedFamily) and self.family.pads_prompts
        )

    @property
    def max_batch(self) -> int:
        """A larger batch is no faster."""
        limits = self.runtime.backend.limits
        return limits.decode_batch if self.is_tuned else limits.generate_batch

    @property
    def prefetch(self) -> int:
        return self.runtime.backend.limits.prefetch

    def new_tokens(self, prompt: Prompt) -> int:
        """The longest answer that both the limit and the model's context allow."""
        context = self.family.context
        return self.max_new_tokens if context is None else max(1, min(self.max_new_tokens, context - len(prompt.ids)))

    def prefill_batch(self, prompt: Prompt) -> int:
        """How many such prompts are admitted together, where memory allows."""
        return (
            max(1, self.runtime.backend.limits.prefill_tokens // max(1, len(prompt.ids))) if self.is_tuned else 1 << 30
        )

    def vision_workers(self, prompt: Prompt) -> int:
        """How many such prompts the vision tower encodes in parallel."""
        return min(self.prefill_batch(prompt), self.family.lanes(self.runtime))

    def steps_per_group(self, prompt: Prompt) -> int:
        """Decode steps are cheap next to a CPU vision pass. Taking several lets short answers free the cache early."""
        is_cheap = prompt.visual.features is None and not self.runtime.backend.is_launch_bound
        return min(self.prefill_batch(prompt), _MAX_STEPS_PER_GROUP) if is_cheap else 1

    def limits(self, prompt: Prompt, budget: Budget, asked: int | None) -> BatchLimits:
        """`asked` is `--batch-size`, which only `--memory` overrules."""
        model, max_batch = self.model(prompt), asked or self.max_batch
        if not (batch := model.largest_batch(budget.total, max_batch)):
            raise ItemError(f"the item needs {size_text(model.peak(1))}, and {budget}; use {REMEDY}")
        batch = max_batch if asked and not budget.is_given else batch
        group, workers = min(self.prefill_batch(prompt), batch), min(self.vision_workers(prompt), batch)
        return BatchLimits(batch, group, workers, self.steps_per_group(prompt))

    def cached_bytes(self, bits: float | None = None) -> int:
        """KV cache bytes per token."""
        values = round(self.family.text_sizes.cached * self.cache_share)
        return round(values * (bits or 8 * self.family.cache_dtype(self.runtime).itemsize) / 8)

    def vision_bytes(self, prompt: Prompt) -> int:
        return self.family.working_bytes(prompt.visual, self.runtime) if prompt.visual.features is None else 0

    def prefill_bytes(self, prompt: Prompt) -> int:
        text, positions = self.family.text_sizes, len(prompt.ids)
        working = layer_working_bytes(positions, text.width, text.mlp, self.runtime.dtype.itemsize)
        return working + positions * self.cached_bytes()

    def model(self, prompt: Prompt) -> MemoryModel:
        """The memory model for a batch of such prompts, with every answer running to the token limit."""
        text, positions, backend = self.family.text_sizes, len(prompt.ids), self.runtime.backend
        capacity = cache_capacity(positions + self.new_tokens(prompt))
        cache = capacity * self.cached_bytes(self.cache_bits)
        if self.cache_bits or not self.is_tuned:  # one layer is unpacked or copied at a time
            cache += 3 * capacity * self.cached_bytes() // max(1, round(text.layers * self.cache_share))
        row = cache + positions * text.width * self.runtime.dtype.itemsize + 16 * text.vocabulary
        fixed, admitted = self.resident + SLACK, self.prefill_bytes(prompt)
        if backend.uses_host_memory and prompt.visual.pixels:
            threads = min(decode_threads(self.prefetch), self.items - 1)  # besides the model's thread
            pixels = bytes_of(list(prompt.visual.pixels.values()))
            fixed += (min(self.prefetch + 2, self.items) + 2 * threads) * pixels + threads * _DECODING_BYTES
            admitted += pixels if self.items > self.prefetch else 0
        if self.is_tuned and not backend.batches_views:  # the tower frees its memory before the prefill starts
            tower = min(self.vision_workers(prompt), self.items) * self.vision_bytes(prompt)
            fixed += max(0, tower - self.prefill_bytes(prompt))
        else:
            admitted += self.vision_bytes(prompt)
        return MemoryModel(fixed, row, admitted, self.prefill_batch(prompt))


def bytes_of(value: object) -> int:
    if isinstance(value, list):
        return sum(map(bytes_of, value))
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    return value.nbytes if isinstance(value, Tensor) else 0

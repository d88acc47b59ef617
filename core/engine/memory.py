"""What captioning takes of memory, and so how much to hold at once."""

from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from mmtool.core.compute.hardware import Runtime, usable_cores
from mmtool.core.compute.memory import MIB, SLACK, MemoryModel, layer_working_bytes
from mmtool.core.registry.caption_family import CaptionFamily, Prompt, SteppingFamily

REMEDY = "a smaller model, a lower --precision, --detail low, or fewer --frames or --max-new-tokens"
_DECODING_BYTES = 40 * MIB
"""For each thread: a photo at up to 2048 px, and its resized copies."""
_MOST_DECODERS = 16


@dataclass(frozen=True)
class CaptionMemory:
    family: CaptionFamily
    runtime: Runtime
    new_tokens: int
    cache_bits: int | None
    resident: int
    """The process with the weights loaded."""
    items: int = 1 << 30
    """In the job, where that is known. A small one cannot fill the look-ahead."""

    @property
    def steps(self) -> bool:
        return isinstance(self.family, SteppingFamily) and self.family.why_not_stepping is None

    @property
    def most(self) -> int:
        """A larger batch is no faster."""
        return (64 if self._on_cpu else 256) if self.steps else (8 if self._on_cpu else 32)

    @property
    def look_ahead(self) -> int:
        return 8 if self._on_cpu else 64

    def group(self, prompt: Prompt) -> int:
        """How many such prompts are encoded and prefilled together."""
        return max(1, (340 if self._on_cpu else 4096) // max(1, len(prompt.ids))) if self.steps else self.most

    def lanes(self, prompt: Prompt) -> int:
        """How many of a group the vision tower takes at once on a CPU."""
        return min(self.group(prompt), self.family.lanes(self.runtime))

    def cached_bytes(self, bits: int | None = None) -> int:
        """For one token."""
        return self.family.text_sizes.cached * (bits or 8 * self.runtime.dtype.itemsize) // 8

    def vision_bytes(self, prompt: Prompt) -> int:
        return self.family.working_bytes(prompt.visual, self.runtime) if prompt.visual.features is None else 0

    def prefill_bytes(self, prompt: Prompt) -> int:
        text, positions = self.family.text_sizes, len(prompt.ids)
        working = layer_working_bytes(positions, text.width, text.mlp, self.runtime.dtype.itemsize)
        return working + positions * self.cached_bytes()

    def model(self, prompt: Prompt) -> MemoryModel:
        """For a batch of such prompts, every answer running to the token limit."""
        text, positions, size = self.family.text_sizes, len(prompt.ids), self.runtime.dtype.itemsize
        room = -(-(positions + self.new_tokens) // 32) * 32
        cache = room * self.cached_bytes(self.cache_bits)
        if self.cache_bits or not self.steps:  # one layer is unpacked or copied at a time
            cache += 3 * room * self.cached_bytes() // max(1, text.layers)
        row = cache + positions * text.width * size + 16 * text.vocabulary
        fixed, admitted = self.resident + SLACK, self.prefill_bytes(prompt)
        if self.runtime.device.type != "cuda" and prompt.visual.pixels:
            threads = min(self.look_ahead, usable_cores(), _MOST_DECODERS, self.items - 1)  # beside the model's
            pixels = _bytes_of(list(prompt.visual.pixels.values()))
            fixed += (min(self.look_ahead + 2, self.items) + 2 * threads) * pixels + threads * _DECODING_BYTES
            admitted += pixels if self.items > self.look_ahead else 0
        if self._on_cpu and self.steps:  # the tower has let go of its memory before the prefill starts
            tower = min(self.lanes(prompt), self.items) * self.vision_bytes(prompt)
            fixed += max(0, tower - self.prefill_bytes(prompt))
        else:
            admitted += self.vision_bytes(prompt)
        return MemoryModel(fixed, row, admitted, self.group(prompt) if self.steps else 1 << 30)

    @property
    def _on_cpu(self) -> bool:
        return self.runtime.device.type == "cpu"


def _bytes_of(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_of, value))
    return (
        value.nbytes
        if isinstance(value, Tensor)
        else 4 * value.width * value.height
        if isinstance(value, Image.Image)
        else 0
    )

"""The contract between the engine and a vision-language family."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from PIL import Image

from mmtool.core.compute.memory import DeviceShare
from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.family import Family
from mmtool.core.registry.inputs import Prompt, Visual

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from mmtool.core.compute.runtime import Runtime

log = logging.getLogger(__name__)

LayerStates = tuple["Tensor", "Tensor"]
"""One layer's keys and values, each (rows, KV heads, positions, head size)."""
Rotary = Sequence[Any]
"""For each layer, RoPE's position embeddings as transformers hands them to it.

Layers with the same embeddings share one object.
"""


@dataclass(frozen=True)
class TextSizes:
    """What the memory model needs to know of a language model."""

    width: int = 0
    mlp: int = 0
    layers: int = 0
    vocabulary: int = 0
    cached: int = 0
    """Keys and values for one token, over all layers."""
    head: int = 64
    """The size of one attention head."""


Choose = Callable[["Tensor"], list[int | None]]
"""Takes the batch's next-token logits, (prompts, vocabulary). Returns each row's token, or None once it has ended."""


class CaptionFamily(Family):
    """`process_images` and `prompt` run in several threads at once; everything else in one."""

    command: ClassVar[str] = "caption"

    useful_side: int | None = None
    """The model gains nothing from an image whose shorter side is longer than this."""
    context: int | None = None
    """Positions that the prompt and the answer may take together."""
    stop_tokens: frozenset[int] = frozenset()
    repetition_penalty: float = 1.0
    """The checkpoint's own default."""
    mean_colour: tuple[int, ...] = (127, 127, 127)
    """What `--pad` fills with."""
    feature_width: int | None = None
    """Set by a family whose features can be stored and fed back in place of pixels."""
    needs_tower = True
    """Turned off before `load` when every input is features."""
    tokenizer: Any = None
    """A transformers tokenizer, which `--schema` needs."""
    text_sizes = TextSizes()
    takes_timed_video = False
    """Whether its `video` processor uses the frames' times. Padded frames then reach it as a video too."""

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        self.checkpoint = checkpoint
        self.detail = detail

    @classmethod
    def with_defaults(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint, "low")

    @abstractmethod
    def process_images(self, images: Sequence[Image.Image]) -> Visual:
        """The images are upright and in RGB."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """As plain text: nothing in it becomes a control token."""

    @abstractmethod
    def detokenize(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def prompt(self, visual: Visual, text: str, system: str | None) -> Prompt: ...

    def limit_pixels(self, max_pixels: int) -> bool:
        """Show the model at most this many pixels of an image. Returns whether that changes anything."""
        return False

    def enable_thinking(self, *, always: bool) -> bool:
        """Returns whether the model will think. With `always`, every prompt must end by opening the reasoning."""
        return False

    def device_shares(self, runtime: Runtime) -> list[DeviceShare]:
        """Each device's part of the model, from the config alone, for a family that `splits_by_layers`."""
        return []

    def encode(self, visuals: Sequence[Visual]) -> None:
        """Set each visual's `features`. Called once per item, however many prompts it has."""

    def lanes(self, runtime: Runtime) -> int:
        """How many images `encode` processes in parallel. It is given that many items when possible."""
        return 1

    @abstractmethod
    def generate(self, prompts: Sequence[Prompt], choose: Choose) -> None:
        """Call `choose` and feed its tokens back, until every row has ended."""

    def cache_dtype(self, runtime: Runtime) -> torch.dtype:
        """The dtype of the keys and values, for the memory model."""
        return runtime.dtype

    def feature_count(self, visual: Visual) -> int:
        """How many rows of features the visual has."""
        return self.positions(visual)

    def blank_visual(self, images: int) -> Visual:
        """A template `Visual` for tensors that come without a layout."""
        if self.useful_side is None:
            raise ItemError("this model's input varies with the image, so a bare tensor does not say enough")
        return self.process_images([self.dummy_input()] * images)

    @property
    def image_options(self) -> Mapping[str, Any]:
        """What transformers' image processor is told for the detail and the pixel limit. vLLM is told the same."""
        return {}

    def banned_after(self, answer: list[int]) -> Sequence[int]:
        """The tokens that may not follow this answer so far."""
        return ()

    def dummy_input(self) -> Image.Image:
        side = self.useful_side or 4096
        return Image.new("RGB", (side, side), "olive")

    def positions(self, processed: Visual) -> int:
        bare = self.prompt(Visual(), "", None)
        return len(self.prompt(processed, "", None).ids) - len(bare.ids)


class TransformersFamily(CaptionFamily):
    """A family whose network is a transformers model, which `calibrate-kv` can therefore run layer by layer."""

    prefers_bfloat16: ClassVar[bool] = True
    config: Any
    processor: Any

    @abstractmethod
    def network_config(self) -> Any:
        """The config to build the network from."""

    @abstractmethod
    def adopt(self, model: Any, runtime: Runtime) -> None:
        """Use this network as it is, in place of `load`."""

    @abstractmethod
    def answered_inputs(self, prompt: Prompt, answer: list[int]) -> dict[str, Any]:
        """The network's arguments for one forward pass over an encoded prompt and its answer."""


@dataclass
class Prefilled:
    logits: Tensor
    """(prompts, vocabulary), at the last position."""
    states: list[LayerStates]
    next_positions: list[int]
    """For each prompt, the position id of the first token of its answer."""
    positions: Tensor | None = None
    """The prompts' position ids, as `rotary` takes them. None stands for 0, 1, 2 and so on."""


class KVCache(ABC):
    """The keys and values of the sequences in a decoding step, a row for each. The engine owns it."""

    @abstractmethod
    def update(self, keys: Tensor, values: Tensor, layer: int) -> LayerStates:
        """Store this step's states, (rows, KV heads, 1, head size). Returns all so far, padded to the longest row."""

    @abstractmethod
    def mask(self, dtype: torch.dtype, window: int | None = None) -> Tensor:
        """(rows, 1, 1, positions), to be added to the attention scores. `window` is for sliding-window attention."""

    def storage(self, layer: int) -> tuple[Tensor, Tensor, Tensor] | None:
        """For a kernel that does `update`'s work: all slots' keys and values, and the column that each row writes.

        None where the cache is quantized.
        """
        return None

    def attend(self, mixed: Tensor, heads: Any, layer: int) -> Tensor | None:
        """For mmtool's own decoder: `update` and attention in one kernel, where a quantized cache has one."""
        return None


class TunedFamily(CaptionFamily):
    """A family for continuous batching: the engine calls `encode`, `prefill` and `step`, and keeps the KV cache."""

    fallback_reason: str | None = None
    """Set where this checkpoint must go through `generate` after all."""
    pads_prompts = False
    """Whether `prefill` takes prompts of unequal length. It then pads their keys and values at the end."""
    attends_to_trees = False
    """Whether it has `continuations`. Without that, choices are scored through `prefill` and `step`."""

    @abstractmethod
    def prefill(self, prompts: Sequence[Prompt]) -> Prefilled:
        """The prompts' visuals are encoded. Without `pads_prompts`, they are of one length."""

    @abstractmethod
    def step(self, tokens: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
        """(rows,) tokens at (rows,) positions -> (rows, vocabulary) logits."""

    def continuations(self, prompts: Sequence[Prompt], branches: Sequence[tuple[int, ...]]) -> Iterator[Tensor]:
        """The logits after each prompt and each of the branches in turn, in blocks of (rows, vocabulary).

        The prompts are about one encoded visual, so what they have in common is computed once.
        """
        raise NotImplementedError

    def rotary(self, positions: Tensor) -> Rotary:
        """RoPE embeddings for (..., rows, positions) ids. Needed by a cache that stores keys without RoPE."""
        return []

    def generate(self, prompts: Sequence[Prompt], choose: Choose) -> None:
        """Needed only by a family that sets `fallback_reason`."""
        raise MmtoolError(f"The model {self.checkpoint.name} cannot run: {self.fallback_reason}.")


def fallback_reason(family: CaptionFamily) -> str | None:
    """Why the family cannot take the tuned path, if it cannot."""
    return family.fallback_reason if isinstance(family, TunedFamily) else "its family cannot decode step by step"


def apply_max_pixels(family: CaptionFamily, max_pixels: int | None) -> None:
    if max_pixels and not family.limit_pixels(max_pixels):
        more = " For more pixels, add --detail high." if family.detail == "low" else ""
        log.warning("--max-pixels changes nothing: this model's input is of one size, or no larger already.%s", more)

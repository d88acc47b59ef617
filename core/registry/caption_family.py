"""The contract between the captioning loops and a vision-language family."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from mmtool.core.compute.hardware import Runtime
from mmtool.core.engine.kv_cache import LayerStates, SlotCache
from mmtool.core.errors import ItemError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.inputs import Visual
from mmtool.core.registry.registry import Family


@dataclass(eq=False)
class Prompt:
    ids: list[int]
    """One id for every position, those of the images included."""
    visual: Visual
    text: str = ""
    """The marked-up text, for a family that needs it again."""


@dataclass(frozen=True)
class TextSizes:
    """What the memory model needs to know of a language model."""

    width: int = 0
    mlp: int = 0
    layers: int = 0
    vocabulary: int = 0
    cached: int = 0
    """Keys and values for one token, over all layers."""


Choose = Callable[[Tensor], list[int | None]]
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

    def __init__(self, checkpoint: Checkpoint, detail: str) -> None:
        self.checkpoint = checkpoint
        self.detail = detail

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

    def encode(self, visuals: Sequence[Visual]) -> None:
        """Set each one's `features`. It is called once however many prompts an item has."""

    def lanes(self, runtime: Runtime) -> int:
        """How many views `encode` works on side by side on a CPU. It is given that many items where it can be."""
        return 1

    @abstractmethod
    def generate(self, prompts: Sequence[Prompt], choose: Choose) -> None:
        """Call `choose` and feed its tokens back, until every row has ended."""

    def feature_count(self, visual: Visual) -> int:
        """How many rows of features the visual has."""
        return self.positions(visual)

    def blank_visual(self, images: int) -> Visual:
        """A pattern for tensors that come without a layout."""
        if self.useful_side is None:
            raise ItemError("this model's input varies with the image, so a bare tensor does not say enough")
        return self.process_images([self.dummy_input()] * images)

    def dummy_input(self) -> Image.Image:
        side = self.useful_side or 4096
        return Image.new("RGB", (side, side), "olive")

    def positions(self, processed: Visual) -> int:
        bare = self.prompt(Visual(), "", None)
        return len(self.prompt(processed, "", None).ids) - len(bare.ids)


class TransformersFamily(CaptionFamily):
    """A family whose network is a transformers model, which `calibrate-kv` can therefore run layer by layer."""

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


class SteppingFamily(CaptionFamily):
    """A family that can advance a changing set of answers by one token, which is the tuned path."""

    why_not_stepping: str | None = None
    """Set where this checkpoint must use `generate` after all."""

    @abstractmethod
    def prefill(self, prompts: Sequence[Prompt]) -> Prefilled:
        """The prompts are of one length, and their visuals are encoded."""

    @abstractmethod
    def step(self, tokens: Tensor, positions: Tensor, cache: SlotCache) -> Tensor:
        """(rows,) tokens at (rows,) positions -> (rows, vocabulary) logits."""

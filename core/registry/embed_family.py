"""The contract between `embed` and a family of encoders."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from PIL import Image

from mmtool.core.errors import ItemError
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.registry.family import Family
from mmtool.core.registry.modalities import Processor
from mmtool.core.registry.segment_family import SceneReader

if TYPE_CHECKING:
    from torch import Tensor

    from mmtool.core.compute.runtime import Runtime


class EmbedFamily(Family):
    """A model that turns a view (an image, a frame or a tile) into a vector. The constructor sets `dimensions`."""

    command: ClassVar[str] = "embed"
    divergence_name: ClassVar[str] = "cosine distance"
    kl_limit: ClassVar[float | None] = 0.01
    dimensions: int
    has_text_tower = False
    duplicate_cosine = 0.89
    """Nearly every resized, recompressed or slightly cropped copy of an image is this near to it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @classmethod
    def with_defaults(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint)

    @abstractmethod
    def embed(self, views: Sequence[Any]) -> Tensor:
        """(views, dimensions), of any length."""

    def load_text_tower(self, runtime: Runtime) -> None:
        """`load` reads only what `embed` needs, and this only what `embed_texts` needs."""
        raise NotImplementedError

    def text_tower_bytes(self, runtime: Runtime) -> int:
        return 0

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        raise NotImplementedError

    @classmethod
    def divergences(cls, exact: Tensor, tested: Tensor) -> Tensor:
        import torch

        return 1 - torch.cosine_similarity(exact, tested)


def _refuse(family: Family, inputs: Sequence[Any]) -> None:
    raise ItemError(f"an encoder takes images and videos, not a {type(inputs[0]).__name__}")


class ImageEncoder(EmbedFamily):
    processors: ClassVar[Mapping[str, Processor]] = dict.fromkeys(("tensor", "features", "text"), _refuse)
    useful_side: int | None = None
    """A large image may be reduced as it is decoded, as long as both sides keep this many pixels."""

    @abstractmethod
    def process_images(self, images: Sequence[Image.Image]) -> list[Any]:
        """A view for each upright RGB image. Runs in several threads."""

    def dummy_input(self) -> Image.Image:
        return Image.new("RGB", (1024, 1024))


class SceneEncoder(SceneReader, EmbedFamily):
    """Its views are the `TileInput` that `process_raster` makes."""

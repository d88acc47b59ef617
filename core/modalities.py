"""Modalities: the kinds of input, each with a default way of becoming tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

Processor = Callable[[Any, Sequence[Any]], Any]
"""Takes the family and one item's inputs, all of one modality."""


@dataclass(frozen=True)
class Modality:
    name: str
    input_type: type
    """Its subclasses belong to the modality too."""
    processor: Processor
    """The default. A family replaces it by listing this modality's name in its `processors`."""


BUILT_IN = (
    Modality("image", Image.Image, lambda family, images: family.process_images(images)),
    Modality("text", str, lambda family, texts: family.tokenize("".join(texts))),
)

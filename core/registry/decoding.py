"""From an item's parts to the inputs that the registry takes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from mmtool.core.errors import ItemError
from mmtool.core.media.images import Picture, as_viewed, read_picture
from mmtool.core.media.video import is_video, read_frames
from mmtool.core.registry.inputs import ImageFeatures, Visual
from mmtool.core.sources.items import MAX_IMAGES, File, Item
from mmtool.core.tasks.caption.settings import CaptionOptions

if TYPE_CHECKING:
    from mmtool.core.registry.caption_family import CaptionFamily

MAX_SQUARE_SIDE = 4096


@dataclass(frozen=True)
class Decoded:
    inputs: list[object]
    width: int | None
    height: int | None
    """Of the first image."""


def decode(item: Item, frames: int, useful_side: int | None) -> Decoded:
    decoded: list[object] = []
    for part in item.parts:
        if isinstance(part, File | bytes):
            decoded += read_frames(part, frames, useful_side) if is_video(part) else [read_picture(part, useful_side)]
        else:
            decoded.append(as_viewed(part, useful_side) if isinstance(part, Image.Image) else part)
        if len(decoded) > MAX_IMAGES:
            raise ItemError(f"the item has more images and frames than the limit of {MAX_IMAGES}")
    first = decoded[0]
    width, height = (first.width, first.height) if isinstance(first, Picture | ImageFeatures) else (None, None)
    return Decoded([part.image if isinstance(part, Picture) else part for part in decoded], width, height)


def processed(item: Item, family: "CaptionFamily", options: CaptionOptions) -> tuple[Visual, Decoded]:
    from mmtool.core.registry.registry import registry

    decoded = decode(item, options.frames, family.useful_side)
    inputs = decoded.inputs
    if options.pad:
        inputs = [padded(one, family.mean_colour) if isinstance(one, Image.Image) else one for one in inputs]
    return registry.process(family, inputs), decoded


def padded(image: Image.Image, colour: tuple[int, ...]) -> Image.Image:
    """Centred on a square."""
    if max(image.size) > MAX_SQUARE_SIDE:
        image = image.reduce(-(-max(image.size) // MAX_SQUARE_SIDE))
    side = max(image.size)
    square = Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square

"""From an item's parts to the inputs that the registry takes, and on to a family's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO

from PIL import Image

from mmtool.core.errors import ItemError, describe
from mmtool.core.media.features import ImageFeatures
from mmtool.core.media.images import Picture, as_viewed, padded
from mmtool.core.media.video import Video
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.inputs import Visual
from mmtool.core.registry.modalities import DecodeOptions, Modality
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import MAX_IMAGES, Item
from mmtool.core.storage.content import File, open_content
from mmtool.core.storage.kinds import SIGNATURE_BYTES


@dataclass(frozen=True)
class Decoded:
    inputs: list[object]
    images: int
    """The number of images, counting each frame of a video."""
    width: int | None
    height: int | None
    """The size of the first image."""


def decode(item: Item, options: DecodeOptions) -> Decoded:
    inputs: list[object] = []
    images, size = 0, _size_of(None)
    for part in item.parts:
        value = _decoded(item, part, options)
        size = size if inputs else _size_of(value)
        inputs.append(value.image if isinstance(value, Picture) else value)
        if (images := images + len(registry.as_images(inputs[-1:]))) > MAX_IMAGES:
            raise ItemError(f"the item has more images and frames than the limit of {MAX_IMAGES}")
    return Decoded(inputs, images, *size)


def decode_for(
    family: CaptionFamily, item: Item, frames: int, *, pad: bool = False, video: str = "native"
) -> tuple[Visual, Decoded]:
    """With `video="frames"`, even a model that takes video gets the frames as images."""
    decoded = decode(item, DecodeOptions(frames, family.useful_side))
    inputs, is_native = decoded.inputs, family.takes_timed_video and video == "native"
    videos = [value for value in inputs if isinstance(value, Video)]
    if pad and is_native and len(videos) == len(inputs):
        inputs = [
            replace(value, frames=[padded(frame, family.mean_colour) for frame in value.frames]) for value in videos
        ]
    elif pad:
        images = registry.as_images(inputs)
        inputs = [padded(value, family.mean_colour) if isinstance(value, Image.Image) else value for value in images]
    elif not is_native and family.takes_timed_video:
        inputs = [replace(value, times=None) if isinstance(value, Video) else value for value in inputs]
    return registry.process(family, inputs), decoded


@contextmanager
def open_part(item: Item, part: File | bytes) -> Iterator[tuple[BinaryIO, Modality]]:
    """An encoded part of the item, with the modality that decodes it."""
    name = part.path if isinstance(part, File) and len(item.parts) > 1 else item.name
    try:
        with open_content(part) as file:
            if not (start := file.read(SIGNATURE_BYTES)):
                raise ItemError("the file is empty")
            file.seek(0)
            yield file, registry.modality_of_file(name, start)
    except OSError as error:
        raise ItemError(f"cannot read the file: {describe(error)}") from error


def _decoded(item: Item, part: object, options: DecodeOptions) -> object:
    if isinstance(part, File | bytes):
        with open_part(item, part) as (file, modality):
            assert modality.decode
            part = modality.decode(file, replace(options, piece=item.piece))
        if modality.input_type:
            return part
    return as_viewed(part, options.useful_side) if isinstance(part, Image.Image) else part


def _size_of(value: object) -> tuple[int | None, int | None]:
    return (value.width, value.height) if isinstance(value, Picture | Video | ImageFeatures) else (None, None)

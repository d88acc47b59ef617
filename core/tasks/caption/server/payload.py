"""An item's images as a server gets them: upright, in sRGB, without metadata, and no larger than they need be."""

import base64
import io
from contextlib import suppress

from PIL import Image, ImageChops

from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import ItemError
from mmtool.core.media.images import padded, within_area
from mmtool.core.media.jpeg import START_OF_IMAGE, without_metadata
from mmtool.core.registry.decoding import Decoded
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import File, open_content

MAX_SIDE = 2048
USEFUL_SIDE = {"low": 768, "high": MAX_SIDE}
_LOSSLESS = (b"\x89PNG", b"GIF8", b"BM", b"II*\0", b"MM\0*", b"P")
_QUALITY = 90


def image_parts(item: Item, decoded: Decoded, options: GenerationOptions) -> list[object]:
    parts = []
    for part, value in zip(item.parts, decoded.inputs, strict=True):
        original = _original(part) if isinstance(value, Image.Image) else None
        for image in registry.as_images([value]):
            if not isinstance(image, Image.Image):
                raise ItemError("a server takes images, not features or tensors")
            parts.append(image_part(_encoded(_fitted(image, options), original), options.detail))
    return parts


def image_part(data: bytes, detail: str) -> object:
    url = f"data:image/{'jpeg' if data.startswith(START_OF_IMAGE) else 'png'};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def lossless(image: Image.Image) -> bytes:
    return _saved(image, "PNG")


def _original(part: object) -> bytes:
    """A JPEG's whole content, or any other file's first four bytes. An image in memory counts as lossless."""
    if not isinstance(part, File | bytes):
        return _LOSSLESS[0]
    with open_content(part) as file:
        start = file.read(4)
        return start + file.read() if start.startswith(START_OF_IMAGE) else start


def _fitted(image: Image.Image, options: GenerationOptions) -> Image.Image:
    image = padded(image, (127, 127, 127)) if options.pad else image.copy()
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    return within_area(image, options.max_pixels) if options.max_pixels else image


def _encoded(image: Image.Image, original: bytes | None) -> bytes:
    """`original` is None for a video's frame."""
    if original and original.startswith(START_OF_IMAGE) and (bare := _unchanged(original, image)):
        return bare
    if original and original.startswith(_LOSSLESS) and max(image.size) < MAX_SIDE:
        return lossless(image)
    return _saved(image, "JPEG", quality=_QUALITY)


def _unchanged(jpeg: bytes, image: Image.Image) -> bytes | None:
    """The JPEG without metadata, if it still decodes to `image`. An sRGB profile may shift a value by one."""
    with suppress(OSError):
        if (bare := without_metadata(jpeg)) and (shown := Image.open(io.BytesIO(bare), formats=["JPEG"])):
            is_alike = shown.mode in ("RGB", "L") and shown.size == image.size
            if is_alike and not ImageChops.difference(shown.convert("RGB"), image).point(_past_one).getbbox():
                return bare
    return None


def _past_one(difference: int) -> int:
    return int(difference > 1)


def _saved(image: Image.Image, kind: str, **options: int) -> bytes:
    bare, file = image.copy(), io.BytesIO()
    bare.info = {}  # Pillow would write the profile and the comment again
    bare.save(file, kind, **options)
    return file.getvalue()

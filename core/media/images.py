"""Decoding an image file into what a viewer shows: upright, 8-bit sRGB, with no transparency."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import BinaryIO

import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from mmtool.core.errors import ItemError, describe
from mmtool.core.media.colour import to_eight_bits, to_srgb
from mmtool.core.sources.items import File

MAX_PIXELS = 300_000_000
EXACT_SIDE = 2048
"""An image up to this size is never reduced before the model's own preprocessing."""

# Named, so that a file cannot reach a plugin that starts another program, as EPS does.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 60_000_000
_one_huge_image = threading.Lock()

pillow_heif.register_heif_opener()
Image.init()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit is below what phones take
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    width: int
    height: int
    """The upright size of the original, which `image` may be smaller than."""


@contextmanager
def opened(source: File | bytes) -> Iterator[BinaryIO]:
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    with open(source.path, "rb", buffering=1 << 14) as file:
        yield file
    source.check_unchanged()


def read_picture(source: File | bytes, useful_side: int | None = None) -> Picture:
    """A large image may be reduced, as long as both sides keep `useful_side` pixels."""
    try:
        with opened(source) as file:
            return as_viewed(_open(file), useful_side)
    except ItemError:
        raise
    except Image.DecompressionBombError as error:
        raise ItemError(f"the image is too large: the limit is {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's plugins raise many types for a damaged file
        action = "read the file" if getattr(error, "errno", None) else "decode the image"
        raise ItemError(f"cannot {action}: {describe(error)}") from error


def header_size(source: File | bytes) -> tuple[int, int]:
    try:
        with opened(source) as file:
            return _open(file).size
    except Exception as error:
        raise ItemError(f"cannot read the header: {describe(error)}") from error


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ItemError(f"the image is too large: {width} x {height} is over the limit of {MAX_PIXELS:,} pixels")


def as_viewed(image: Image.Image, useful_side: int | None = None) -> Picture:
    width, height = image.size
    check_size(width, height)
    if max(width, height) <= EXACT_SIDE:
        useful_side = None
    if useful_side:
        image.draft(None, (useful_side, useful_side))  # JPEG decodes at 1/2, 1/4 or 1/8 for a fraction of the work
    with _one_huge_image if image.width * image.height > _HUGE_PIXELS else nullcontext():
        image.load()
        # Read after loading: Pillow turns a TIFF itself, and a PNG may keep its EXIF behind the pixels.
        orientation, profile = _orientation(image), image.info.get("icc_profile")
        image = to_eight_bits(image)
        if useful_side and (factor := min(image.size) // useful_side) > 1:
            image = image.reduce(factor)
        image = to_srgb(image, profile)
        if orientation in _UPRIGHT:
            image = image.transpose(_UPRIGHT[orientation])
    if orientation in (5, 6, 7, 8):
        width, height = height, width
    return Picture(image, width, height)


def _open(file: BinaryIO) -> Image.Image:
    if not file.read(1):
        raise ItemError("the file is empty")
    file.seek(0)
    try:
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError as error:
        raise ItemError("not an image in a known format, or its header is damaged") from error


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose EXIF is broken
        return 1

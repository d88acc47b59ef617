"""Decoding an image file into what a viewer shows: upright, 8-bit sRGB, with no transparency."""

import io
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from mmtool.core.errors import ItemError, describe
from mmtool.core.media import jpeg
from mmtool.core.media.colour import HDR_TRANSFERS, to_eight_bits, to_srgb, tone_mapped
from mmtool.core.media.tiff_pages import TiffPage, tiff_page

MAX_PIXELS = 300_000_000
MAX_SQUARE_SIDE = 4096
EXACT_SIDE = 2048
"""An image up to this size is never reduced before the model's own preprocessing."""

# An allow-list, so that a file cannot reach a plugin that starts another program, as EPS does.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")
_FLOAT, _GREY, _RGB = 3, 1, 2
"""TIFF's codes for a sample format and two photometric interpretations."""
_HUGE_PIXELS = 60_000_000
_one_huge_image = threading.Lock()

pillow_heif.register_heif_opener()
Image.init()
PngImagePlugin.MAX_TEXT_CHUNK = max(
    PngImagePlugin.MAX_TEXT_CHUNK, 32 << 20
)  # ICC profiles can exceed the 1 MiB default
if Image.MAX_IMAGE_PIXELS is not None:  # phone photos can exceed Pillow's default limit
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    width: int
    height: int
    """The upright size of the original, which `image` may be smaller than."""


def read_picture(file: BinaryIO, useful_side: int | None = None, page: int = 1) -> Picture:
    """A large image may be reduced, as long as both sides keep `useful_side` pixels. `page` is a TIFF's."""
    with decoding_errors():
        if tiff := tiff_page(file, page):
            return _tiff(file, tiff, useful_side)
        image = open_image(file)
        if image.format not in ("JPEG", "MPO"):
            return as_viewed(image, useful_side)
        check_size(*image.size)
        file.seek(0)
        data = jpeg.without_zero_fill(file.read())
        try:
            return as_viewed(open_image(io.BytesIO(data)), useful_side)
        except OSError:
            if not (repaired := jpeg.completed(data)):
                raise
            return as_viewed(open_image(io.BytesIO(repaired)), useful_side)


@contextmanager
def decoding_errors() -> Iterator[None]:
    try:
        yield
    except ItemError:
        raise
    except Image.DecompressionBombError as error:
        raise ItemError(f"the image is too large: the limit is {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's plugins raise many types for a damaged file
        action = "read the file" if getattr(error, "errno", None) else "decode the image"
        raise ItemError(f"cannot {action}: {describe(error)}") from error


def header_size(file: BinaryIO) -> tuple[int, int]:
    try:
        if tiff := tiff_page(file, 1):
            return tiff.tags[ExifTags.Base.ImageWidth], tiff.tags[ExifTags.Base.ImageLength]
        return open_image(file).size
    except Exception as error:
        raise ItemError(f"cannot read the header: {describe(error)}") from error


def padded(image: Image.Image, colour: tuple[int, ...]) -> Image.Image:
    """Centre the image on a square of the given colour."""
    if max(image.size) > MAX_SQUARE_SIDE:
        image = image.reduce(-(-max(image.size) // MAX_SQUARE_SIDE))
    side = max(image.size)
    square = Image.new("RGB", (side, side), colour)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def within_area(image: Image.Image, pixels: int) -> Image.Image:
    """Shrink the image to at most `pixels` pixels, keeping its aspect ratio."""
    factor = (pixels / (image.width * image.height)) ** 0.5
    return (
        image if factor >= 1 else image.resize((max(1, int(image.width * factor)), max(1, int(image.height * factor))))
    )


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
        # Read after loading: Pillow rotates a TIFF itself, and a PNG may keep its EXIF behind the pixels.
        orientation, profile = orientation_of(image), image.info.get("icc_profile")
        transfer = (image.info.get("nclx_profile") or {}).get("transfer_characteristics")  # in HEIF
        image = to_eight_bits(image)
        if useful_side and (factor := min(image.size) // useful_side) > 1:
            image = image.reduce(factor)
        image = to_srgb(image, profile)
        if transfer in HDR_TRANSFERS:
            image = tone_mapped(np.divide(np.asarray(image), 255, dtype=np.float32), transfer)
        if orientation != 1:
            image = _upright(image, orientation)
    if orientation in (5, 6, 7, 8):
        width, height = height, width
    return Picture(image, width, height)


def open_image(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise ItemError("not an image in a known format, or its header is damaged") from error


def _tiff(file: BinaryIO, page: TiffPage, useful_side: int | None) -> Picture:
    if _is_deep_tiff(page.tags):
        return _deep_tiff(file, page, useful_side)
    (image := open_image(file)).seek(page.directory)
    across, down = image.info.get("dpi", (0, 0))
    if image.mode == "1" and 1.5 * down < across < 3 * down:  # a fax's pixels are twice as tall as they are wide
        check_size(*image.size)
        image = image.resize((image.width, round(image.height * across / down)))
    return as_viewed(image, useful_side)


def _is_deep_tiff(tags: Mapping[int, Any]) -> bool:
    """Whether a TIFF needs GDAL. Pillow handles photos with a colour profile, CMYK and most grey types."""
    names = ExifTags.Base
    bits, kind = tags.get(names.BitsPerSample, (1,))[0], tags.get(names.SampleFormat, (1,))[0]
    channels, photometric = tags.get(names.SamplesPerPixel, 1), tags.get(names.PhotometricInterpretation)
    if channels == 1:
        return bool(bits == 64 or (bits, kind) == (16, _FLOAT))
    if photometric == _GREY:  # GDAL's default for all but three or four 8-bit bands
        return bool(bits > 8 or channels > 2)
    is_photo = (bits, kind) == (16, 1) and names.InterColorProfile in tags
    return photometric == _RGB and bits > 8 and not is_photo


def _deep_tiff(file: BinaryIO, page: TiffPage, useful_side: int | None) -> Picture:
    from mmtool.core.media.tiff import read_deep_tiff

    orientation = page.tags.get(ExifTags.Base.Orientation, 1)
    with _one_huge_image:
        image, width, height = read_deep_tiff(file, page.directory, check_size)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    size = (height, width) if orientation in (5, 6, 7, 8) else (width, height)
    return Picture(as_viewed(image, useful_side).image, *size)


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    """Apply an EXIF orientation. Pillow gets only that tag, because it fails when it rewrites damaged ones."""
    tagged = image.copy()
    tagged.info = {}
    tagged.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(tagged, in_place=True)
    return tagged


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose EXIF is broken
        return 1

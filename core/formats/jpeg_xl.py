"""JPEG XL, through libjxl."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import Base

from mmtool.core.errors import ItemError, missing_extra
from mmtool.core.formats.isolation import isolated
from mmtool.core.media.images import Picture, as_viewed
from mmtool.core.registry.modalities import DecodeOptions, Modality
from mmtool.core.storage.kinds import FileKind, extensions


def _decode(file: BinaryIO, options: DecodeOptions) -> Picture:
    if not find_spec("pillow_jxl"):
        raise ItemError(missing_extra("Reading JPEG XL", "jxl"))
    return isolated(_read, file, options.useful_side)


def _read(file: BinaryIO, useful_side: int | None) -> Picture:
    if not (image := _opened(file)).jpeg:  # libjxl has turned it, unless it gave back the JPEG that it was made from
        image.getexif().pop(Base.Orientation, None)
    picture = as_viewed(image, useful_side)
    return replace(picture, image=picture.image.copy())  # the plugin's own class cannot be sent back


def _opened(file: BinaryIO) -> Any:
    import pillow_jxl  # noqa: F401

    try:
        return Image.open(file, formats=["JXL"])
    except RuntimeError as error:  # its own message is advice on building libjxl
        raise ItemError("the JPEG XL file is damaged or cut short") from error


def _exif(file: BinaryIO) -> Image.Exif:
    (exif := Image.Exif()).load(isolated(_exif_bytes, file))
    return exif


def _exif_bytes(file: BinaryIO) -> bytes:
    return bytes(_opened(file).info.get("exif") or b"")


JPEG_XL = Modality(
    "jpeg-xl", None, None, FileKind("images", extensions("jxl"), rb"\xff\x0a|\0\0\0\x0cJXL "), _decode, exif=_exif
)

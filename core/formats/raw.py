"""Camera raw files, through LibRaw."""

import io
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import IFD, Base

from mmtool.core.errors import ItemError, missing_extra
from mmtool.core.formats.isolation import isolated
from mmtool.core.media.images import Picture, as_viewed, check_size, open_image
from mmtool.core.registry.modalities import DecodeOptions, Modality
from mmtool.core.storage.kinds import RAW_EXTENSIONS, FileKind, extensions

_ORIENTATION_OF_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)
_FULL_SIZE = 0.9
"""A camera trims its sensor's edges, so a full-size preview has a little less of the longer side."""
_TIFF_HEADERS = {b"II": b"II*\0", b"MM": b"MM\0*"}


def _decode(file: BinaryIO, options: DecodeOptions) -> Picture:
    if not (find_spec("rawpy") and find_spec("tifffile")):
        raise ItemError(missing_extra("Reading a camera's raw file", "raw"))
    return isolated(_read, file, options.useful_side)


def _read(file: BinaryIO, useful_side: int | None) -> Picture:
    import rawpy

    try:
        with rawpy.imread(file) as raw:
            check_size(raw.sizes.width, raw.sizes.height)
            with suppress(rawpy.LibRawNoThumbnailError, rawpy.LibRawUnsupportedThumbnailError, OSError, ItemError):
                if preview := _preview(raw, useful_side):
                    return preview
            if _is_cut_dng(file):
                raise ItemError("the raw file is cut short")
            return _developed(raw, useful_side)
    except rawpy.LibRawError as error:
        raise ItemError("the raw file is damaged, or from a camera that LibRaw does not know") from error


def _preview(raw: Any, useful_side: int | None) -> Picture | None:
    sizes, data = raw.sizes, raw.extract_thumb().data
    image = open_image(io.BytesIO(data)) if isinstance(data, bytes) else Image.fromarray(data)
    if max(image.size) < _FULL_SIZE * max(sizes.width, sizes.height):
        return None
    is_turned_already = (image.width - image.height) * (sizes.width - sizes.height) < 0
    image.getexif()[Base.Orientation] = 1 if is_turned_already else _ORIENTATION_OF_FLIP[sizes.flip]
    return as_viewed(image, useful_side)


def _is_cut_dng(file: BinaryIO) -> bool:
    """LibRaw develops a compressed DNG's missing tiles as black, without a word."""
    from tifffile import TiffFile, TiffFileError

    size = file.seek(0, io.SEEK_END)
    with suppress(TiffFileError), TiffFile(file, offset=0) as tiff:
        first = tiff.pages.first
        images = [first, *(first.pages or ())] if first.is_dng else []
        tiles = (tile for image in images for tile in zip(image.dataoffsets, image.databytecounts, strict=False))
        return any(start + length > size for start, length in tiles)
    return False


def _developed(raw: Any, useful_side: int | None) -> Picture:
    sizes = raw.sizes
    is_halved = bool(useful_side and 2 * useful_side <= min(sizes.width, sizes.height))
    image = Image.fromarray(raw.postprocess(use_camera_wb=True, half_size=is_halved).squeeze())
    size = (sizes.height, sizes.width) if sizes.flip >= 4 else (sizes.width, sizes.height)
    return Picture(as_viewed(image, useful_side).image, *size)


def _exif(file: BinaryIO) -> Image.Exif:
    """Most raw files are TIFFs, some with a magic number of their own. The rest hold TIFFs after a marker."""
    data = file.read()

    def tags_after(marker: bytes) -> Image.Exif:
        start = data.index(marker) + len(marker)
        (exif := Image.Exif()).load(_TIFF_HEADERS[data[start : start + 2]] + data[start + 4 :])
        return exif

    if data[4:12] != b"ftypcrx ":
        return tags_after(b"" if data[:2] in _TIFF_HEADERS else b"Exif\0\0")
    exif = tags_after(b"CMT1")  # Canon's CR3 has a box for each directory
    for directory, box in (IFD.Exif, b"CMT2"), (IFD.GPSInfo, b"CMT4"):
        exif.get_ifd(directory).update(tags_after(box) if box in data else {})
    return exif


RAW = Modality(
    "raw",
    None,
    None,
    FileKind("images", RAW_EXTENSIONS),
    _decode,
    exif=_exif,
    twins=extensions("jpg jpeg jpe heic heif hif"),
)

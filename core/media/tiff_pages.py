"""Which of a TIFF's directories are pages. The others are overviews, thumbnails and masks."""

import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from PIL import TiffImagePlugin
from PIL.ExifTags import Base

from mmtool.core.errors import ItemError

_BIG_TIFF = 43
_REDUCED_OR_MASK, _OLD_REDUCED = 0b101, 2
"""The bits of NewSubfileType, and the value of SubfileType, that mark an image as no page."""

warnings.filterwarnings("ignore", "Corrupt EXIF data", UserWarning)  # said of a cut directory, which gets an error row


class TiffPage(NamedTuple):
    directory: int
    """From 0."""
    tags: Mapping[int, Any]
    """Those of a damaged directory may be missing."""


def tiff_pages(file: BinaryIO) -> Iterator[TiffPage]:
    file.seek(0)
    if not (start := file.read(16)).startswith(tuple(TiffImagePlugin.PREFIXES)):
        return
    header, seen = start if start[2] == _BIG_TIFF else start[:8], set[int]()
    offset = TiffImagePlugin.ImageFileDirectory_v2(header).next
    while offset and offset not in seen:
        seen.add(offset)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(offset)
        tags.load(file)
        if start[8:10] == b"CR" or Base.DNGVersion in tags:
            raise ItemError("it is a camera's raw file; give it its usual ending, such as .dng or .cr2")
        if not (tags.get(Base.NewSubfileType, 0) & _REDUCED_OR_MASK or tags.get(Base.SubfileType) == _OLD_REDUCED):
            yield TiffPage(len(seen) - 1, tags)
        offset = tags.next


def tiff_page(file: BinaryIO, number: int) -> TiffPage | None:
    """None for a file of another format."""
    page = next(islice(tiff_pages(file), number - 1, None), None)
    file.seek(0)
    is_tiff = file.read(4).startswith(tuple(TiffImagePlugin.PREFIXES))
    file.seek(0)
    if is_tiff and page is None:
        hint = ", only a preview; if it is a camera's raw file, give it its usual ending" * (number == 1)
        raise ItemError(f"the TIFF has no page {number}{hint}")
    if page and Base.ImageWidth not in page.tags:
        raise ItemError("the TIFF is damaged or cut short here, and any later pages are lost")
    return page

"""TIFFs. One of several pages gives an item for each."""

from collections.abc import Iterable
from itertools import islice
from typing import BinaryIO

from mmtool.core.media.images import Picture, decoding_errors, read_picture
from mmtool.core.media.pieces import MAX_PAGES, Page, pages_of
from mmtool.core.media.tiff_pages import tiff_pages
from mmtool.core.registry.modalities import DecodeOptions, Modality
from mmtool.core.storage.kinds import TIFF_SIGNATURE, FileKind, extensions


def _split(file: BinaryIO, _: DecodeOptions) -> Iterable[Page]:
    with decoding_errors():
        count = sum(1 for _ in islice(tiff_pages(file), MAX_PAGES + 1))
    return pages_of(count) if count > 1 else ()


def _decode(file: BinaryIO, options: DecodeOptions) -> Picture:
    return read_picture(file, options.useful_side, options.piece.number if isinstance(options.piece, Page) else 1)


TIFF = Modality("tiff", None, None, FileKind("images", extensions("tif tiff"), TIFF_SIGNATURE), _decode, split=_split)

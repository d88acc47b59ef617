"""A JPEG file's segments, and whether it has all of its pixels.

libjpeg fills in what is missing and only warns. Pillow drops the warning; simplejpeg raises it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from mmtool.core.errors import ItemError

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8\xff", b"\xff\xd9"
_START_OF_SCAN, _PROGRESSIVE_FRAME, _HUFFMAN_TABLES = 0xDA, 0xC2, 0xC4
_FRAMES = (0xC0, 0xC1, 0xC2)
"""The start-of-frame markers of Huffman-coded JPEGs, which every decoder reads."""
_METADATA = {*range(0xE0, 0xF0), 0xFE} - {0xEE}
"""The markers of application data and comments, except Adobe's, which says how the colours are coded."""
_JFIF_BYTES = 14
"""A longer JFIF segment holds a thumbnail."""
_MARKER = re.compile(rb"\xff([^\x00\xff\x01\xd0-\xd8])")
"""A marker that has a length, or the end marker. Within a scan, a data byte of 255 is followed by a zero."""
_HOLE, _LONG_HOLE = bytes(32), bytes(256)
_PADDING = bytes(64)
_SURPLUS = "extraneous bytes"
"""libjpeg's warning for data that follows a scan's last pixel."""


class Segment(NamedTuple):
    kind: int
    start: int
    body: bytes

    @property
    def end(self) -> int:
        return self.start + 4 + len(self.body)


def segments(data: bytes) -> Iterator[Segment]:
    """The segments up to and including the first image's end marker."""
    place = 0
    while marker := _MARKER.search(data, place):
        place = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        yield Segment(marker[1][0], marker.start(), data[marker.end() + 2 : place])
        if marker[0] == END_OF_IMAGE:
            return


def without_metadata(data: bytes, *, keep_profile: bool = False) -> bytes | None:
    """Remove metadata and trailing data, such as a depth map or a clip. None for a truncated or unusual file."""
    all_segments = list(segments(data))
    if not any(segment.kind in _FRAMES for segment in all_segments) or all_segments[-1].kind != END_OF_IMAGE[1]:
        return None
    kept, place = [], 0
    for segment in all_segments:
        is_jfif = segment.body.startswith(b"JFIF\0") and len(segment.body) == _JFIF_BYTES
        is_profile = segment.body.startswith(b"ICC_PROFILE\0")
        if segment.kind in _METADATA and not (keep_profile and (is_jfif or is_profile)):
            kept.append(data[place : segment.start])
            place = segment.end
    return b"".join([*kept, data[place : all_segments[-1].start], END_OF_IMAGE])


def without_zero_fill(data: bytes) -> bytes:
    """Strip trailing zeros, and reject an unfinished download whose zero-filled gaps libjpeg would decode as pixels.

    Zeros are also a valid code for a flat area in some files. Those are rejected only if libjpeg warns.
    """
    if data.endswith(_PADDING):
        data = data.rstrip(b"\0")
    if _HOLE not in data:
        return data
    image = _up_to_the_last_scan(data)
    scans = [(scan, may_be_zeros) for scan, may_be_zeros in _scans(image) if _HOLE in scan]
    inner_runs = [may_be_zeros or _LONG_HOLE not in scan for scan, may_be_zeros in scans if _HOLE in scan.rstrip(b"\0")]
    warning = _warning(image) if scans else ""
    is_padded = _SURPLUS in warning and not inner_runs  # as some cameras do
    if not all(inner_runs) or (warning and not is_padded):
        raise ItemError("the JPEG has zeros in place of some pixels, as a stopped download or copy leaves")
    return data


def _scans(data: bytes) -> Iterator[tuple[bytes, bool]]:
    """Each scan's coded data, and whether an intact image can have a long run of zeros in it.

    Zero bits decode as a Huffman table's first symbol, which is a flat area only if that symbol is 0.
    """
    all_segments = list(segments(data))
    ends = [segment.start for segment in all_segments[1:]] + [len(data)]
    first_symbols: dict[int, int] = {}
    for segment, end in zip(all_segments, ends, strict=False):
        body = segment.body
        while segment.kind == _HUFFMAN_TABLES and len(body) > 17:  # an id, 16 counts, then the symbols
            first_symbols[body[0]], body = body[17], body[17 + sum(body[1:17]) :]
        if segment.kind == _START_OF_SCAN and len(body) > 3:
            selectors, (first, last, bit_range) = body[2:-3:2], body[-3:]
            tables = [selector >> 4 for selector in selectors if first == 0]
            tables += [0x10 | selector & 0x0F for selector in selectors if last > 0]
            # A progressive scan that refines the DC holds raw bits, and a gradient can fill the lowest frequencies.
            is_exempt = (last == 0 and bit_range >> 4 > 0) or last in (1, 2)
            yield data[segment.end : end], is_exempt or all(first_symbols.get(table) == 0 for table in tables)
        elif segment.kind == _HUFFMAN_TABLES:  # data follows the tables only if a scan's header was lost
            yield data[segment.start : end], False


def completed(data: bytes) -> bytes | None:
    """Add a missing end marker, as in Samsung's panoramas. None if pixels are missing too."""
    repaired = _up_to_the_last_scan(data)
    warning = _warning(repaired)
    has_all_pixels = not warning or _SURPLUS in warning
    return repaired if has_all_pixels and _has_every_scan(list(segments(repaired))) else None


def _up_to_the_last_scan(data: bytes) -> bytes:
    """Cut the data after the scan that completes the image, and append the end marker."""
    earlier_segments: list[Segment] = []
    for segment in segments(data):
        if earlier_segments and earlier_segments[-1].kind == _START_OF_SCAN and _has_every_scan(earlier_segments):
            return data[: segment.start] + END_OF_IMAGE
        earlier_segments.append(segment)
    return data.removesuffix(b"\xff") + END_OF_IMAGE


def decodes_cleanly(data: bytes, *, like: bytes) -> bool:
    """Whether libjpeg finds no fault, and the same size and colour coding as in the other file's header."""
    return not _warning(data) and simplejpeg.decode_jpeg_header(data) == simplejpeg.decode_jpeg_header(
        like, strict=False
    )


def _warning(data: bytes) -> str:
    """libjpeg's first warning when decoding at an eighth of the size, or an empty string."""
    try:
        is_cmyk = simplejpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK")
        simplejpeg.decode_jpeg(data, "CMYK" if is_cmyk else "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _has_every_scan(file_segments: list[Segment]) -> bool:
    """Whether every coefficient of every channel has its last bit. libjpeg misses a cut between two scans."""
    missing: set[tuple[int, int]] = set()
    is_progressive = False
    for kind, _, body in file_segments:
        if kind in _FRAMES:
            is_progressive = kind == _PROGRESSIVE_FRAME
            missing = {(channel, coefficient) for channel in body[6::3] for coefficient in range(64)}
        elif kind == _START_OF_SCAN and len(body) > 3 and not (is_progressive and body[-1] & 0x0F):
            coefficients = range(body[-3], body[-2] + 1) if is_progressive else range(64)
            missing -= {(channel, coefficient) for channel in body[1:-3:2] for coefficient in coefficients}
    return not missing

"""A JPEG file's segments, without decoding it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN, PROGRESSIVE_FRAME = 0xDA, 0xC2
FRAMES = (0xC0, 0xC1, 0xC2)
"""The Huffman-coded kinds, which every decoder reads."""
_METADATA = {*range(0xE0, 0xF0), 0xFE} - {0xEE}
"""Application data and comments, but not Adobe's, which says how the colours are coded."""
_MARKER = re.compile(rb"\xff([^\x00\xff\x01\xd0-\xd8])")
"""One that has a length, or the end. Within a scan, a data byte of 255 is followed by a zero."""


class Segment(NamedTuple):
    kind: int
    start: int
    body: bytes

    @property
    def end(self) -> int:
        return self.start + 4 + len(self.body)


def segments(data: bytes) -> Iterator[Segment]:
    """Up to the first image's end marker, which is the last of them."""
    place = 0
    while marker := _MARKER.search(data, place):
        place = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        yield Segment(marker[1][0], marker.start(), data[marker.end() + 2 : place])
        if marker[0] == END_OF_IMAGE:
            return


def without_metadata(data: bytes) -> bytes | None:
    """Also without what follows the image, such as a depth map or a clip. None for a cut or an unusual file."""
    found = list(segments(data))
    if not any(own.kind in FRAMES for own in found) or found[-1].kind != END_OF_IMAGE[1]:
        return None
    kept, place = [], 0
    for own in (own for own in found if own.kind in _METADATA):
        kept.append(data[place : own.start])
        place = own.end
    return b"".join([*kept, data[place : found[-1].start], END_OF_IMAGE])

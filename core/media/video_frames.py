"""A decoded video frame as a player shows it: in sRGB, with square pixels, and turned by its display matrix."""

from typing import Any

import numpy as np
from PIL import Image

from mmtool.core.media.colour import HDR_TRANSFERS, tone_mapped
from mmtool.core.media.images import Picture, as_viewed, check_size

_BT709 = 1
"""Primaries, by their code in ITU-T H.273."""
_HDR_SIDE = 2048
"""Tone mapping takes a second for a 4K frame, so such a frame is reduced first."""


def shown(frame: Any, stream: Any, useful_side: int | None) -> Picture:
    check_size(frame.width, frame.height)
    image, (width, height) = _in_srgb(frame, useful_side), (frame.width, frame.height)
    if (ratio := stream.sample_aspect_ratio) and ratio != 1 and 0.25 <= ratio <= 4:
        image, width = image.resize((round(image.width * ratio), image.height)), round(width * ratio)
    reduction = max(width, height) / max(image.size)
    image = _turned(image, frame)
    return Picture(as_viewed(image, useful_side).image, *(round(side * reduction) for side in image.size))


def _in_srgb(frame: Any, useful_side: int | None) -> Image.Image:
    if frame.color_trc not in HDR_TRANSFERS:
        image: Image.Image = frame.to_image()
        return image
    factor = -(-max(frame.width, frame.height) // _HDR_SIDE) if useful_side else 1
    factor = max(1, min(factor, min(frame.width, frame.height) // (useful_side or 1)))
    size = {"width": frame.width // factor, "height": frame.height // factor, "interpolation": "AREA"}
    signal = frame.to_ndarray(format="rgb48le", **size).astype(np.float32) / 65535
    return tone_mapped(signal, frame.color_trc, is_bt2020=frame.color_primaries != _BT709)


def is_turned(frame: Any) -> bool:
    a, b, c, d = _display_matrix(frame)
    return bool(b or c or a < 0 or d < 0)


def _display_matrix(frame: Any) -> tuple[int, int, int, int]:
    """The display matrix (a, b, c, d), which maps a point (x, y), with y downwards, to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a, b, c, d


def _turned(image: Image.Image, frame: Any) -> Image.Image:
    a, b, c, d = _display_matrix(frame)
    if a * d < b * c:  # a mirror, and then a rotation
        image, a, b = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), -a, -b
    return image.rotate(-round(np.degrees(np.arctan2(b, a))), expand=True)

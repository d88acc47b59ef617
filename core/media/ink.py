"""Telling a blank page, for which a document model would invent text."""

import numpy as np
from PIL import Image, ImageChops, ImageFilter

SIDE = 1400
"""A page is judged with this longer side, at which a letter of small print is about 10 pixels high."""
_CONTRAST = 24
"""Ink differs from its surroundings by more grey levels than this. A scanner's noise and shading do not."""
_WINDOW, _LEAST_INK = 16, 24
"""A square of this side that holds a word has at least this many pixels of ink. One with a speck of dust has fewer."""


def is_blank(page: Image.Image) -> bool:
    scale = min(SIDE / max(page.size), 2)  # enlarging it further would blur the letters' edges away
    grey = page.convert("L").resize([max(1, round(side * scale)) for side in page.size])
    contrast = ImageChops.difference(grey, grey.filter(ImageFilter.BoxBlur(_WINDOW)))
    ink = contrast.point(lambda level: 255 * (level > _CONTRAST))
    densest = np.asarray(ink.filter(ImageFilter.BoxBlur((_WINDOW - 1) / 2))).max() / 255
    return bool(densest * _WINDOW**2 < _LEAST_INK)

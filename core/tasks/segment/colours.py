"""A colour for each class, the same in masks and previews."""

import colorsys
import re
from collections.abc import Sequence

from mmtool.core.tasks.segment.baseline import has_baseline

CLOUD, SNOW = (255, 255, 255), (225, 240, 245)
_BACKGROUND = (235, 235, 228)
_AGAINST_BASELINE = [_BACKGROUND, (255, 40, 40), (0, 110, 255), (190, 90, 255)]
_BY_WORD = {"water|flood": (0, 110, 255), "burn|fire": (230, 60, 20)}


def has_background(class_names: Sequence[str]) -> bool:
    """Whether class 0 is only the absence of the others."""
    is_named_so = re.match(r"(no|not|background)\b", class_names[0], re.IGNORECASE) is not None
    return len(class_names) == 2 or is_named_so or has_baseline(class_names)


def class_colours(class_names: Sequence[str]) -> list[tuple[int, int, int]]:
    if has_baseline(class_names):
        return list(_AGAINST_BASELINE)
    colours: list[tuple[int, int, int]] = []
    for number, name in enumerate(class_names):
        red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.75, 0.9))
        named = [c for words, c in _BY_WORD.items() if re.search(words, name, re.IGNORECASE) and c not in colours]
        colours.append(_BACKGROUND if number == 0 and has_background(class_names) else [*named, (red, green, blue)][0])
    return colours

"""Detecting repetition loops in an answer. Works on text, so server and local answers are judged alike.

A cycle in prose is a loop once it is long. Lists and dashed rules repeat legitimately, so a cycle of lines, numbered
or not, or of punctuation is a loop only if the model never leaves it. A cycle in a table or in JSON is never a loop.
DocTags loop once several elements repeat an earlier one's box on the page.
"""

import re

_LONG = 160
"""How many repeated characters make a loop. Ordinary prose repeats shorter phrases."""
_LONG_AT_THE_LIMIT = 48
_PROBE, _TRIES = 24, 16
"""Cycles are found by trying the latest `_TRIES` earlier occurrences of the text's last `_PROBE` characters."""
_STRIDE = 32
_DATA = re.compile(r"[|\t{]|</?\w+>")
_ONE_ENTRY = re.compile(r"^[^,]*(, \w+)\1+,[^,]*$")
"""A list on one line, such as "empty, empty, empty"."""
_COUNTER = re.compile(r"(?m)^[ *#]*\d+(?:[.):](?!\d)|\Z)|\0")
"""A list entry's number, which is compared as a NUL."""
_BOX, _REPEATED_BOXES = re.compile(r"<\w+>(?:<loc_\d+>){4}(?=[^<]*</)"), 4
_ENDINGS = [re.compile(pattern) for pattern in (r"[.!?]\S?(?=\s)|[\n\u3002]", r"[,;\u3001\uff0c]", r"\S(?=\s)")]
"""Where to cut, the best first: after a sentence, a clause or a word."""


def is_looping(text: str) -> bool:
    """Whether a partial answer is looping and should be ended."""
    return bool(_before_repeated_boxes(text) or _period(text.rstrip("\ufffd"), is_cut=False))


def without_loop(text: str, *, is_cut: bool) -> str | None:
    """The text up to the end of its loop's first cycle, or None if it has no loop. `is_cut`: the model was cut off."""
    if is_cut and (start := _before_repeated_boxes(text)):
        return start
    text = text.rstrip("\ufffd")  # half of a character
    counters = iter(_COUNTER.findall(text))
    kept = _first_cycle(_COUNTER.sub("\0", text), is_cut=is_cut)
    return kept and re.sub("\0", lambda _: next(counters), kept)


def _before_repeated_boxes(text: str) -> str | None:
    """The text up to its last element with a box of its own, if enough boxes repeat."""
    boxes = list(_BOX.finditer(text))
    firsts = {box[0]: number for number, box in reversed(list(enumerate(boxes)))}
    if len(boxes) - len(firsts) < _REPEATED_BOXES:
        return None
    following = boxes[max(firsts.values()) + 1 :]
    return text[: following[0].start() if following else None].rstrip()


def _first_cycle(text: str, *, is_cut: bool) -> str | None:
    for end in [*range(_LONG, len(text), _STRIDE), len(text)]:
        if period := _period(text[:end], is_cut=is_cut and end == len(text)):
            while end > period and text[end - 1] == text[end - 1 - period]:
                end -= 1
            last = len(text[:end].rstrip()) - 1
            endings = (ending.search(text, last, end + period) for ending in _ENDINGS)
            return text[: next((ending.end() for ending in endings if ending), end)].rstrip(" \n,;\u3001\uff0c")
    return None


def _period(text: str, *, is_cut: bool) -> int | None:
    """The cycle's length, if the text ends in a loop."""
    probe, end = text[-_PROBE:], len(text)
    for _ in range(_TRIES):
        if (start := text.rfind(probe, 0, max(0, end - 1))) < 0:
            return None
        end = start + len(probe)
        period = len(text) - end
        unit = text[-period:]
        has_words = "\n" not in unit and any(map(str.isalpha, unit))
        is_prose = has_words and not _ONE_ENTRY.search(unit * 8)
        repeated = max(_LONG_AT_THE_LIMIT if has_words else _LONG, period) if is_cut else max(_LONG, 2 * period)
        if (is_prose or is_cut) and text[-repeated:] == text[-repeated - period : -period]:
            is_in_brackets = text.count("[") + text.count("{") > text.count("]") + text.count("}")
            return None if is_in_brackets or _DATA.search(unit) else period
    return None

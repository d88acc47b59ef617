"""Finding that an answer repeats itself. It works on text, so a server's answers are judged as a local model's are.

A cycle in prose is a loop once it is long. Lists and rules of dashes repeat by right, so a cycle of lines or marks
is a loop only if the model never leaves it. One in a table or in JSON never is.
"""

import re

_LONG = 160
"""Characters that only repeat what came before. Ordinary prose repeats shorter phrases."""
_LONG_AT_THE_LIMIT = 48
_PROBE, _TRIES = 24, 16
"""A cycle is found by the last places where a text's last characters stood before."""
_STRIDE = 32
_DATA = re.compile(r"[|\t{]|</?\w+>")
_ONE_ENTRY = re.compile(r"^[^,]*(, \w+(?: \w+)?)\1+,[^,]*$")
"""A list on one line, such as "empty, empty, empty"."""
_ENDINGS = [re.compile(pattern) for pattern in (r"[.!?]\S?(?=\s)|[\n\u3002]", r"[,;\u3001\uff0c]", r"\S(?=\s)")]
"""Where to cut, the best first: after a sentence, a clause or a word."""


def is_looping(text: str) -> bool:
    """Whether an answer that has come this far should be ended."""
    return _period(text.rstrip("\ufffd"), is_cut=False) is not None


def without_loop(text: str, *, is_cut: bool) -> str | None:
    """The text up to the end of its loop's first round. None if it has no loop. `is_cut`: the model had not ended."""
    text = text.rstrip("\ufffd")  # half of a character
    for end in [*range(_LONG, len(text), _STRIDE), len(text)]:
        if period := _period(text[:end], is_cut=is_cut and end == len(text)):
            while end > period and text[end - 1] == text[end - 1 - period]:
                end -= 1
            last = len(text[:end].rstrip()) - 1
            endings = (ending.search(text, last, end + period) for ending in _ENDINGS)
            return text[: next((ending.end() for ending in endings if ending), end)].rstrip(" \n,;\u3001\uff0c")
    return None


def _period(text: str, *, is_cut: bool) -> int | None:
    """The length of a round, if the text ends in a loop."""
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

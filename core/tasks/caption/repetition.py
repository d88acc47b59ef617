"""How much of a caption repeats itself."""

import re

_ORDER = 3
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, kana and Chinese characters, each of which counts as a word."""
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}!-/:-@\[-`{{-~\u3000-\u303f\uff0c]+")


def repetition(text: str) -> float:
    """The share of its word trigrams that have occurred before, as in seq-rep-n. Case and punctuation are ignored."""
    words = _WORD.findall(text.casefold())
    grams = list(zip(*(words[start:] for start in range(_ORDER)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else 0.0

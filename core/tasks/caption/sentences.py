"""Trimming a caption that the token limit cut."""

import re

_END = re.compile(r"""[.!?]+["'\u201d\u2019)\]*]*(?=\s|$)|[\u3002\uff01\uff1f]+[\u300d\u300f\u201d]*""")
_NOT_AN_END = re.compile(r"(?:^\s*\d+|\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|vs|approx|e\.g|i\.e|[A-Z]))\Z", re.MULTILINE)
"""A list's number, an abbreviation or an initial."""


def whole_sentences(text: str) -> str:
    """Up to the end of the last complete sentence. A text with none is kept as it is."""
    for end in reversed(list(_END.finditer(text))):
        if not (end[0] == "." and _NOT_AN_END.search(text[: end.start()])):
            return text[: end.end()]
    return text

"""Decoding text as editors, spreadsheets and Windows shells save it."""

import codecs
from collections.abc import Iterable, Iterator

from mmtool.core.errors import MmtoolError

MAX_LINE = 1 << 20
"""Characters. A longer line means that the file is not what it is taken for."""

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    sample = start[:256]
    for encoding, high, low in ("utf-16-le", sample[1::2], sample[::2]), ("utf-16-be", sample[::2], sample[1::2]):
        if len(high) > 4 and high.count(0) > 0.7 * len(high) and not low.count(0):
            return encoding
    return "utf-8"


def decoded(chunks: Iterable[bytes]) -> Iterator[str]:
    """In UTF-8, stray bytes survive as surrogates, as they do in Python's own file names."""
    decoder = None
    for chunk in chunks:
        if decoder is None:
            encoding = encoding_of(chunk)
            decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if "8" in encoding else "replace")
        yield decoder.decode(chunk)
    if decoder:
        yield decoder.decode(b"", final=True)


def split(texts: Iterable[str], separator: str, name: str) -> Iterator[str]:
    """Each piece, as soon as its separator arrives."""
    rest = ""
    for text in texts:
        *pieces, rest = (rest + text).split(separator)
        if max(map(len, [rest, *pieces])) > MAX_LINE:
            raise MmtoolError(f"{name} has a line longer than the limit of {MAX_LINE:,} characters.")
        yield from pieces
    if rest:
        yield rest

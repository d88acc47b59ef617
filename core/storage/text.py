"""Decoding text as editors, spreadsheets and Windows shells save it."""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator
from functools import cache

from mmtool.core.errors import MmtoolError

log = logging.getLogger(__name__)

_STRAY_BYTE = re.compile("[\udc80-\udcff]")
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


def file_lines(path: str) -> Iterator[str]:
    """A file's lines, whatever their ending. One that is not UTF-8 is read as Windows-1252, as Excel saves it."""
    with open(path, "rb") as file:
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        texts = (newlines.decode(text) for text in decoded(iter(lambda: file.read(1 << 16), b"")))
        for line in split(texts, "\n", path):
            if _STRAY_BYTE.search(line):
                line = line.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
                _warn_once_of_encoding(path)
            yield line.lstrip("\ufeff").rstrip("\x1a")


@cache
def _warn_once_of_encoding(path: str) -> None:
    log.warning("%s is not UTF-8, so it is read as Windows-1252. If its text looks wrong, save it as UTF-8.", path)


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

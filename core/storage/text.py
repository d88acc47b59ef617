"""Text as editors, spreadsheets and Windows shells save it. chardet names the encoding."""

import codecs
import io
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

from mmtool.core.errors import MmtoolError
from mmtool.core.storage import fs
from mmtool.core.storage.names import printable

log = logging.getLogger(__name__)

MAX_LINE = 1 << 20
"""Characters. A longer line means that the file is not what it is taken for."""

_BLOCK_BYTES = 1 << 16
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_MARKED_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
"""Without a byte order mark, UTF-16 is known by its zero bytes, so text that holds NULs needs the mark."""
_BYTE_ENCODINGS = ("utf-8", "cp1252")


def decode_text(data: bytes, encodings: Sequence[str] = _ENCODINGS) -> str:
    return data.decode(_detect(data, encodings), "replace").rstrip("\x1a")


def decode_stream(chunks: Iterable[bytes], *, holds_nul: bool = False) -> Iterator[str]:
    """Text as it arrives. The first chunk shows whether it is UTF-16 or UTF-32.

    It cannot show that later bytes are UTF-8. Those that are not become surrogates, as in Python's own file names.
    """
    rest = iter(chunks)
    first = next(filter(None, rest), b"")
    encoding = _detect(first, _MARKED_ENCODINGS if holds_nul else _ENCODINGS)
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return codecs.iterdecode(chain([first], rest), "utf-8" if encoding == "cp1252" else encoding, errors)


def file_lines(path: str) -> Iterator[str]:
    """A file's lines, whatever their ending, in bounded memory.

    Lines that are not UTF-8 are detected one by one. Files that were joined mix encodings, and chardet would give the
    whole of such a file one.
    """
    with fs.open_file(path) as file:
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        texts = map(newlines.decode, decode_stream(iter(lambda: file.read(_BLOCK_BYTES), b"")))
        for line in split_stream(texts, "\n", path):
            if printable(line) != line:
                data = line.encode("utf-8", "surrogateescape")
                line = data.decode(_detect(data + b"\n", _BYTE_ENCODINGS, if_binary="cp1252"), "replace")
                _warn_once(path)
            yield line.lstrip("\ufeff").rstrip("\x1a")


def split_stream(texts: Iterable[str], separator: str, name: str) -> Iterator[str]:
    """Each piece, as soon as its separator arrives."""
    rest = ""
    for text in texts:
        *pieces, rest = (rest + text).split(separator)
        if max(map(len, [rest, *pieces])) > MAX_LINE:
            raise MmtoolError(f"{name} has a line longer than the limit of {MAX_LINE:,} characters.")
        yield from pieces
    if rest:
        yield rest


def _detect(data: bytes, encodings: Sequence[str], if_binary: str = "utf-8") -> str:
    """chardet names no encoding for text with control characters."""
    import chardet

    found = chardet.detect(data, include_encodings=encodings, max_bytes=max(1, len(data)))
    return codecs.lookup(found["encoding"] or if_binary).name


@cache
def _warn_once(path: str) -> None:
    log.warning("%s is not UTF-8, so it is read as Windows-1252. If its text looks wrong, save it as UTF-8.", path)

"""Decoding text as editors, spreadsheets and Windows shells save it. chardet detects the encoding."""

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
"""In characters. A longer line means that the file is not in the expected format."""

_BLOCK_BYTES = 1 << 16
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_MARKED_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
"""For text with NULs. UTF-16 without a byte order mark is left out, because it is detected by its zero bytes."""
_BYTE_ENCODINGS = ("utf-8", "cp1252")


def decode_text(data: bytes, encodings: Sequence[str] = _ENCODINGS) -> str:
    return data.decode(_detect(data, encodings), "replace").rstrip("\x1a")


def decode_stream(chunks: Iterable[bytes], *, holds_nul: bool = False) -> Iterator[str]:
    """Decode a stream incrementally. The first chunk shows whether it is UTF-16 or UTF-32.

    Any other stream is read as UTF-8, and invalid bytes become surrogate escapes, as in Python's file names.
    """
    remaining_chunks = iter(chunks)
    first_chunk = next(filter(None, remaining_chunks), b"")
    encoding = _detect(first_chunk, _MARKED_ENCODINGS if holds_nul else _ENCODINGS)
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return codecs.iterdecode(
        chain([first_chunk], remaining_chunks), "utf-8" if encoding == "cp1252" else encoding, errors
    )


def file_lines(path: str) -> Iterator[str]:
    """A file's lines, whatever their ending, in bounded memory.

    The encoding of each non-UTF-8 line is detected separately, because concatenated files can mix encodings.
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
    """Split streamed text, and yield each piece as soon as its separator arrives."""
    pending = ""
    for text in texts:
        *pieces, pending = (pending + text).split(separator)
        if max(map(len, [pending, *pieces])) > MAX_LINE:
            raise MmtoolError(f"{name} has a line longer than the limit of {MAX_LINE:,} characters.")
        yield from pieces
    if pending:
        yield pending


def _detect(data: bytes, encodings: Sequence[str], if_binary: str = "utf-8") -> str:
    """The likeliest of `encodings`. Returns `if_binary` for text with control characters, which chardet rejects."""
    import chardet

    detection = chardet.detect(data, include_encodings=encodings, max_bytes=max(1, len(data)))
    return codecs.lookup(detection["encoding"] or if_binary).name


@cache
def _warn_once(path: str) -> None:
    log.warning("%s is not UTF-8, so it is read as Windows-1252. If its text looks wrong, save it as UTF-8.", path)

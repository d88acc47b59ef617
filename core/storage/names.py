"""Names that are safe to store: digests, and paths as printable text."""

import hashlib

LEDGER = ".mmtool-written"
"""The name of the file that lists what mmtool wrote into a folder."""
EXPORTED = ".mmtool-export"
"""An empty file that marks a folder of exported copies. Those are listed only if the user names that folder."""


def digest(*fields: str) -> str:
    """A 128-bit hash of the strings. Lengths are hashed too, so ("ab", "c") differs from ("a", "bc")."""
    joined = "".join(f"{len(text)}:{text}" for text in fields)
    return hashlib.blake2b(joined.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()


def printable(text: str) -> str:
    r"""Text that Parquet and JSON can hold: a byte that is not UTF-8 is written as \xNN."""
    if text.isascii():
        return text
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()


def one_line(path: str) -> str:
    r"""Escape line breaks as \xNN, for output that has one path per line."""
    return path.replace("\n", "\\x0a").replace("\r", "\\x0d")

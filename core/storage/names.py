"""Names that are safe to store: digests, and paths as printable text."""

import hashlib

LEDGER = ".mmtool-written"
"""The record of what mmtool wrote into a folder."""


def digest(*fields: str) -> str:
    """A 128-bit name for some texts. Lengths are hashed too, so ("ab", "c") differs from ("a", "bc")."""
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
    r"""For a list of paths: a line break in one is written as \xNN."""
    return path.replace("\n", "\\x0a").replace("\r", "\\x0d")

"""Filtering items by name or size."""

import os
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from unicodedata import normalize

from braceexpand import UnbalancedBracesError, braceexpand
from PIL import Image

from mmtool.core.errors import ItemError
from mmtool.core.media.images import header_size
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import File, open_content
from mmtool.core.storage.urls import without_query

EXCLUDED, NOT_INCLUDED = "excluded", "not included"
"""Why a file was skipped."""


def matches(item: Item, globs: Iterable[str]) -> bool:
    """A glob matches the file name or, if it has a slash, the end of the path. A plain word also matches a folder."""
    path = _folded(without_query(item.name or item.path))
    for glob in (_folded(expansion) for pattern in globs for expansion in _alternatives(pattern)):
        glob = glob.removeprefix("./").removeprefix("**/") + "*" * glob.endswith("/")
        if "/" not in glob:
            if fnmatchcase(os.path.basename(path), glob) or glob in path.split("/"):
                return True
        elif any(
            fnmatchcase(path, lead + variant) for lead in ("", "*/") for variant in (glob, glob.replace("/**/", "/"))
        ):
            return True
    return False


def is_smaller(item: Item, side: int) -> bool:
    """Whether any of the item's images has a side below `side`. Parts without a readable header are ignored."""
    for part in item.parts:
        with suppress(ItemError, OSError):
            if isinstance(part, File | bytes):
                with open_content(part) as file:
                    if min(header_size(file)) < side:
                        return True
            elif isinstance(part, Image.Image) and min(part.size) < side:
                return True
    return False


def _alternatives(glob: str) -> list[str]:
    with suppress(UnbalancedBracesError):
        return [glob, *islice(braceexpand(glob, escape=False), 1000)] if "{" in glob else [glob]
    return [glob]


def _folded(text: str) -> str:
    return normalize("NFC", text).lower()

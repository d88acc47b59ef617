"""Leaving items out by their name or their size."""

import os
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from unicodedata import normalize

from PIL import Image

from mmtool.core.errors import ItemError
from mmtool.core.media.images import header_size
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import File, open_content
from mmtool.core.storage.urls import without_query


def matches(item: Item, globs: Iterable[str]) -> bool:
    """A glob is for the file's or the member's name or, if it has a slash, for the end of its path. Case is ignored."""
    path = _folded(without_query(item.name or item.path))
    for glob in map(_folded, globs):
        glob = glob.removeprefix("./").removeprefix("**/") + "*" * glob.endswith("/")
        if "/" not in glob:
            if fnmatchcase(os.path.basename(path), glob):
                return True
        elif any(fnmatchcase(path, lead + own) for lead in ("", "*/") for own in (glob, glob.replace("/**/", "/"))):
            return True
    return False


def is_smaller(item: Item, side: int) -> bool:
    """Whether an image of the item has a shorter side. What has no image's header is left to the decoder."""
    for part in item.parts:
        with suppress(ItemError, OSError):
            if isinstance(part, File | bytes):
                with open_content(part) as file:
                    if min(header_size(file)) < side:
                        return True
            elif isinstance(part, Image.Image) and min(part.size) < side:
                return True
    return False


def _folded(text: str) -> str:
    return normalize("NFC", text).lower()

"""Leaving items out by their name or their size."""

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


def matches(item: Item, globs: Iterable[str]) -> bool:
    """A glob is for the name or, with a slash, for the end of the path. A plain word may name a folder too."""
    path = _folded(without_query(item.name or item.path))
    for glob in (_folded(one) for own in globs for one in _alternatives(own)):
        glob = glob.removeprefix("./").removeprefix("**/") + "*" * glob.endswith("/")
        if "/" not in glob:
            if fnmatchcase(os.path.basename(path), glob) or glob in path.split("/"):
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


def _alternatives(glob: str) -> list[str]:
    with suppress(UnbalancedBracesError):
        return [glob, *islice(braceexpand(glob, escape=False), 1000)] if "{" in glob else [glob]
    return [glob]


def _folded(text: str) -> str:
    return normalize("NFC", text).lower()

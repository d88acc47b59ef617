"""Filtering items by name or size."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby, islice
from unicodedata import normalize

from braceexpand import UnbalancedBracesError, braceexpand
from PIL import Image

from mmtool.core.errors import ItemError, require
from mmtool.core.media.images import header_size
from mmtool.core.media.pieces import MAX_PAGES
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import File, open_content
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.urls import without_query

EXCLUDED, NOT_INCLUDED, OTHER_PAGES, TWIN = "excluded", "not included", "not in --pages", "raw with a twin"
"""Why a file or a page was skipped."""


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


def page_ranges(text: str) -> list[range]:
    """From a text such as `1-3,7,10-`."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(-\s*(\d{1,9})?\s*)?", part)
        first, last = (int(match[1]), int(match[3] or (MAX_PAGES if match[2] else match[1]))) if match else (0, 0)
        require(1 <= first <= last, f"--pages takes page numbers from 1, as in 1-3,7,10-, and not {text!r}.")
        ranges.append(range(first, last + 1))
    return ranges


def without_twins(items: Iterable[Item], twins: Mapping[str, Collection[str]], skipped: Counter[str]) -> Iterator[Item]:
    """`twins` has, for an extension, those that it gives way to. In a sorted listing, twins are neighbours."""
    for _, group in groupby(items, lambda item: os.path.splitext(item.name)[0].lower()):
        seen, waiting = set(), []
        for item in group:
            seen.add(extension := extension_of(item.name))
            is_listed_by_user = item.source and not item.is_embedded  # a manifest's row
            if extension in twins and not is_listed_by_user:
                waiting.append((item, twins[extension]))
            else:
                yield item
        for item, rivals in waiting:
            if seen.isdisjoint(rivals):
                yield item
            else:
                skipped[TWIN] += 1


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

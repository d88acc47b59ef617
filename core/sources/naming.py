"""The sources as the user names them: URLs are admitted, and brace ranges expanded."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from braceexpand import UnbalancedBracesError, braceexpand

from mmtool.core.errors import require
from mmtool.core.sources.folders import glob_matches
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import admit, is_url, redacted

HUB_PREFIX = "hf://datasets/"
MAX_NAMES = 1_000_000

T = TypeVar("T")


class _Named(str):
    """A name that `expanded` returned. Admitting it again would lose the URL's signature."""


def expanded(named: Iterable[AnyPath | T]) -> list[AnyPath | T]:
    """Expand brace ranges and admit URLs. This is idempotent."""
    return [expansion for name in named for expansion in (_names(name) if isinstance(name, str) else [name])]


def _names(name: str) -> Iterator[str]:
    if isinstance(name, _Named) or name.startswith(HUB_PREFIX):
        yield name
    else:
        yield from (_Named(admit(expansion) if is_url(expansion) else expansion) for expansion in _without_braces(name))


def _without_braces(name: str) -> list[str]:
    """A local name that exists as typed is literal."""
    if "{" not in name or (not is_url(name) and next(glob_matches(os.path.expanduser(name)), None)):
        return [name]
    try:
        names = list(islice(braceexpand(name, escape=False), MAX_NAMES + 1))
    except UnbalancedBracesError:
        return [name]
    require(len(names) <= MAX_NAMES, f"{redacted(name)} stands for more than {MAX_NAMES:,} names.")
    return names

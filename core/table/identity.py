"""What a table records of an item besides its results."""

import os
from typing import NamedTuple

from mmtool.core.storage.names import digest

ORIGIN_HALF = 8


class Stamp(NamedTuple):
    """The `item_stamp` column, as `content/variant;origin;group;source`. Empty parts at the end are left out."""

    content: str
    """Changes when the content may have changed."""
    variant: str = ""
    """A digest of the dataset's column values."""
    origin: str = ""
    """Digests of the run's working folder; see `origin_of`. Rows of the first release have none."""
    group: str = ""
    """The id of the image and its question, if the row is stored under a different id."""
    source: str = ""
    """The `source_id` of the dataset that listed it. Older tables have it only in error rows."""

    @classmethod
    def parse(cls, text: str) -> "Stamp":
        head, *rest = text.split(";")
        content, _, variant = head.partition("/")
        return cls(content, variant, *rest[:3])

    def __str__(self) -> str:
        head = f"{self.content}/{self.variant}" if self.variant else self.content
        return ";".join([head, self.origin, self.group, self.source]).rstrip(";")


def tagged(content: str, tag: str, count: int | None) -> str:
    """Add a tag for a remote partition's version, as `content@tag`. The partition's last item also gets `:count`."""
    return f"{content}@{tag}" + (f":{count}" if count else "")


def origin_of(start: str, folder: str) -> tuple[str, str]:
    """Two digests of a run's working folder: relative to the output's folder, and absolute."""
    return digest(os.path.relpath(start, folder))[:ORIGIN_HALF], digest(start)[:ORIGIN_HALF]


def source_id(source: str, folder: str) -> str:
    """A digest of a dataset's URL, or of its real path relative to the output's folder."""
    return digest(os.path.relpath(source, folder) if os.path.isabs(source) else source)[:12]


class Identity(NamedTuple):
    path: str
    key: str
    stamp: Stamp
    replaces: str | None = None
    """The key that it had before its project was moved."""

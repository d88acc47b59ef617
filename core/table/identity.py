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
    """Where the run started. Rows of the first release have none."""
    group: str = ""
    """The id of the image and its question, where the row is stored under another."""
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
    """A content stamp that names its remote partition in one version, as `content@tag`. The last adds `:count`."""
    return f"{content}@{tag}" + (f":{count}" if count else "")


def origin_of(start: str, folder: str) -> tuple[str, str]:
    """Two digests of where a run started: as seen from the output's folder, and absolute."""
    return digest(os.path.relpath(start, folder))[:ORIGIN_HALF], digest(start)[:ORIGIN_HALF]


def source_id(source: str, folder: str) -> str:
    """A dataset's real path as seen from the output's folder, or its URL, as a digest."""
    return digest(os.path.relpath(source, folder) if os.path.isabs(source) else source)[:12]


class Identity(NamedTuple):
    path: str
    key: str
    stamp: Stamp
    replaces: str | None = None
    """The key that it had before its project was moved."""

"""The unit of work and of resume."""

import hashlib
import os
import stat
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from mmtool.core.errors import ItemError, describe
from mmtool.core.media.pieces import Piece
from mmtool.core.storage import fs, remote
from mmtool.core.storage.content import File, file_sha256, stamp_of
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.objects import Object
from mmtool.core.storage.urls import Access, has_hidden_value, is_remote, is_web, without_secrets

MAX_IMAGES = 256
"""The most images or frames in one item."""
UNREADABLE_STAMP, MEMORY_STAMP = "unreadable", "memory"
"""For a dataset's row that cannot be read, and for an object that was handed to the Python API."""

MAX_URL = 8192


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    """As the user would name it."""
    key: str
    """The same for every spelling of the path."""
    stamp: str = ""
    """Changes when the content may have changed. Empty when the content cannot be reached."""
    parts: tuple[Any, ...] = ()
    """The content: `File`s, the `Access` to a row's URL, encoded bytes or objects in memory."""
    name: str = ""
    """The file's own path, bytes and all, or its name inside a dataset."""
    content: str | None = None
    """The hash of the content, where the source knows it."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The columns of a dataset row that the task asked for."""
    variant: str = ""
    """A digest of `fields`. Rows that share a key but differ here are separate items."""
    problem: str | None = None
    """Why it will get an error row, where the source already knows."""
    source: str = ""
    """The real path or hub name of the dataset that lists it."""
    is_embedded: bool = False
    """Whether its key is a row or an archive member of that dataset, which has only one question at a time."""
    dealt: int = 0
    """A bit for each split of the job that assigned the item's whole partition to this shard."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Values derived from the content, so not part of the item's identity: hint texts, EXIF tags, clip times."""
    piece: Piece | None = None
    """Which clip or page of its file it is."""
    prompts: tuple[str, ...] = ()
    """For a redone item: the prompts to ask verbatim, in place of the job's."""


def file_item(path: str, real: str | None = None, status: os.stat_result | None = None) -> Item:
    """The item for one file. A caller that has the real path or the status passes them to save system calls."""
    shown = printable(path)
    if "\0" in path:
        return Item(shown.replace("\0", "\\x00"), digest(path), problem="the path holds a NUL character")
    if is_remote(path):
        return _remote_item(path)
    real = real or fs.real_path(path)
    try:
        status = status or fs.status(real)
    except OSError as error:
        return Item(shown, digest(real), problem=f"cannot read the file: {describe(error)}")
    if not stat.S_ISREG(status.st_mode):
        return Item(shown, digest(real), problem="not a regular file")
    stamp = stamp_of(status)
    return Item(shown, digest(real), stamp, (File(real, stamp),), path)


def object_item(info: Object) -> Item:
    stamp = info.stamp
    return Item(printable(info.url), digest(info.url), stamp, (File(info.url, stamp),), info.url)


def _remote_item(url: str) -> Item:
    try:
        info = remote.info(url)
    except OSError as error:
        return Item(printable(url), digest(url), problem=f"cannot read the file: {describe(error)}")
    return Item(printable(url), digest(url), problem="not a regular file") if info.is_folder else object_item(info)


def content_hash(item: Item) -> str:
    """The SHA-256 of the item's bytes; with several parts, of their hashes in order."""
    if item.piece and isinstance(item.parts[0], File):
        with _one_file:
            return _hash_once(item.parts[0])
    return item.content or joint_hash([_hash_part(part) for part in item.parts])


def joint_hash(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def _hash_part(part: File | bytes) -> str:
    if isinstance(part, bytes):
        return hashlib.sha256(part).hexdigest()
    try:
        return file_sha256(part.path)
    except OSError as error:
        raise ItemError(f"cannot read the file: {describe(error)}") from error


_hash_once, _one_file = lru_cache(8)(_hash_part), threading.Lock()
"""A long file is read once for all of its pieces."""


@dataclass(frozen=True)
class Links:
    fetch: bool = False
    allow_private: bool = False

    def item(self, url: str) -> Item:
        """The item for a URL. Its content is assumed not to change, so a rerun fetches only the URLs that failed."""
        name = without_secrets(url := url.strip())
        display_path, key = printable(name[:MAX_URL]), digest(name)
        if problem := self._refusal(url):
            return Item(display_path, key, UNREADABLE_STAMP, problem=problem)
        return Item(display_path, key, f"url-{key[:16]}", (Access(url, public_only=not self.allow_private),), name)

    def _refusal(self, url: str) -> str | None:
        if not is_web(url):
            return "it is a URL that mmtool does not fetch: only http and https are"
        if not self.fetch:
            return "it is a URL, which mmtool does not fetch without --fetch-urls"
        if has_hidden_value(url):
            return "a table does not keep the secret in its URL; for a redo, name the list that has it"
        return f"the URL is over the limit of {MAX_URL:,} characters" if len(url) > MAX_URL else None

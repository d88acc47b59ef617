"""The user's cache folder: small JSON documents, and files on their way to or from an object store."""

import json
import logging
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from mmtool.core.errors import describe
from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.atomic import replacing
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_remote

log = logging.getLogger(__name__)


def read_cached(topic: str, key: str) -> Any:
    """The cached document, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(fs.read_bytes(_path(topic, key)))
    return None


def write_cached(topic: str, key: str, document: object) -> None:
    path = _path(topic, key)
    try:
        fs.make_folder(path.parent)
        with replacing(path, path.with_suffix(f".{uuid.uuid4().hex}.tmp")) as draft:  # other runs may write it too
            fs.write_bytes(draft, json.dumps(document).encode())
    except OSError as error:
        log.debug("Cannot write the cache in %s: %s.", path.parent, describe(error))


def cache_folder(topic: str) -> Path:
    return Path(os.environ.get("MMTOOL_CACHE") or user_cache_path("mmtool"), topic)


def _path(topic: str, key: str) -> Path:
    return cache_folder(topic) / f"{digest(key)}.json"


@contextmanager
def uploading(target: AnyPath) -> Iterator[Path]:
    """Yield a local path to write, and upload it afterwards. A local target is written directly."""
    if not is_remote(target):
        yield Path(target)
        return
    with tempfile.TemporaryDirectory(prefix="mmtool-") as folder:
        yield (path := Path(folder, Path(target).name))
        object_stores.upload(str(path), str(target))


def staging_folder(url: str) -> Path:
    """The local staging folder for a URL. It is the same on every run, so unfinished work can be resumed."""
    return cache_folder("staging") / digest(url)


def fetched(url: str) -> str:
    """Download to a file of the same name that lasts until exit. A missing object gives a path with no file."""
    path = Path(_scratch().name, digest(url.rpartition("/")[0]), url.rpartition("/")[2])
    fs.make_folder(path.parent)
    try:
        with fs.open_file(path, "wb") as file:
            remote.download(url, file)
    except FileNotFoundError:
        fs.remove(path)
    return str(path)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="mmtool-")

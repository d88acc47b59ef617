"""Files that are finished on the local disk, and then uploaded to their final key."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from mmtool.core.storage import fs, object_stores, remote
from mmtool.core.storage.cache import cache_folder
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_remote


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

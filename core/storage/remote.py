"""Reading an admitted URL, from an object store or a web server. The clients are imported only when needed."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, BinaryIO, cast

from mmtool.core.errors import Unreachable
from mmtool.core.storage import object_stores
from mmtool.core.storage.objects import Object, RangeReader
from mmtool.core.storage.urls import Access, access_to, is_web

_BLOCK_BYTES = 1 << 20
_COPY_BYTES = 16 << 20
_REMEMBERED = 4096


_last: dict[str, tuple[Object, str]] = {}


def info(url: str) -> Object:
    return _noted(_info(url))


def last_seen(url: str) -> tuple[Object, str]:
    """The last result of `info`, and its stamp. This saves a request if the caller checks the file after reading."""
    return _last.get(url) or ((entry := info(url)), entry.stamp)


def listed(folder: str) -> Iterator[Object]:
    return map(_noted, object_stores.walk(folder))


def _noted(entry: Object) -> Object:
    if len(_last) >= _REMEMBERED:
        _last.clear()
    _last[entry.url] = entry, entry.stamp
    return entry


def _info(url: str) -> Object:
    if not is_web(url):
        return object_stores.info(url)
    from mmtool.core.storage import web

    with _naming(url):
        return web.info(url, _access(url))


def find(url: str) -> Object | None:
    """The object's details, or None if it does not exist. An unreachable store raises an error."""
    with suppress(FileNotFoundError):
        return info(url)
    return None


def open_file(url: str, block_bytes: int = _BLOCK_BYTES) -> BinaryIO:
    raw: RangeReader
    if not is_web(url):
        raw = object_stores.StoredFile(url)
    elif size := info(url).size:
        from mmtool.core.storage import web

        raw = web.WebFile(_access(url), size)
    else:
        return spooled(url)
    return io.BufferedReader(raw, block_bytes)


def read(url: str) -> bytes:
    """Read a whole small file in one request."""
    if not is_web(url):
        return object_stores.read(url)
    download(url, data := io.BytesIO())
    return data.getvalue()


def download(url: str, target: IO[bytes]) -> None:
    if is_web(url):
        from mmtool.core.storage import web

        web.download(_access(url), target)
    else:
        shutil.copyfileobj(object_stores.StoredFile(url), target, _COPY_BYTES)


def spooled(url: str) -> BinaryIO:
    """Download to a temporary file, for content that is read more than once."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        download(url, file)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return cast(BinaryIO, file)


def glob(pattern: str) -> Iterator[tuple[Object, str]]:
    """The files that match, or lie in a matching folder, each with its path below the last wildcard-free folder."""
    from fsspec.utils import glob_translate

    prefix = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
    folder, _, start = prefix.rpartition("/")
    matches = re.compile(glob_translate(pattern[len(folder) + 1 :].rstrip("/"))).match
    for entry in object_stores.walk(folder, start) if "://" in folder else ():
        relative = entry.url[len(folder) + 1 :]
        if matches(relative) or any(matches(relative[: slash.start()]) for slash in re.finditer("/", relative)):
            yield _noted(entry), relative


def _access(url: str) -> Access:
    if (access := access_to(url)) is None:
        raise Unreachable("mmtool was not asked to read this URL")
    return access


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Unreachable(f"{url}: {error}") from error

"""A file on a web server: its size and version, and its bytes by ranges."""

import io
import tempfile
from typing import IO

import httpx2

from mmtool.core.errors import Unreachable
from mmtool.core.storage import web
from mmtool.core.storage.objects import Object, RangeReader
from mmtool.core.storage.urls import Access

_MAX_FOUND_BYTES = 8 << 30
"""The most that is spooled for a URL found in data."""


def info(url: str, access: Access) -> Object:
    try:
        try:
            size, version = web.request(access, _size_and_version, "HEAD")
        except web.StatusError as error:
            if error.status not in (400, 401, 403, 405, 501):  # a URL that is signed for GET refuses HEAD
                raise
            size, version = web.request(access, _size_and_version, headers={"Range": "bytes=0-0"})
    except web.StatusError as error:
        if error.status in (404, 410):
            raise FileNotFoundError(2, str(error)) from error
        if error.status != 416:  # an empty file has no first byte
            raise
        size, version = 0, ""
    return Object(url, size, version)


def download(access: Access, target: IO[bytes]) -> None:
    web.request(access, lambda response: _copy(access, response, target))


class WebFile(RangeReader):
    """From a server that takes no ranges, the file is spooled to disk whole."""

    def __init__(self, access: Access, size: int) -> None:
        super().__init__(size)
        self._access, self._version = access, ""
        self._spool: IO[bytes] | None = None

    def fetch(self, start: int, stop: int) -> bytes:
        if self._spool is None:
            headers = {"Range": f"bytes={start}-{stop - 1}"}
            if data := web.request(self._access, lambda response: self._read(response, start, stop), headers=headers):
                return data
        spool = self._spool or io.BytesIO()
        spool.seek(start)
        return spool.read(stop - start)

    def close(self) -> None:
        if self._spool:
            self._spool.close()
        super().close()

    def _read(self, response: httpx2.Response, start: int, stop: int) -> bytes:
        version = _size_and_version(response)[1]
        if self._version and version != self._version:
            raise Unreachable("the file changed while it was read; run the command again")
        self._version = version
        if response.status_code != 206:
            self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
            _copy(self._access, response, self._spool)
            return b""
        if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise Unreachable("the server sent another range than was asked for")
        return web.body(response, stop - start)


def _copy(access: Access, response: httpx2.Response, target: IO[bytes]) -> None:
    target.seek(0)
    target.truncate()
    for chunk in web.chunks(response):
        target.write(chunk)
        if access.public_only and target.tell() > _MAX_FOUND_BYTES:
            raise Unreachable(f"it is over the limit of {_MAX_FOUND_BYTES:,} bytes")


def _size_and_version(response: httpx2.Response) -> tuple[int, str]:
    """The size is 0 where the server does not say."""
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else 0, headers.get("ETag") or headers.get("Last-Modified") or ""

"""HTTP requests with time-outs, retries and a connection limit per host, and web files read by ranges."""

import io
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from email.utils import parsedate_to_datetime
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from importlib import metadata
from typing import IO, TypeVar
from weakref import WeakValueDictionary

import httpx2

from mmtool.core.errors import Unreachable, describe
from mmtool.core.storage.addresses import PublicOnly
from mmtool.core.storage.background import in_background
from mmtool.core.storage.objects import Object, RangeReader
from mmtool.core.storage.urls import Access, host_of, is_web, redacted

ATTEMPTS = 3
MAX_REDIRECTS = 5
PER_HOST = 8
TIMEOUT = 15.0
"""In seconds, for connecting and for each read."""
_HEADER_TIMEOUTS = 3
"""The headers must arrive within this many time-outs: one each for connecting, TLS and the first byte."""
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60.0
_SLOWEST = 8192
"""The lowest accepted rate in bytes a second. A slower server could hold a connection slot for ever."""

T = TypeVar("T")

_MAX_GUARDED_BYTES = 8 << 30
"""The largest download for a URL that came from a dataset."""


class StatusError(Unreachable):
    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}".strip())
        self.status = response.status_code
        self.pause = retry_after(response.headers.get("Retry-After"))


class _Host:
    def __init__(self) -> None:
        self.places = threading.Semaphore(PER_HOST)
        self.quiet_until = 0.0


_hosts: WeakValueDictionary[str, _Host] = WeakValueDictionary()
_hosts_lock = threading.Lock()


def request(
    access: Access, read: Callable[[httpx2.Response], T], method: str = "GET", headers: Mapping[str, str] | None = None
) -> T:
    """Send a request and pass the response to `read`, retrying both if need be. Failures raise `Unreachable`."""
    attempt, hosts = 0, list[_Host]()
    while True:
        attempt += 1
        pause = FIRST_PAUSE * 2 ** (attempt - 1)
        try:
            return _following_redirects(access, read, method, headers or {}, hosts)
        except StatusError as error:
            is_transient = error.status in (408, 429) or (error.status >= 500 and error.status != 501)
            if not is_transient or attempt == ATTEMPTS or error.pause > LONGEST_PAUSE:
                raise
            hosts[-1].quiet_until = max(hosts[-1].quiet_until, time.monotonic() + error.pause)
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError, ValueError) as error:
            raise Unreachable("the URL is not valid") from error
        except httpx2.RequestError as error:
            if attempt == ATTEMPTS:
                is_timeout = isinstance(error, httpx2.TimeoutException)
                raise Unreachable("the server timed out" if is_timeout else redacted(describe(error))) from error
        time.sleep(pause)


def chunks(response: httpx2.Response) -> Iterator[bytes]:
    start, size = time.monotonic(), 0
    for chunk in response.iter_bytes():
        size += len(chunk)
        if time.monotonic() - start > 2 * TIMEOUT + size / _SLOWEST:
            raise Unreachable("the server sends too slowly")
        yield chunk


def body(response: httpx2.Response, limit: int) -> bytes:
    content_length, data = response.headers.get("Content-Length", ""), bytearray()
    for chunk in chunks(response):
        data += chunk
        if len(data) > limit or (content_length.isdecimal() and int(content_length) > limit):
            raise Unreachable(f"it is over the limit of {limit:,} bytes")
    return bytes(data)


def retry_after(header: str | None) -> float:
    """The seconds to wait, from a Retry-After header that holds a number or a date."""
    try:
        if header and header.replace(".", "").isdecimal():
            return float(header)
        return parsedate_to_datetime(header or "").timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


def _following_redirects(
    access: Access, read: Callable[[httpx2.Response], T], method: str, headers: Mapping[str, str], hosts: list[_Host]
) -> T:
    """Follow redirects here, because httpx would read each redirect's body whatever its size."""
    client = _client(access.public_only)
    outgoing = client.build_request(method, access.signed, headers=headers, timeout=TIMEOUT)
    for _ in range(MAX_REDIRECTS + 1):
        if not is_web(str(outgoing.url)):
            raise Unreachable("it redirects to a URL that is not http or https")
        with _hosts_lock:
            hosts.append(host := _hosts.setdefault(host_of(str(outgoing.url)), _Host()))
        with host.places:
            time.sleep(max(0.0, host.quiet_until - time.monotonic()))
            with closing(_headers_of(client, outgoing)) as response:
                if response.is_success:
                    return read(response)
                if response.next_request is None:
                    raise StatusError(response)
                outgoing = response.next_request
    raise Unreachable(f"it redirects more than {MAX_REDIRECTS} times")


def _headers_of(client: httpx2.Client, outgoing: httpx2.Request) -> httpx2.Response:
    """Send with a total deadline for the headers. The httpx time-out restarts with every byte received."""
    sending = in_background(lambda: client.send(outgoing, stream=True))
    try:
        return sending.result(_HEADER_TIMEOUTS * TIMEOUT)
    except TimeoutError:
        sending.add_done_callback(lambda late: None if late.exception() else late.result().close())
        raise Unreachable("the server sends too slowly") from None


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), ()
    return True


logging.getLogger("httpx2").addFilter(_redact)  # it logs each request's URL


@cache
def _client(public_only: bool) -> httpx2.Client:
    """The shared client. With `public_only` it uses no proxy, since a proxy would bypass the address guard."""
    limits, transport = httpx2.Limits(max_connections=None, max_keepalive_connections=64), None
    if public_only:
        transport = httpx2.HTTPTransport(limits=limits)
        assert hasattr(transport._pool, "_network_backend")  # httpx has no argument for it
        transport._pool._network_backend = PublicOnly()
    headers = {"User-Agent": f"mmtool/{metadata.version('mmtool')}", "Accept-Encoding": "identity"}
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    return httpx2.Client(transport=transport, limits=limits, headers=headers, cookies=no_cookies)


def info(url: str, access: Access) -> Object:
    try:
        try:
            size, version = request(access, _size_and_version, "HEAD")
        except StatusError as error:
            if error.status not in (400, 401, 403, 405, 501):  # a URL that is signed for GET refuses HEAD
                raise
            size, version = request(access, _size_and_version, headers={"Range": "bytes=0-0"})
    except StatusError as error:
        if error.status in (404, 410):
            raise FileNotFoundError(2, str(error)) from error
        if error.status != 416:  # an empty file has no first byte
            raise
        size, version = 0, ""
    return Object(url, size, version)


def download(access: Access, target: IO[bytes]) -> None:
    request(access, lambda response: _copy(access, response, target))


class WebFile(RangeReader):
    """A web file read by ranges. If the server does not support them, the whole file is downloaded to disk."""

    def __init__(self, access: Access, size: int) -> None:
        super().__init__(size)
        self._access, self._version = access, ""
        self._spool: IO[bytes] | None = None

    def fetch(self, start: int, stop: int) -> bytes:
        if self._spool is None:
            headers = {"Range": f"bytes={start}-{stop - 1}"}
            if data := request(self._access, lambda response: self._read(response, start, stop), headers=headers):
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
        return body(response, stop - start)


def _copy(access: Access, response: httpx2.Response, target: IO[bytes]) -> None:
    target.seek(0)
    target.truncate()
    for chunk in chunks(response):
        target.write(chunk)
        if access.public_only and target.tell() > _MAX_GUARDED_BYTES:
            raise Unreachable(f"it is over the limit of {_MAX_GUARDED_BYTES:,} bytes")


def _size_and_version(response: httpx2.Response) -> tuple[int, str]:
    """The size is 0 where the server does not say."""
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
    return int(size) if size.isdecimal() else 0, headers.get("ETag") or headers.get("Last-Modified") or ""

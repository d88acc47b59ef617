"""The connection to a server. Only this module holds the API key, and it redacts the key from the server's messages.

A batching server's latency barely grows with the load. A serial one, such as Ollama, takes longer with each further
request, until they time out. So the number in flight grows by slow start, and is bounded by latency.
"""

import ipaddress
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from mmtool.core.errors import ItemError, MmtoolError, UsageError, describe, require
from mmtool.core.storage.web import retry_after

if TYPE_CHECKING:
    import ssl

    import httpx2

OWN_KEY, OPENAI_KEY = "MMTOOL_API_KEY", "OPENAI_API_KEY"
ATTEMPTS = 5
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 600.0
_BUSY = (429, 503)
_AZURES_VERSION = "api-version"
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}

_FIRST_WINDOW = 8
"""The largest window after the first answer, which is to a short probe and says little about real requests."""


class Refusal(ItemError):
    """The server understood the request and rejected it."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field
        """The request field that the server blames, or "" if it names none."""


class Forbidden(Refusal):
    """HTTP 403, which hosts return for a wrong key, a field that the model lacks, and an image that they block."""


class Server:
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any], key: str | None = None) -> None:
        """Without a `key`, the environment's is used."""
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError as error:
            raise UsageError("--server must be a URL such as http://localhost:8000/v1.") from error
        require(usable, "--server must be a URL such as http://localhost:8000/v1.")
        self._query = dict(parse_qsl(parts.query, keep_blank_values=True))
        is_bare = "@" not in parts.netloc and self._query.keys() <= {_AZURES_VERSION}
        require(is_bare, f"--server takes a bare URL, or one with ?{_AZURES_VERSION}=. Put a key in {OWN_KEY}.")
        require(0 < timeout < math.inf, "--server-timeout must be above 0.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url, self._host = f"{parts.scheme}://{parts.netloc}{path}", parts.hostname or ""
        self.options = options
        """Extra request fields, from `--server-option`."""
        self._timeout, self._window = timeout, Window(timeout)
        mmtool_key, openai_key = (os.environ.get(name, "").strip() for name in (OWN_KEY, OPENAI_KEY))
        self._key, self._quiet_until = key or mmtool_key or (openai_key if self._is_openai else ""), 0.0
        require(self._key.isascii() and self._key.isprintable(), "The API key holds characters that HTTP cannot carry.")
        self._key_advice = f"Set {OWN_KEY}" + (
            f": {OPENAI_KEY} goes only to OpenAI" * bool(openai_key and not self._key)
        )

    def complete(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        """Send a request. Raises `ItemError` if it may be at fault, and `MmtoolError` if the server is."""
        import httpx2

        for attempt in range(ATTEMPTS):
            pause, status = FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1), None
            try:
                response = self._post(request)
            except httpx2.TimeoutException:
                problem = f"no answer came in {self._timeout:g} s"
            except httpx2.HTTPError as error:
                problem = self._said(describe(error))
            else:
                status, body = response.status_code, _json_of(response)
                if response.is_success and body:
                    return body
                problem = f"HTTP {status}{', but not JSON' * response.is_success}: {self._said(response.text)}"
                if not response.is_success:  # a server that dies can leave a success with half a body
                    self._check_status(status, problem, body.get("error"))
                if (asked_pause := retry_after(response.headers.get("Retry-After"))) > LONGEST_PAUSE:
                    message = f"The server at {self.url} asks for a pause of {asked_pause:.0f} s. Run again later."
                    raise MmtoolError(message)
                self._quiet_until = max(self._quiet_until, time.monotonic() + asked_pause)  # every thread waits
            if attempt + 1 < ATTEMPTS:
                time.sleep(pause)
        if status in _BUSY:
            raise MmtoolError(
                f"The server at {self.url} stays busy ({problem}). Run again later, or lower --batch-size."
            )
        raise ItemError(problem)

    def wrong_key(self, problem: object) -> MmtoolError:
        return MmtoolError(f"The server at {self.url} refuses the key ({problem}). {self._key_advice}.")

    def owners(self) -> set[str]:
        """The `owned_by` values in the server's model list, which is where most servers identify themselves."""
        import httpx2

        with suppress(httpx2.HTTPError, LookupError, TypeError, ValueError), self._connection() as client:
            return {str(model["owned_by"]) for model in client.get(f"{self.url}/models").json()["data"]}
        return set()

    def _post(self, request: Mapping[str, Any]) -> "httpx2.Response":
        import httpx2
        import orjson  # the standard library takes half a millisecond for each image, under the GIL

        with self._window.place() as sent, self._connection() as client:
            if (pause := self._quiet_until - time.monotonic()) > 0:
                time.sleep(pause)
            start = time.monotonic()
            try:
                response = client.post(f"{self.url}/chat/completions", content=orjson.dumps(request))
            except httpx2.TimeoutException:
                self._window.overloaded(sent)
                raise
            if response.status_code == 429:
                self._window.overloaded(sent)
            elif response.is_success:
                self._window.answered(sent, time.monotonic() - start)
        return response

    @contextmanager
    def _connection(self) -> Iterator["httpx2.Client"]:
        """A client for one request at a time. A shared one scans its whole pool for each request."""
        import httpx2

        try:
            client = self._idle_clients.pop()
        except IndexError:
            client = httpx2.Client(
                headers=self._headers,
                params=self._query,
                timeout=httpx2.Timeout(self._timeout, connect=min(10, self._timeout)),
                verify=_certificates(),
                trust_env=not _is_loopback(self._host),
            )
        try:
            yield client
        finally:
            self._idle_clients.append(client)

    @cached_property
    def _idle_clients(self) -> list["httpx2.Client"]:
        return []

    @property
    def _headers(self) -> dict[str, str]:
        headers = {name: os.environ.get(variable, "") * self._is_openai for name, variable in _OPENAI_HEADERS.items()}
        headers |= {"Authorization": self._key and f"Bearer {self._key}", "api-key": self._key * bool(self._query)}
        return {"Content-Type": "application/json"} | {name: value for name, value in headers.items() if value}

    @property
    def _is_openai(self) -> bool:
        return self.url.startswith("https://") and f".{self._host}".endswith(".openai.com")

    def _check_status(self, status: int, problem: str, stated: object) -> None:
        error = stated if isinstance(stated, dict) else {}
        field = str(error.get("param") or "")
        if status == 401:
            raise self.wrong_key(problem)
        if status == 403:
            raise Forbidden(problem, field)
        if status == 402 or "insufficient_quota" in (error.get("code"), error.get("type")):
            raise MmtoolError(f"The account at {self.url} has no credit left ({problem}). Add some, and run again.")
        if status < 400 or status in (404, 405):
            raise MmtoolError(f"The server at {self.url} answers {problem}. Check the URL, and the model's name in -m.")
        if status < 500 and status not in (408, 409, 429):
            raise Refusal(problem, field)

    def _said(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]


def _json_of(response: "httpx2.Response") -> Mapping[str, Any]:
    with suppress(TypeError, ValueError):
        return dict(response.json())
    return {}


@cache
def _certificates() -> "ssl.SSLContext":
    import httpx2

    return httpx2.create_ssl_context()


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


class Window:
    def __init__(self, timeout: float) -> None:
        self.size = 1
        self._timeout, self._fastest = timeout, math.inf
        self._in_flight = 0
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def place(self) -> Iterator[int]:
        """Wait in order for a place in the window. Yields how many requests are then in flight."""
        with self._changed:
            self._queue.append(ticket := object())
            self._changed.wait_for(lambda: self._queue[0] is ticket and self._in_flight < self.size)
            self._queue.popleft()
            in_flight = self._in_flight = self._in_flight + 1
            self._changed.notify_all()
        try:
            yield in_flight
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def answered(self, in_flight: int, seconds: float) -> None:
        with self._changed:
            grown = _FIRST_WINDOW if self._fastest == math.inf else min(self.size, 2 * in_flight) + 1
            self._fastest = min(self._fastest, seconds)
            allowed = min(0.8 * self._timeout, max(self._timeout / 3, 2.5 * self._fastest))
            self.size = max(1, int(min(max(grown, self.size), in_flight * allowed / max(seconds, 1e-6))))

    def overloaded(self, in_flight: int) -> None:
        with self._changed:
            self.size = max(1, min(self.size, in_flight // 2))

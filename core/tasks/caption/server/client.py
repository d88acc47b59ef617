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
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from mmtool.core.errors import ItemError, MmtoolError, UsageError, describe, require
from mmtool.core.storage.web import retry_after

if TYPE_CHECKING:
    import httpx2
    import openai

OWN_KEY, OPENAI_KEY = "MMTOOL_API_KEY", "OPENAI_API_KEY"
ATTEMPTS = 5
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 600.0
_BUSY = (429, 503)

_FIRST_WINDOW = 8
"""The largest window after the first answer, which is to a short probe and says little about real requests."""


class Refusal(ItemError):
    """The server understood the request and rejected it."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field
        """The request field that the server blames, or "" if it names none."""


class Forbidden(ItemError):
    """HTTP 403, which hosts return both for a wrong key and for an image that their moderation blocks."""


class Server:
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError as error:
            raise UsageError("--server must be a URL such as http://localhost:8000/v1.") from error
        require(usable, "--server must be a URL such as http://localhost:8000/v1.")
        require("@" not in parts.netloc and not parts.query, f"--server takes a bare URL. Put a key in {OWN_KEY}.")
        require(0 < timeout < math.inf, "--server-timeout must be above 0.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url, self._host = f"{parts.scheme}://{parts.netloc}{path}", parts.hostname or ""
        self.options = options
        """Extra request fields, from `--server-option`."""
        self._timeout, self._window = timeout, Window(timeout)
        mmtool_key, openai_key = (os.environ.get(name, "").strip() for name in (OWN_KEY, OPENAI_KEY))
        self._key, self._quiet_until = mmtool_key or (openai_key if self._is_openai else ""), 0.0
        require(self._key.isascii() and self._key.isprintable(), "The API key holds characters that HTTP cannot carry.")
        self._key_advice = f"Set {OWN_KEY}" + (
            f": {OPENAI_KEY} goes only to OpenAI" * bool(openai_key and not self._key)
        )

    def complete(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        """Send a request. Raises `ItemError` if it may be at fault, and `MmtoolError` if the server is."""
        import openai

        for attempt in range(ATTEMPTS):
            pause, status = FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1), None
            try:
                return self._body(self._post(request))
            except openai.APITimeoutError:
                problem = f"no answer came in {self._timeout:g} s"
            except openai.APIConnectionError as error:
                problem = self._said(describe(error.__cause__ or error))
            except openai.APIStatusError as error:
                status, problem = error.status_code, f"HTTP {error.status_code}: {self._said(error.response.text)}"
                self._check_status(status, problem, str(error.param or ""))
                if (asked_pause := retry_after(error.response.headers.get("Retry-After"))) > LONGEST_PAUSE:
                    message = f"The server at {self.url} asks for a pause of {asked_pause:.0f} s. Run again later."
                    raise MmtoolError(message) from None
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
        import openai

        with suppress(openai.OpenAIError, AttributeError, TypeError, ValueError):
            return {str(model.owned_by) for model in self._client.models.list(extra_headers=self._headers).data}
        return set()

    def _post(self, request: Mapping[str, Any]) -> "httpx2.Response":
        import openai

        with self._window.place() as sent:
            time.sleep(max(0.0, self._quiet_until - time.monotonic()))
            start = time.monotonic()
            try:
                response = self._client.chat.completions.with_raw_response.create(
                    model=request["model"],
                    messages=request["messages"],
                    extra_body=request,
                    extra_headers=self._headers,
                )
            except (openai.APITimeoutError, openai.RateLimitError):
                self._window.overloaded(sent)
                raise
            self._window.answered(sent, time.monotonic() - start)
        return response.http_response

    @cached_property
    def _client(self) -> "openai.OpenAI":
        import httpx2
        import openai

        return openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=0,  # a retry must wait for a place in the window, and obey the shared Retry-After
            timeout=httpx2.Timeout(self._timeout, connect=min(10, self._timeout)),
            http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=not _is_loopback(self._host)),
        )

    @property
    def _headers(self) -> dict[str, Any]:
        """Header overrides that keep values from OpenAI's environment variables away from other servers."""
        import openai

        if self._is_openai:
            return {} if self._key else {"Authorization": openai.omit}
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        unsent = [name for name in custom if name and name.lower() != "authorization"]
        headers: dict[str, Any] = dict.fromkeys([*unsent, "OpenAI-Organization", "OpenAI-Project"], openai.omit)
        return headers | {"Authorization": f"Bearer {self._key}" if self._key else openai.omit}

    @property
    def _is_openai(self) -> bool:
        return self.url.startswith("https://") and f".{self._host}".endswith(".openai.com")

    def _check_status(self, status: int, problem: str, field: str) -> None:
        if status == 401:
            raise self.wrong_key(problem) from None
        if status == 403:
            raise Forbidden(problem) from None
        if status < 400 or status in (404, 405):
            advice = "Check the URL, and the model's name in -m."
            raise MmtoolError(f"The server at {self.url} answers {problem}. {advice}") from None
        if status < 500 and status not in (408, 409, 429):
            raise Refusal(problem, field) from None  # the library's error could show the key in a traceback

    def _body(self, response: "httpx2.Response") -> Mapping[str, Any]:
        try:
            return dict(response.json())
        except (ValueError, TypeError) as error:
            raise ItemError(f"the answer is not JSON: {self._said(response.text)}") from error

    def _said(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]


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

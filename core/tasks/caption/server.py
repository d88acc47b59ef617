"""Talking to an OpenAI-compatible server. The key is held here alone, and taken out of all that the server says."""

import math
import os
import random
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from mmtool.core.errors import ItemError, MmtoolError, UsageError, describe, require

KEY_VARIABLES = ("MMTOOL_API_KEY", "OPENAI_API_KEY")
ATTEMPTS = 5
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 600.0
_BUSY = (429, 503)


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError as error:
            raise UsageError("--server must be a URL such as http://localhost:8000/v1.") from error
        require(usable, "--server must be a URL such as http://localhost:8000/v1.")
        require(
            "@" not in parts.netloc and not parts.query, f"--server takes a bare URL. Put a key in {KEY_VARIABLES[0]}."
        )
        require(0 < timeout < math.inf, "--server-timeout must be above 0.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{path}"
        self._timeout = timeout
        self._key = next(filter(None, (os.environ.get(name, "").strip() for name in KEY_VARIABLES)), "")
        require(self._key.isascii() and self._key.isprintable(), "The API key holds characters that HTTP cannot carry.")
        self._quiet_until = 0.0

    def complete(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        """Raises `ItemError` for a failure that may be this request's own, and `MmtoolError` for the server's."""
        import httpx2

        for attempt in range(ATTEMPTS):
            time.sleep(max(0.0, self._quiet_until - time.monotonic()))
            pause, status = FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1), None
            try:
                response = self._client.post(f"{self.url}/chat/completions", json=request)
            except httpx2.RequestError as error:
                late = isinstance(error, httpx2.ReadTimeout)
                problem = f"no answer came in {self._timeout:g} s" if late else self._said(describe(error))
            else:
                if (status := response.status_code) == 200:
                    return self._body(response)
                problem = f"HTTP {status}: {self._said(response.text)}"
                self._check_status(status, problem)
                if (asked := _retry_after(response.headers.get("Retry-After"))) > LONGEST_PAUSE:
                    raise MmtoolError(f"The server at {self.url} asks for a pause of {asked:.0f} s. Run again later.")
                self._quiet_until = max(self._quiet_until, time.monotonic() + asked)  # every thread waits
            if attempt + 1 < ATTEMPTS:
                time.sleep(pause)
        if status in _BUSY:
            raise MmtoolError(
                f"The server at {self.url} stays busy ({problem}). Run again later, or lower --batch-size."
            )
        raise ItemError(problem)

    @cached_property
    def _client(self) -> Any:
        import httpx2

        return httpx2.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(self._timeout, connect=min(10, self._timeout)),
            limits=httpx2.Limits(max_connections=None),
            trust_env=urlsplit(self.url).hostname not in ("localhost", "127.0.0.1", "::1"),  # no proxy for those
        )

    def _check_status(self, status: int, problem: str) -> None:
        if status in (401, 403):
            raise MmtoolError(f"The server at {self.url} refuses the key ({problem}). Set {KEY_VARIABLES[0]}.")
        if status < 400 or status in (404, 405):
            raise MmtoolError(f"The server at {self.url} answers {problem}. Check the URL, and the model's name in -m.")
        if status < 500 and status not in (408, 409, 429):
            raise ItemError(problem)

    def _body(self, response: Any) -> Mapping[str, Any]:
        try:
            return dict(response.json())
        except (ValueError, TypeError) as error:
            raise ItemError(f"the answer is not JSON: {self._said(response.text)}") from error

    def _said(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]


def _retry_after(header: str | None) -> float:
    """Seconds, from either of the header's forms."""
    try:
        return (
            float(header)
            if header and header.replace(".", "").isdecimal()
            else parsedate_to_datetime(header or "").timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 0.0

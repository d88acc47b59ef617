"""An engine's process, on a free loopback port and with a key of its own."""

import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from mmtool.core.errors import MmtoolError
from mmtool.core.storage import fs
from mmtool.core.storage.cache import cache_folder
from mmtool.core.tasks.caption.engines import watchdog
from mmtool.core.tasks.caption.engines.engine import Engine

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10
_LOOPBACK = "127.0.0.1"
_TAIL_BYTES = 1 << 16
_CAUSES = re.compile(r"\w*(?:Error|Exception): .+"), re.compile(r"(?i)\berror\b:? .+|\bfailed to .+")
"""A Python exception says more than a line that only reports a failure."""
_NO_CAUSE = re.compile(r"WARNING|root cause|exiting due to|^\s*raise | raise \w+\(|\^\^\^")
_DECORATION = re.compile(r"\x1b\[[\d;]*[A-Za-z]|^\(\w+ pid=\d+\) *|\b[A-Z]+ \d\d-\d\d [\d:]+ \[\S+\] *")


class EngineProcess:
    def __init__(self, engine: Engine, command: Sequence[str]) -> None:
        self._engine, self._command, self.name = engine, command, engine.choice.name
        self.key, self.url = secrets.token_urlsafe(24), ""
        self.log_path = (
            cache_folder("logs") / f"{self.name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.log"
        )
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._lock, self._has_failed, self.is_closed = threading.Lock(), False, False

    def start(self) -> None:
        """Returns once the engine answers. Its log is shown meanwhile, a line every few seconds."""
        with socket.create_server((_LOOPBACK, 0)) as probe:
            port = probe.getsockname()[1]
        self.url, environment = f"http://{_LOOPBACK}:{port}", self._engine.environment()
        fs.make_folder(self.log_path.parent)
        with self._lock, fs.open_to_append(self.log_path) as log_file:
            if self.is_closed:
                raise MmtoolError(f"{self.name} has been stopped.")
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, *self._command, "--host", _LOOPBACK, "--port", str(port)],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=os.environ | environment | {self._engine.key_variable: self.key},
                start_new_session=True,  # Ctrl-C is for mmtool, which saves its rows before it stops the engine
            )
        shown, due = "", time.monotonic() + PROGRESS_SECONDS
        while not self.is_healthy(patience=1):
            if not self._is_running():
                raise MmtoolError(f"{self.name} did not start: {self.cause()}.\nIts log is {self.log_path}.")
            if time.monotonic() > due and (line := "".join(self._last_lines()[-1:])) != shown:
                log.info("%s: %s", self.name, _DECORATION.sub("", line).strip()[:160])
                shown, due = line, time.monotonic() + PROGRESS_SECONDS
            time.sleep(0.1)

    def is_healthy(self, patience: float) -> bool:
        import httpx2

        with suppress(httpx2.HTTPError), httpx2.Client(trust_env=False, verify=False, timeout=patience) as client:
            return self._is_running() and client.get(f"{self.url}/health").is_success
        return False

    def cause(self) -> str:
        """Why it ended, as far as its log says. The log is kept from then on."""
        self._has_failed, lines = True, self._last_lines()
        telling = [_DECORATION.sub("", line) for line in reversed(lines) if not _NO_CAUSE.search(line)]
        found = (cause.search(line) for cause in _CAUSES for line in telling)
        return next((match[0][:500] for match in found if match), "".join(lines[-1:])).rstrip(".")

    def stop(self) -> None:
        with self._lock:
            if self._watchdog:
                self._watchdog.communicate()  # which closes its stdin
                self._watchdog = None

    def close(self) -> None:
        self.is_closed = True
        self.stop()
        if not self._has_failed:
            fs.remove(self.log_path)

    def _is_running(self) -> bool:
        return (process := self._watchdog) is not None and process.poll() is None

    def _last_lines(self) -> list[str]:
        with suppress(OSError), fs.open_file(self.log_path) as file:
            file.seek(max(0, fs.size(self.log_path) - _TAIL_BYTES))
            return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        return []

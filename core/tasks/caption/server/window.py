"""Congestion control: how many requests are in flight.

A batching server's latency barely grows with the load. A serial one, such as Ollama, takes longer with each further
request, until they time out. So the window grows by slow start, and is bounded by latency.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST_WINDOW = 8
"""The largest window after the first answer, which is to a short probe and says little about real requests."""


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

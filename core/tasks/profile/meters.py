"""Measuring time by stage, and simulating the scheduler with those times."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from mmtool.core.compute.backends.base import Backend
from mmtool.core.compute.runtime import Runtime
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.table.identity import Identity, Stamp
from mmtool.core.table.spec import Row, TableSpec
from mmtool.core.table.store import Store
from mmtool.core.table.table import Table

_WRITTEN_ROWS = 200
_LONGEST_IMPORTS = 60

_MAX_SIMULATED = 2000


class Stopwatch:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._events: list[dict[str, Any]] = []
        self._before = time.time() - psutil.Process().create_time()
        self.laps: dict[str, list[float]] = defaultdict(list)

    @property
    def start_up(self) -> float:
        """Seconds of imports and loading before a run's first item. Imports do not count in a long-lived process."""
        return (self._before if self._before < _LONGEST_IMPORTS else 0) + sum(self.laps["load"])

    @contextmanager
    def stage(self, name: str, **details: object) -> Iterator[None]:
        start = self._now()
        yield
        self.add(name, start, self._now() - start, **details)

    def add(self, name: str, start: float, seconds: float, **details: object) -> None:
        self.laps[name].append(seconds)
        place = {"ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": seconds * 1e6}
        self._events.append({"name": name, **place, "args": details})

    def write_trace(self, path: Path) -> None:
        """Write a trace for chrome://tracing and Perfetto."""
        fs.make_folder(path.parent)
        write_atomically(path, json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}).encode())

    def _now(self) -> float:
        self._backend.synchronize()
        return time.perf_counter()


def item_seconds(stages: dict[str, float], runtime: Runtime) -> float:
    """Seconds per item. Reading and decoding overlap with an accelerator, but on a CPU they take the model's cores."""
    feeding = stages["read"] + stages["decode"]
    rest = sum(stages.values()) - feeding
    return feeding + rest if runtime.backend.uses_host_cores else max(feeding, rest)


def seconds_to_write(spec: TableSpec, rows: list[Row], watch: Stopwatch) -> float:
    """Seconds to write one item's rows, measured on a scratch table."""
    with watch.stage("write rows"), closing(Table(Store(), spec)) as table:
        for number in range(_WRITTEN_ROWS):
            table.add(Identity(str(number), str(number), Stamp("")), number, None, rows)
    return watch.laps["write rows"][-1] / _WRITTEN_ROWS


def decoding_seconds(
    lengths: Sequence[int], count: int, batch: int, group: int | None, steps: int, step: Callable[[int], float]
) -> float:
    """Simulated seconds to decode `count` answers, whose lengths in steps cycle through `lengths`.

    `steps` decoding steps follow each admitted `group`. With no `group`, batches start and end together.
    """
    waiting = list(islice(cycle(lengths), min(count, _MAX_SIMULATED)))
    simulated, seconds = len(waiting), 0.0
    active: list[int] = []
    while waiting or active:
        room = min(batch - len(active), group) if group else 0 if active else batch
        new, waiting = waiting[:room], waiting[room:]
        active += new if group else [max(new, default=0)] * len(new)
        for _ in range(steps if new else 1):
            active = [left - 1 for left in active if left > 0]
            seconds += step(len(active)) if active else 0
        active = [left for left in active if left > 0]
    return seconds * count / simulated

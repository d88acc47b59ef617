"""Measuring time by stage, and true peaks of memory."""

import json
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from mmtool.core.compute.hardware import Runtime
from mmtool.core.compute.memory import used_memory
from mmtool.core.sources.items import Item
from mmtool.core.storage.atomic import replacing
from mmtool.core.table.spec import Row, TableSpec
from mmtool.core.table.store import Store
from mmtool.core.table.table import Table

T = TypeVar("T")

_WRITTEN_ROWS = 200
_LONGEST_IMPORTS = 60


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[dict[str, Any]] = []
        self._before = time.time() - psutil.Process().create_time()
        self.laps: dict[str, list[float]] = defaultdict(list)

    @property
    def start_up(self) -> float:
        """Imports and loading, as before a real run's first item. A long-lived caller has paid for the imports."""
        return (self._before if self._before < _LONGEST_IMPORTS else 0) + sum(self.laps["load"])

    @contextmanager
    def stage(self, name: str, **details: object) -> Iterator[None]:
        start = self._now()
        yield
        self.laps[name].append(seconds := self._now() - start)
        place = {"ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": seconds * 1e6}
        self._events.append({"name": name, **place, "args": details})

    def timed(self, name: str, function: Callable[..., T]) -> Callable[..., T]:
        def wrapped(*arguments: Any) -> T:
            with self.stage(name):
                return function(*arguments)

        return wrapped

    def write_trace(self, path: Path) -> None:
        """For chrome://tracing and Perfetto."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as target:
            target.write_text(json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}))

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def item_seconds(stages: dict[str, float], runtime: Runtime) -> float:
    """Reading and decoding run beside an accelerator, but on a CPU they take the model's cores."""
    feeding = stages["read"] + stages["decode"]
    rest = sum(stages.values()) - feeding
    return feeding + rest if runtime.device.type == "cpu" else max(feeding, rest)


def reset_peak(device: torch.device) -> None:
    """Only Linux can forget a process's peak. Elsewhere sizes are run in rising order, which comes to the same."""
    used_memory(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        return next(
            int(line.split()[1]) * 1024
            for line in Path("/proc/self/status").read_text().splitlines()
            if "VmHWM" in line
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def seconds_to_write(spec: TableSpec, rows: list[Row], watch: Stopwatch) -> float:
    """For one item's rows, into a scratch table."""
    with watch.stage("write rows"), closing(Table(Store(), spec)) as table:
        for number in range(_WRITTEN_ROWS):
            table.add(Item(str(number), str(number)), number, None, rows)
    return watch.laps["write rows"][-1] / _WRITTEN_ROWS

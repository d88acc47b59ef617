"""Checking and timing kernels on random operands, and caching the results by CPU and versions."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import torch
from torch import Tensor

from mmtool.core.compute.backends.kernels import Kernel, Product
from mmtool.core.compute.threads import single_core_threads
from mmtool.core.errors import describe
from mmtool.core.storage.cache import read_cached, write_cached
from mmtool.core.storage.names import digest

log = logging.getLogger(__name__)

Seconds = dict[str, float]
"""The time of one call, by kernel name. It is infinite for a kernel that fails or gives a wrong answer."""
TrialResults = dict[tuple[int, int], Seconds]
"""By thread count and row count."""

_ROUNDS = 2
_EXTRA_ROUNDS = 8
_FAR_BEHIND = 3
_NOISE_SECONDS = 0.02
"""What another process can add to a call by taking its core."""
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.04, torch.int8: 0.0}
"""The error allowed, as a share of the largest output."""
_KERNEL_SWITCHES = ("ONEDNN_", "DNNL_", "MKL_", "ATEN_")
"""Environment variables that cap the instruction set, or otherwise change which code runs."""


@dataclass(frozen=True)
class Shape:
    outputs: int
    inputs: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.outputs} x {self.inputs} {str(self.dtype).removeprefix('torch.')}"


def keeps_up(seconds: float, plain_seconds: float) -> bool:
    """Whether a time is no longer than the plain kernel's, within what two timings of one kernel differ by."""
    return seconds <= 1.2 * plain_seconds + 50e-6


def wins_or_wins_alone(race: Callable[[], bool]) -> bool:
    """For a race whose loss would change results. It is run again on one thread before the loss counts.

    On a busy machine an OpenMP team waits at each barrier for a thread that has lost its core, and times only that.
    """
    if (won := race()) or torch.get_num_threads() == 1:
        return won
    with single_core_threads(1) as pool:
        return pool.submit(race).result()


def run_trials(kernels: Sequence[Kernel], shape: Shape, usual_rows: int, row_counts: Sequence[int]) -> TrialResults:
    """The first kernel is the plain one, whose answers count as right."""
    generator = torch.Generator().manual_seed(0)
    weight, vector = _random_weight(shape, generator), (torch.rand(shape.outputs, generator=generator) + 0.5)
    vector = vector if shape.dtype == torch.int8 else vector.to(shape.dtype)
    products: dict[str, Product] = {}
    for kernel in kernels:
        try:
            products[kernel.name] = kernel.pack(weight, usual_rows)
        except (AttributeError, RuntimeError, TypeError) as error:
            log.debug("%s cannot pack %s: %s", kernel.name, shape, describe(error))
    results: TrialResults = {}
    for count in row_counts:
        rows = _random_rows(shape, count, generator)
        right, first_times = _right_products(products, rows, vector, _TOLERANCES[shape.dtype])
        failed = dict.fromkeys((kernel.name for kernel in kernels), math.inf)
        results[torch.get_num_threads(), count] = failed | _best_times(right, first_times, rows, vector)
    return results


def timed(call: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _random_weight(shape: Shape, generator: torch.Generator) -> Tensor:
    size = (shape.outputs, shape.inputs)
    if shape.dtype != torch.int8:
        return torch.empty(size).uniform_(-1, 1, generator=generator).to(shape.dtype)
    # The first outputs are at the limits that `Int8Linear` keeps to, where a 16-bit accumulator would saturate.
    weight = torch.randint(-64, 65, size, generator=generator, dtype=torch.int8)
    weight[0], weight[1] = 64, -64
    weight[2, ::2], weight[2, 1::2] = 127, -127
    return weight


def _random_rows(shape: Shape, count: int, generator: torch.Generator) -> Tensor:
    if shape.dtype != torch.int8:
        return torch.empty(count, shape.inputs).uniform_(-1, 1, generator=generator).to(shape.dtype)
    codes = torch.randint(1, 256, (count, shape.inputs), generator=generator, dtype=torch.uint8)
    codes[0, : shape.inputs // 2] = 255
    return codes


def _right_products(
    products: dict[str, Product], rows: Tensor, vector: Tensor, tolerance: float
) -> tuple[dict[str, Product], Seconds]:
    """Those that agree with the plain one, and how long the check of each took."""
    (plain_name, plain), *tuned = products.items()
    expected, seconds = timed(partial(plain, rows, vector))
    right, times, allowed = {plain_name: plain}, {plain_name: seconds}, tolerance * float(expected.abs().max())
    for name, product in tuned:
        try:
            found, seconds = timed(partial(product, rows, vector))
        except (AttributeError, RuntimeError, TypeError) as error:
            log.debug("%s fails with %d rows: %s", name, len(rows), describe(error))
            continue
        if found.shape == expected.shape and (found - expected).abs_().max() <= allowed:  # false for NaN too
            right[name], times[name] = product, seconds
        else:
            log.debug("%s is wrong with %d rows.", name, len(rows))
    return right, times


def _best_times(products: dict[str, Product], first_times: Seconds, rows: Tensor, vector: Tensor) -> Seconds:
    """The kernels take turns, so that a busy machine slows all alike.

    One that is far behind the fastest is not timed further, and one that narrowly loses to plain torch gets more turns.
    """
    plain, best = next(iter(products)), dict(first_times)
    for turn in range(1, _ROUNDS + _EXTRA_ROUNDS + 1):
        cutoff = _FAR_BEHIND * min(best.values()) + _NOISE_SECONDS
        # A tuned kernel's first call may include generating its code, so it always gets a second.
        running = [name for name in products if best[name] < cutoff or (turn == 1 and name != plain)]
        for name in running:
            best[name] = min(best[name], timed(partial(products[name], rows, vector))[1])
        if turn >= _ROUNDS and all(keeps_up(best[name], best[plain]) for name in running):
            break
    return best


class TrialCache:
    """The results for one question on one kind of machine."""

    def __init__(self, question: str, kernels: Sequence[Kernel]) -> None:
        self._names = [kernel.name for kernel in kernels]
        self._key = digest(machine_key(), question, *self._names)

    def read(self) -> TrialResults:
        """Empty where there are none, or they make no sense."""
        with suppress(ValueError, TypeError):
            results = {
                (int(threads), int(rows)): dict(zip(self._names, map(float, seconds), strict=True))
                for threads, rows, *seconds in read_cached("kernels", self._key)
            }
            plain = self._names[0]
            if all(times[plain] < math.inf and all(time > 0 for time in times.values()) for times in results.values()):
                return results
        return {}

    def write(self, results: TrialResults) -> None:
        entries = [[*counts, *(seconds[name] for name in self._names)] for counts, seconds in results.items()]
        write_cached("kernels", self._key, entries)


def machine_key() -> str:
    switches = {name: value for name, value in os.environ.items() if name.startswith(_KERNEL_SWITCHES)}
    versions = [torch.__version__, version("mmtool")]
    return json.dumps([dict(torch.cpu.get_capabilities()), switches, versions], sort_keys=True)

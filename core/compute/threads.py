"""Thread counts, and thread pools that run alongside the model."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

_MAX_DECODE_THREADS = 16
"""Decoding holds the GIL for part of its time, so more threads would only wait for it."""


@cache
def usable_cores() -> int:
    """The cores that this process may use, given CPU affinity and a container's quota."""
    import loky

    return int(loky.cpu_count())


def decode_threads(prefetch: int) -> int:
    return min(prefetch, usable_cores(), _MAX_DECODE_THREADS)


@cache
def use_one_core_after_forks() -> None:
    """A forked child has none of its parent's OpenMP threads, and would wait for them for ever."""
    import torch

    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


@contextmanager
def single_core_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool in whose threads torch has no intra-op parallelism.

    Otherwise each thread starts its own OpenMP team. With more team threads than cores, OpenMP stops spinning between
    operations, and the model's many small operations slow down by a third.
    """
    torch = sys.modules.get("torch")  # a job without a model never imports it

    def stay_on_one_core() -> None:
        if torch:
            torch.get_num_threads()  # a thread's first call resets its count
            torch.set_num_threads(1)

    previous_threads = torch and torch.get_num_threads()
    pool = ThreadPoolExecutor(count, "mmtool-worker", stay_on_one_core)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        if torch:
            torch.set_num_threads(previous_threads)  # the last call also sets what new threads start with

"""Autotuning: a tuned kernel runs only at row counts where it has proved right, and no slower than plain torch."""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from mmtool.core.compute.backends.kernels import Kernel, plain_kernel, unpack
from mmtool.core.compute.backends.trials import Seconds, Shape, TrialCache, keeps_up, run_trials, timed

log = logging.getLogger(__name__)

_MAX_TRIAL_WEIGHTS = 1 << 23
"""A larger matrix is tried with fewer outputs."""
_SUSPICIOUS = 3
"""A real call that takes this many times what the plain kernel should take gets a trial at its own size."""


class KernelChoice:
    """Which kernel multiplies weights of one shape, by row count. All layers of that shape share it."""

    def __init__(self, tuned: Sequence[Kernel], shape: Shape, row_counts: Sequence[int]) -> None:
        """`row_counts` are those to try at once, in rising order."""
        self.shape = shape
        self.plain = plain_kernel(shape.dtype)
        self.usual_rows = row_counts[len(row_counts) // 2]
        self._kernels = [self.plain, *tuned]
        self._lock = threading.Lock()
        self._cache = TrialCache(f"{shape} {list(row_counts)} {torch.get_num_threads()}", self._kernels)
        self._results = self._cache.read()
        self._first_trials = [(torch.get_num_threads(), count) for count in row_counts]
        is_cached = all(trial in self._results for trial in self._first_trials)
        if not is_cached:
            outputs = min(shape.outputs, max(1, _MAX_TRIAL_WEIGHTS // shape.inputs // 64) * 64)
            self._try(replace(shape, outputs=outputs), row_counts)
        self._ranking = sorted((k for k in self._kernels if self.is_right(k.name)), key=self._relative_time)
        self.settled: dict[tuple[int, int], Kernel] = {}
        """For the thread and row counts that real calls have had."""
        for count in row_counts:
            self._report(count, "cached" if is_cached else "timed now")

    @property
    def favourite(self) -> Kernel:
        """The fastest over all row counts. It serves wherever it keeps up, so that most weights are packed once."""
        return self._ranking[0]

    def shortlist(self) -> list[Kernel]:
        """The tuned kernels that are worth trying on other shapes: those that never lost here, if there are any."""
        trials, tuned = [self._results[trial] for trial in self._first_trials], self._kernels[1:]
        return [k for k in tuned if all(keeps_up(own[k.name], own[self.plain.name]) for own in trials)] or tuned

    def seconds(self, rows: int) -> float:
        """For one of the row counts that were tried."""
        return self._results[torch.get_num_threads(), rows][self.kernel_for(rows).name]

    def against_best(self, name: str, rows: int) -> float:
        """A kernel's time over the fastest one's, at one of the row counts that were tried. Infinite if it is wrong."""
        seconds = self._results[torch.get_num_threads(), rows]
        return seconds[name] / min(seconds.values()) if self.is_right(name) else math.inf

    def is_right(self, name: str) -> bool:
        """One wrong answer rules a kernel out at every row count."""
        return all(seconds[name] < math.inf for seconds in list(self._results.values()))

    def kernel_for(self, rows: int) -> Kernel:
        """The best one that passed the nearest trial on each side of this row count."""
        with self._lock:
            if not self._tried_counts():
                self._try(self.shape, [rows])
                self._report(rows, "timed now")
            tried = self._tried_counts()
        nearest = [count for count in tried if count <= rows][-1:] + [count for count in tried if count >= rows][:1]
        trials = [self._results[torch.get_num_threads(), count] for count in nearest]
        return self._best_in(trials)

    def is_suspicious(self, rows: int, seconds: float) -> bool:
        with self._lock:
            tried = self._tried_counts()
        times = [self._results[torch.get_num_threads(), count][self.plain.name] for count in tried]
        expected = float(np.interp(rows, tried, times)) * max(1, rows / tried[-1])
        return seconds > _SUSPICIOUS * expected

    def try_again(self, rows: int, why: str) -> None:
        with self._lock:
            self._try(self.shape, [rows])
        self._report(rows, why)

    def _best_in(self, trials: Sequence[Seconds]) -> Kernel:
        right = (k for k in self._ranking if self.is_right(k.name))
        return next(k for k in right if all(keeps_up(own[k.name], own[self.plain.name]) for own in trials))

    def _tried_counts(self) -> list[int]:
        return sorted(rows for threads, rows in self._results if threads == torch.get_num_threads())

    def _try(self, shape: Shape, row_counts: Sequence[int]) -> None:
        for trial, seconds in run_trials(self._kernels, shape, self.usual_rows, row_counts).items():
            self._results[trial] = {name: own * self.shape.outputs / shape.outputs for name, own in seconds.items()}
        self._cache.write(self._results)

    def _relative_time(self, kernel: Kernel) -> float:
        """The mean over the trials, in units of the plain kernel's time, which also stands in for a lost trial."""
        pairs = [
            (self._results[trial][kernel.name], self._results[trial][self.plain.name]) for trial in self._first_trials
        ]
        return fmean(own / plain if keeps_up(own, plain) else 1 for own, plain in pairs)

    def _report(self, rows: int, origin: str) -> None:
        seconds = self._results[threads := torch.get_num_threads(), rows]
        times = ", ".join(f"{name} {'failed' if s == math.inf else f'{s * 1e3:.2f} ms'}" for name, s in seconds.items())
        chosen = self._best_in([seconds])
        log.debug(
            "Kernel for %s, rows %d, threads %d: %s (%s; %s).", self.shape, rows, threads, chosen.name, times, origin
        )


class TunedProduct:
    """One weight matrix, packed for whichever kernels its calls need. It is a `Product`."""

    def __init__(self, weight: Tensor, choice: KernelChoice) -> None:
        self._choice = choice
        self._packed = {choice.favourite.name: choice.favourite.pack(weight, choice.usual_rows)}

    def __call__(self, rows: Tensor, vector: Tensor | None) -> Tensor:
        counts = (torch.get_num_threads(), len(rows))
        if kernel := self._choice.settled.get(counts):
            return self._run(kernel, rows, vector)
        # Trials cannot cover every row count, so the first call with each one is timed. It may include compiling.
        kernel = self._choice.kernel_for(len(rows))
        for _ in range(2):
            result, seconds = timed(lambda: self._run(kernel, rows, vector))
            if kernel is self._choice.plain or not self._choice.is_suspicious(len(rows), seconds):
                self._choice.settled[counts] = kernel
                return result
        self._choice.try_again(len(rows), "timed after a slow call")
        self._choice.settled[counts] = self._choice.kernel_for(len(rows))
        return self(rows, vector)

    def _run(self, kernel: Kernel, rows: Tensor, vector: Tensor | None) -> Tensor:
        if kernel.name not in self._packed:
            shape = self._choice.shape
            weight = unpack(self._packed[self._choice.favourite.name], shape.inputs, shape.outputs, shape.dtype)
            self._packed[kernel.name] = kernel.pack(weight, self._choice.usual_rows)
        return self._packed[kernel.name](rows, vector)

"""Simulating the scheduler with measured step times, to see how full its batches really get."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice

_MAX_SIMULATED = 2000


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

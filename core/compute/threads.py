"""Independent pieces of work, one to a core."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmtool.core.compute.hardware import helper_threads


def in_lanes(work: Callable[[Tensor], Tensor], pieces: Sequence[Tensor]) -> list[Tensor]:
    """Cores that share each operation wait for one another after it, and fetch each other's results. With a piece each
    they do neither. Pieces too few to give every core one are shared as usual.
    """
    cores = torch.get_num_threads()
    own = len(pieces) - len(pieces) % cores if cores > 1 else 0
    done: list[Tensor] = []
    if own:
        with helper_threads(cores) as pool:
            done += pool.map(lambda piece: torch.inference_mode()(work)(piece), pieces[:own])
    return done + [work(piece) for piece in pieces[own:]]

"""Running out of memory after all."""

import gc
import logging
import re

import torch

log = logging.getLogger(__name__)

TOO_LARGE = "the device ran out of memory on this item alone"


def is_out_of_memory(error: BaseException) -> bool:
    """On CPUs and MPS, torch raises a plain RuntimeError."""
    words = r"out of memory|(can't|cannot) allocate memory|bad_alloc"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError) and re.search(words, str(error), re.IGNORECASE) is not None
    )


def note_halving(batch: int) -> int:
    """Call it outside the `except` block, whose traceback holds the tensors. Returns the new size."""
    gc.collect()
    torch.cuda.empty_cache()
    log.warning("The device ran out of memory with a batch of %d. Going on with %d.", batch, batch // 2)
    return batch // 2

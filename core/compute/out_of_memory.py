"""Running out of memory although the memory model said that a batch fits."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

from mmtool.core.compute.backends.base import Backend, is_out_of_memory

log = logging.getLogger(__name__)

T = TypeVar("T")

TOO_LARGE = "the device ran out of memory on this item alone"


def attempt(backend: Backend, work: Callable[[], T]) -> T | None:
    """The result of `work`, or None if the device ran out of memory. In that case its tensors have been freed."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # outside the `except` block, whose traceback holds the tensors
    backend.release_cached_memory()
    return None


def halved(batch: int) -> int:
    log.warning("The device ran out of memory with a batch of %d. Going on with %d.", batch, batch // 2)
    return batch // 2

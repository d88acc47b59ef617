"""Running out of memory although the memory model said that a batch fits."""

import errno
import gc
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from mmtool.core.compute.backends.base import Backend

log = logging.getLogger(__name__)

S = TypeVar("S")
T = TypeVar("T")

TOO_LARGE = "the device ran out of memory on this item alone"
_ALLOCATOR_FAILURE = re.compile(
    r"out of memory|(can't|cannot) allocate memory|bad_alloc|STATUS_ALLOC_FAILED|invalid buffer size", re.IGNORECASE
)


def attempt(backend: "Backend", work: Callable[[], T]) -> T | None:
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


@dataclass
class Batcher:
    """When memory runs out, the batch size is halved and stays so."""

    backend: "Backend"
    size: int

    def map(self, work: Callable[[Sequence[S]], list[T]], inputs: Sequence[S]) -> Iterator[T | None]:
        """The result for each input, or None for one that does not fit alone."""
        while inputs:
            batch = inputs[: self.size]
            outputs = attempt(self.backend, partial(work, batch))
            if outputs is None and len(batch) > 1:
                self.size = halved(len(batch))
                continue
            yield from [None] if outputs is None else outputs
            inputs = inputs[len(batch) :]


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error class. The others raise a bare RuntimeError, known only by its text."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    is_said = isinstance(error, RuntimeError) and _ALLOCATOR_FAILURE.search(str(error)) is not None
    return is_said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"

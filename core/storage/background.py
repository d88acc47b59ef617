"""Running calls in background threads."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    """Run `call` in a daemon thread, so that an interrupted run does not wait for an unresponsive server."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_unordered(call: Callable[[T], T], values: Iterable[T], limit: int) -> Generator[T]:
    """Yield the results as they arrive, with at most `limit` running or waiting. `values` may block, as stdin does."""
    places, stopping, results = threading.Semaphore(limit), threading.Event(), queue.SimpleQueue[Future[T] | None]()
    started = taken = 0

    def feed() -> None:
        nonlocal started
        for value in values:
            places.acquire()
            if stopping.is_set():
                return
            started += 1
            in_background(partial(call, value)).add_done_callback(results.put)

    feeding, is_fed = in_background(feed), False
    feeding.add_done_callback(lambda _: results.put(None))
    try:
        while not is_fed or taken < started:
            if (result := results.get()) is None:
                is_fed = True
                continue
            taken += 1
            places.release()
            yield result.result()
    finally:
        stopping.set()
        places.release()
    feeding.result()

"""What the run loop needs from a command."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

from mmtool.core.compute.hardware import Hardware
from mmtool.core.run.summary import Summary
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.table.spec import Footer, Row, TableSpec

Results = list[list[Row]]
"""One item's rows, for each of the task's tables."""


@dataclass(slots=True, eq=False)
class Job:
    item: Item
    order: int
    content: str | None = None
    """The hash of the item's content."""
    work: str | None = None
    """Jobs that agree here have the same results."""
    prepared: Any = None


Outcome = tuple[Job, Results]


class Jobs(Protocol):
    def take(self, most: int, *, wait: bool) -> list[Job]:
        """Up to `most` prepared jobs. With `wait`, an empty list means that there are no more."""


class Worker(ABC):
    """A loaded model."""

    look_ahead: int = 4
    """How many jobs to hold prepared."""
    counts: Counter[str]
    """The summary's tallies, for progress within an item. The loop sets it."""

    @abstractmethod
    def prepare(self, job: Job) -> object:
        """Read and decode. This runs in several threads, and any exception becomes the item's error row."""

    @abstractmethod
    def run(self, jobs: Jobs) -> Iterator[Outcome]:
        """Yield every job once, in any order."""


class Task(ABC):
    hardware: Hardware
    decodes_while_running = False
    """Whether an item's files are still read after `Worker.prepare`."""

    @property
    @abstractmethod
    def decoder(self) -> Callable[[Item], object]:
        """Reads all of an item without the model. It can be pickled, to try a suspect file in another process."""

    @abstractmethod
    def portable(self) -> Self:
        """A copy with only what `start` needs, to send to a cluster."""

    @abstractmethod
    def shared_paths(self) -> list[str]:
        """What a cluster's workers must see, besides the items."""

    @property
    def revisits(self) -> bool:
        """Whether `still_done` must see the stored rows of finished items."""
        return False

    @abstractmethod
    def tables(self, stored: Footer | None) -> list[TableSpec]:
        """Settle the settings. Those left on `auto` follow `stored`, the footer of the output being resumed."""

    def content(self, item: Item) -> str:
        return content_hash(item)

    @abstractmethod
    def work(self, item: Item, content: str) -> str:
        """A digest of all about this item that decides its results."""

    @abstractmethod
    def check(self, item: Item) -> None:
        """Raise if the item is bad, as far as can be told without the model."""

    @abstractmethod
    def start(self) -> Worker:
        """Load the model."""

    @abstractmethod
    def failure(self, job: Job, message: str) -> Results: ...

    def finish(self, job: Job, results: Results, summary: Summary) -> Results:
        """The last word on new, reused and failed rows, before they are stored."""
        return results

    def can_reuse(self, rows: list[Row]) -> bool:
        """Whether what the first table's rows promise, such as a file, is there."""
        return True

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        """Called for an item that is unchanged since its rows were stored."""
        return self.can_reuse(rows)

"""What the run loop needs from a command: a `Task`, and the `Worker` that holds its model."""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from mmtool.core.compute.hardware import Hardware
from mmtool.core.run.summary import Summary
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.sources.listing import Listing
from mmtool.core.table.identity import Stamp
from mmtool.core.table.spec import Footer, Row, TableSpec

Results = list[list[Row]]
"""One item's rows, for each of the task's tables."""

StoredRows = Callable[[], list[Row]]
"""Reads the rows that the first table holds for an item."""

P = TypeVar("P")
"""An item after preprocessing, ready for the model."""


@dataclass(slots=True, eq=False)
class Job:
    item: Item
    order: int
    content: str | None = None
    """The hash of the item's content."""
    work: str | None = None
    """A digest of everything that determines the results. Jobs with the same digest share one model run."""
    group: str = ""
    """See `Question`."""
    stored_key: str | None = None
    """The key of the stored rows that this job's rows replace."""
    inherited: list[Row] | None = None
    """The item's earlier rows, where they are not those under `stored_key` because its file has another name."""
    moved_from: str | None = None
    """That other name."""
    stamp: Stamp | None = None
    """Set by `Task.finish` to store a different stamp from the item's."""
    keeps_stored_rows: bool = False
    """Set by `Task.finish` to count the results without storing them."""


class Question(NamedTuple):
    group: str
    """The id of the item's file, and of the column values in its prompts."""
    prompts: str = ""
    """For a dataset's row that has columns, `question_of` its prompts."""


Outcome = tuple[Job, Results]


class Jobs(Protocol[P]):
    def take(self, count: int, *, wait: bool) -> list[tuple[Job, P]]:
        """Up to `count` prepared jobs. With `wait`, an empty list means that there are no more."""


class Worker(ABC, Generic[P]):
    """A loaded model."""

    prefetch: int = 4
    """How many jobs to hold prepared."""

    @abstractmethod
    def prepare(self, job: Job) -> P:
        """Read and decode. This runs in several threads, and any exception becomes the item's error row."""

    @abstractmethod
    def run(self, jobs: Jobs[P], counts: Counter[str]) -> Iterator[Outcome]:
        """Yield every job once, in any order. `counts` collects tallies of progress within an item."""


Loader = Callable[[], AbstractContextManager[Worker[Any]]]
"""Starts a model for the length of a `with` block. It can be pickled, to start the model on a cluster."""


def kept_loaded(load: Loader) -> Loader:
    """Keep one model loaded across runs. It starts on first use, and stops when the returned loader is dropped."""
    running = ExitStack()
    worker = cache(lambda: running.enter_context(load()))

    def reuse() -> AbstractContextManager[Worker[Any]]:
        return nullcontext(worker())

    weakref.finalize(reuse, running.close)
    return reuse


class Task(ABC):
    """Constructing one resolves the model and the precision, and loads nothing. It is pickled for a cluster.

    The methods are listed in the order in which the loop calls them for an item.
    """

    tables: list[TableSpec]
    load: Loader
    decoder: Callable[[Item], object]
    """Reads all of an item without the model. It can be pickled, to try a suspect file in another process."""
    streams_input = False
    """Whether the worker reads an item's files as it goes, so that they are not downloaded or decoded ahead."""
    has_report = False
    """Whether `finish` and `still_done` gather something for `finalize`, and so must run in the user's process."""

    @abstractmethod
    def shared_paths(self) -> list[str]:
        """The paths that a cluster's workers must be able to see, besides the items."""

    def question(self, item: Item) -> Question:
        return Question(item.key)

    @property
    def revisits(self) -> bool:
        """Whether `still_done` is to be called. It costs reading the stored rows of every finished item."""
        return False

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        """Whether an unchanged item's stored rows are still valid. If not, it is processed again."""
        return True

    def admit(self, job: Job, earlier: StoredRows) -> bool:
        """Complete `job.item` and set `job.content`, or return False to skip the item. Runs in several threads.

        If the content stays None, the worker gives it in the first row's `sha256`, so that work starts sooner.
        """
        job.content = content_hash(job.item)
        return True

    @abstractmethod
    def work(self, item: Item, content: str) -> str:
        """The digest for `Job.work`."""

    def reuse(self, job: Job, earlier: StoredRows, same_work: Callable[[], Results]) -> Results | None:
        """Cached results, from the item's `earlier` rows or from another item's rows. Runs in several threads."""
        return stored if all(stored := same_work()) else None

    @abstractmethod
    def check(self, item: Item) -> None:
        """Raise if the item is bad, as far as can be told without the model."""

    @abstractmethod
    def failure(self, job: Job, message: str) -> Results:
        """The item's error rows."""

    def finish(self, job: Job, results: Results, summary: Summary, earlier: StoredRows) -> Results:
        """Post-process an item's new, reused or failed rows before they are written in place of the `earlier` ones."""
        return results

    def published(self) -> None:  # noqa: B027
        """Called once the rows that went through `finish` in this process are safely stored."""

    def finalize(self, summary: Summary) -> None:  # noqa: B027
        """Called once, in the user's process, after all items. The tables are complete and can be read."""


TaskFactory = Callable[[Hardware, Footer | None, Listing], Task]
"""Takes the hardware, which a cluster may have changed; the footer of the table that is resumed; and the sources."""

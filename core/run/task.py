"""What the run loop needs from a command: a `Task`, and the `Worker` that holds its model."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from mmtool.core.compute.hardware import Hardware
from mmtool.core.run.summary import Summary
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.sources.listing import Listing
from mmtool.core.table.identity import Identity
from mmtool.core.table.spec import Footer, Row, TableSpec

Results = list[list[Row]]
"""One item's rows, for each of the task's tables."""

P = TypeVar("P")
"""What a worker makes of an item before the model sees it."""


@dataclass(slots=True, eq=False)
class Job:
    item: Item
    order: int
    content: str | None = None
    """The hash of the item's content."""
    work: str | None = None
    """Jobs that agree here have the same results."""
    crashes_decoder: bool = False
    group: str = ""
    """See `Question`."""
    stored_key: str | None = None
    """The key of the stored rows that it takes the place of."""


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
        """Yield every job once, in any order. `counts` takes the tallies that show progress within an item."""


WorkerFactory = Callable[[], Worker[Any]]
"""Loads the model. It can be pickled, to load it on a cluster."""


class Task(ABC):
    """Constructing one resolves the model and the precision, and loads nothing. It is pickled for a cluster."""

    tables: list[TableSpec]
    start_worker: WorkerFactory
    decoder: Callable[[Item], object]
    """Reads all of an item without the model. It can be pickled, to try a suspect file in another process."""
    downloads = True
    """Whether remote files are fetched whole, ahead of their turn."""
    has_report = False
    """Whether `finish` and `still_done` gather something that only the user's own process can hand on."""
    decodes_while_running = False
    """Whether an item's files are still read after `Worker.prepare`."""
    stores_errors = True
    """If not, an item that fails keeps the rows that it had."""

    @abstractmethod
    def shared_paths(self) -> list[str]:
        """What a cluster's workers must see, besides the items."""

    @property
    def revisits(self) -> bool:
        """Whether `still_done` must see the stored rows of finished items."""
        return False

    def question(self, item: Item) -> Question:
        return Question(item.key)

    def narrow(self, listing: Listing) -> None:  # noqa: B027
        """Say which files the model takes, where that was not known before it was found."""

    def admitted(self, item: Item) -> Item | None:
        """The item with all that must be read before its work is known, or None to skip it. Runs in several threads."""
        return item

    def stored_identity(self, job: Job, identity: Identity) -> tuple[Identity, str | None]:
        """What its rows record for resume, with their `work_id`."""
        return identity, job.work

    def content(self, item: Item, earlier: Callable[[], list[Row]]) -> str | None:
        """The item's hash. With None, the worker gives it in the first row's `sha256`, so that work starts sooner."""
        return content_hash(item)

    @abstractmethod
    def work(self, item: Item, content: str) -> str:
        """A digest of all about this item that decides its results."""

    @abstractmethod
    def check(self, item: Item) -> None:
        """Raise if the item is bad, as far as can be told without the model."""

    @abstractmethod
    def failure(self, job: Job, message: str) -> Results: ...

    def finish(self, job: Job, results: Results, summary: Summary, earlier: Callable[[], list[Row]]) -> Results:
        """The last word on new, reused and failed rows, before they are stored in place of the `earlier` ones."""
        return results

    def can_reuse(self, rows: list[Row]) -> bool:
        """Whether these rows of the first table can be copied as they are."""
        return True

    def rederive(self, job: Job, earlier: Callable[[], list[Row]]) -> Results | None:
        """Its results without the model, if what the `earlier` rows point to is enough. Runs in several threads."""
        return None

    def completed(self) -> None:  # noqa: B027
        """All rows are published."""

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        """Called for an item that is unchanged since its rows were stored."""
        return self.can_reuse(rows)


TaskFactory = Callable[[Hardware, Footer | None], Task]
"""Takes the hardware, which a cluster may have changed, and the footer of the output that is being resumed."""

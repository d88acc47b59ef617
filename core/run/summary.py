"""What a run has done."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

MAX_LISTED_ERRORS = 20


class Tally(StrEnum):
    """The keys of `Summary.counts`."""

    CUT = "cut"
    CUT_BY_CONTEXT = "cut by the context"
    """These count under `CUT` too."""
    LOOPS = "loops"
    DOUBTFUL_LABELS = "doubtful labels"
    """Rows whose choices together hold little of the model's probability."""
    TOO_SMALL = "too small"
    """These count in `Summary.skipped` too."""
    MOVED = "moved"
    """These count in `Summary.reused` too."""
    BLANK = "blank"
    """Pages without ink. They count in `Summary.reused` too, since they need no model."""
    GONE = "gone"
    EDITS_TAKEN = "edits taken from sidecars"
    OLD_TABLE_KEPT = "old table kept"
    SIDECARS_WRITTEN = "sidecars written"
    SIDECARS_KEPT = "sidecars kept"
    SIDECARS_OF_OTHERS = "sidecars of another table"
    SIDECARS_CLASHING = "sidecars clashing"
    SIDECARS_IMPOSSIBLE = "sidecars impossible"
    SIDECARS_OF_PAGES = "sidecars of later pages"
    SIDECARS_MULTILINE = "sidecars of several lines"
    SCENES_LISTED = "scenes listed"
    TILES_LISTED = "tiles listed"
    TILES = "tiles"
    EMPTY_TILES = "empty tiles"
    WARNINGS = "warnings"


@dataclass
class Summary:
    """Counts are of items, not rows. The object handed to `on_progress` keeps changing until the run returns it."""

    total: int | None = None
    """Items in the sources, once that is known."""
    processed: int = 0
    """Items that went through the model in this run."""
    reused: int = 0
    """Items that took their results from an item with the same content."""
    already_done: int = 0
    failed: int = 0
    repeated: int = 0
    """Further mentions of an item, by any spelling of its path."""
    in_flight: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """Files that were passed over, by reason."""
    counts: Counter[str] = field(default_factory=Counter)
    """The task's own tallies, such as `cut` for captions that reached the token limit."""
    errors: list[tuple[str, str]] = field(default_factory=list)
    """The path and message of the first few failures."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """Every row, when there is neither an output nor an `on_row` to take them."""
    started: float | None = None
    """`time.monotonic()` when the model was ready, or None if it was not needed."""
    seconds: float = 0.0
    """Seconds from `started` to the last finished item."""
    totals: list[dict[str, Any]] = field(default_factory=list)
    """For scenes that were combined: the whole area's rows, as in `--summary`."""
    mosaics: list[str] = field(default_factory=list)
    """The files that `--mosaic` stands for."""

    def add(self, other: "Summary") -> None:
        """Count a further run's items as this one's."""
        for name in ("processed", "reused", "already_done", "failed", "repeated", "seconds", "skipped", "errors"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.counts += Counter({name: count for name, count in other.counts.items() if name != Tally.OLD_TABLE_KEPT})

    @property
    def succeeded(self) -> int:
        return self.processed + self.reused + self.already_done

    @property
    def settled(self) -> int:
        left_out = self.repeated + self.counts[Tally.TOO_SMALL]
        return self.succeeded + self.failed + left_out

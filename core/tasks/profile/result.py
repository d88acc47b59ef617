"""A profile's result, and the table that stores it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.storage.cache import uploading
from mmtool.core.table import parquet
from mmtool.core.table.layout import Output, is_in_parts
from mmtool.core.table.opening import open_store
from mmtool.core.table.snapshot import kind_of, peek
from mmtool.core.table.spec import Footer, check_settings, footer_metadata

NEARLY_BEST = 0.95
LOADING_MARGIN = 1.07
"""A margin on the measured loading peak, which varies with how the allocator reuses memory."""

_COLUMNS = {
    "batch_size": pa.int32(),
    "predicted_peak_bytes": pa.int64(),
    "measured_peak_bytes": pa.int64(),
    "items_per_second": pa.float64(),
    "job_seconds": pa.float64(),
    "fits": pa.bool_(),
    "recommended": pa.bool_(),
}


@dataclass
class Profile:
    """Sizes are in bytes, and times in seconds."""

    model: str
    precision: str
    device: str
    is_estimate: bool
    budget: int
    unit: str = "image"
    """What `items_per_second` and `stages` count: image, tile or token."""
    largest: str = ""
    """A description of the input that the peaks apply to."""
    memory: dict[str, int] = field(default_factory=dict)
    """By part: process, weights, loading, vision and prefill."""
    kv_bytes_per_token: dict[str, int] = field(default_factory=dict)
    kv_tokens_that_fit: dict[str, int] = field(default_factory=dict)
    """Both are keyed by cache format."""
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds per stage for one item, at the recommended batch size."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The rows of the profile table, one per batch size."""
    items: int | None = None
    job_seconds: float | None = None
    """Seconds for all items of the sources, loading included."""
    command: str | None = None
    """The command to run, or None if nothing fits."""
    engine_command: str | None = None
    """With `engine`, the command that `caption` would start it with, less its address. Nothing is measured."""
    devices: list[dict[str, Any]] = field(default_factory=list)
    """For a split model, per device: `device`, `layers`, `weights`, `kv_bytes_per_token`, `predicted_peak_bytes`.

    That peak is at the recommended batch size. All other figures are then an upper bound for any one device.
    """
    deployment: dict[str, Any] = field(default_factory=dict)
    """For a served model: whether vLLM `starts`, its `kv_cache_bytes`, and all else that docs/profile.md lists."""

    @property
    def bottleneck(self) -> str | None:
        return max(self.stages, key=self.stages.__getitem__, default=None)

    @property
    def recommended(self) -> int | None:
        return next((int(row["batch_size"]) for row in self.rows if row["recommended"]), None)

    def add(self, batch: int, predicted: int) -> dict[str, Any]:
        unknown = {"measured_peak_bytes": None, "items_per_second": None, "job_seconds": None}
        sure = {"fits": predicted <= self.budget, "recommended": False}
        self.rows.append({"batch_size": batch, "predicted_peak_bytes": predicted, **unknown, **sure})
        return self.rows[-1]

    def recommend(self, max_batch: int) -> dict[str, Any] | None:
        """The smallest batch that is nearly the fastest. With no speeds, the largest that `auto` would take."""
        fitting = [row for row in self.rows if row["fits"] and (row["measured_peak_bytes"] or 0) <= self.budget]
        if timed := [row for row in fitting if row["items_per_second"]]:
            best = max(row["items_per_second"] for row in timed)
            chosen = next(row for row in timed if row["items_per_second"] >= NEARLY_BEST * best)
        elif fitting:
            chosen = [row for row in fitting if row["batch_size"] <= max_batch or row is fitting[0]][-1]
        else:
            return None
        chosen["recommended"], self.job_seconds = True, chosen["job_seconds"]
        return chosen


def batch_sizes(asked: int | None, max_batch: int) -> list[int]:
    return [asked] if asked else [1 << power for power in range(max_batch.bit_length())]


@contextmanager
def claimed(layout: Output | None, overwrite: bool) -> Iterator[Footer | None]:
    """Lock the output, and yield the footer of the table that is already there, if any."""
    require(not is_in_parts(layout), "A profile is one file: -o name.parquet, or -o -.")
    footer, _ = peek(layout) or ({"command": "profile"}, [])
    problem = f"-o is where the profile goes, and {layout and layout.shown} holds {kind_of(footer)}"
    require(kind_of(footer) == "profile", f"{problem}. Leave out -o, or choose another name.")
    with open_store(layout, overwrite, "") as store:
        yield store.stored_footer()


def check_replaceable(stored: Footer | None, settings: Footer, layout: Output | None) -> None:
    """An estimate may always be replaced, but a measurement only by a profile with the same settings."""
    if layout and stored and not (stored["command"] == "profile" and stored["estimate"]):
        check_settings({name: stored.get(name) for name in settings}, settings, layout.shown)


def write_profile(layout: Output, settings: Footer, profile: Profile) -> None:
    summary = {name: value for name, value in vars(profile).items() if name != "rows"}
    schema = pa.schema(
        _COLUMNS.items(), footer_metadata({**settings, "estimate": profile.is_estimate, "profile": summary})
    )
    try:
        with uploading(layout.path) as path:
            parquet.write_groups(path, schema, [pa.Table.from_pylist(profile.rows, schema)])
    except OSError as error:
        raise MmtoolError(f"Cannot write {layout.shown}: {describe(error)}.") from error

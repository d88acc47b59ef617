"""The profile table."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.storage.staging import uploading
from mmtool.core.table import parquet
from mmtool.core.table.layout import Output, is_in_parts
from mmtool.core.table.opening import open_store
from mmtool.core.table.spec import Footer, check_settings, footer_metadata
from mmtool.core.tasks.profile.result import Profile

_COLUMNS = {
    "batch_size": pa.int32(),
    "predicted_peak_bytes": pa.int64(),
    "measured_peak_bytes": pa.int64(),
    "items_per_second": pa.float64(),
    "job_seconds": pa.float64(),
    "fits": pa.bool_(),
    "recommended": pa.bool_(),
}


@contextmanager
def claimed(layout: Output | None, overwrite: bool) -> Iterator[Footer | None]:
    """Lock the output, and yield the footer of the table that is already there, if any."""
    require(not is_in_parts(layout), "A profile is one file: -o name.parquet, or -o -.")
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

"""A table as it stands, for reading. It takes no lock and changes nothing, so a run may be writing the table."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from mmtool.core.errors import Unreachable, UsageError, describe, require
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.staging import fetched
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import Layout, Output, layout_of
from mmtool.core.table.spec import Footer, read_footer
from mmtool.core.table.writers import Writers


@dataclass(frozen=True)
class Snapshot:
    output: Output
    schema: pa.Schema
    footer: Footer
    files: list[Path]
    """Local Parquet files that all have the schema."""
    is_unfinished: bool
    """Whether some rows come from the journal of a run that is going on, or was killed."""

    @property
    def folder(self) -> str:
        """As `Store.folder`."""
        return str(self.output.path.parent) if isinstance(self.output, Layout) else "/"

    def row_groups(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        return (rows for path in self.files for rows in parquet.row_groups(path, columns))


def kind_of(footer: Footer) -> str:
    usual = {"caption": "captions", "segment": "segments"}
    return str(footer.get("table") or usual.get(footer["command"], footer["command"]))


def own_column(table: Snapshot, name: str) -> str | None:
    """Where mmtool's own values of that name are. An older table may lack them, or have the user's under the name."""
    if f"mmtool_{name}" in table.schema.names:
        return f"mmtool_{name}"
    users = [*(table.footer.get("keep") or ()), *((table.footer.get("schema") or {}).get("properties") or ())]
    is_users = name in users and not any(f"{prefix}_{name}" in table.schema.names for prefix in ("source", "answer"))
    return name if name in table.schema.names and not is_users else None


@contextmanager
def snapshot(table: AnyPath) -> Iterator[Snapshot]:
    name = os.fspath(table)
    is_named = name.lower().endswith((".parquet", "/")) or "://" in name or fs.is_folder(os.path.expanduser(name))
    require(is_named, f"There is no table at {name}. A table is a .parquet file, or a folder of parts.")
    output = layout_of(table)
    with tempfile.TemporaryDirectory(prefix="mmtool-") as scratch:
        try:
            found = _read(output, Path(scratch))
        except Unreachable:
            raise
        except parquet.UNREADABLE as error:
            raise UsageError(f"{output.shown} is not readable Parquet ({describe(error)}).") from error
        yield found


def _read(output: Output, scratch: Path) -> Snapshot:
    files = output.files() if isinstance(output, Layout) else [Path(fetched(url)) for url in output.files()]
    names, is_unfinished = (scratch / f"{number}.parquet" for number in range(1 << 30)), False
    for path in Writers(output, "").side_files("journal") if isinstance(output, Layout) else ():
        with suppress(FileNotFoundError):  # it has just been published
            if journal := Journal.open(path):
                with closing(journal):
                    files, is_unfinished = _with_journal(files, journal, names), True
    require(files, f"There is no table at {output.shown}.")
    schemas = [parquet.read_schema(path) for path in files]
    if (footer := read_footer(schemas[-1], output.shown)) is None:
        raise UsageError(f"mmtool did not write {output.shown}.")
    schema = parquet.widened(schemas[-1], [name for name in schemas[0].names if name in schemas[-1].names], files, None)
    for number, other in enumerate(schemas):
        if not other.equals(schema):
            parquet.write_groups(copy := next(names), schema, parquet.row_groups(files[number]))
            files[number] = copy
    return Snapshot(output, schema, footer, files, is_unfinished)


def _with_journal(files: list[Path], journal: Journal, names: Iterator[Path]) -> list[Path]:
    """As publishing would leave them, but in copies."""
    if not next(journal.batches(), None):
        return files
    schema = parquet.widened(journal.table_schema, journal.table_schema.names, [], journal)
    parquet.write_groups(new := next(names), schema, parquet.journal_rows(journal, schema))
    ids, kept = parquet.replaced_ids(journal), []
    for path in () if journal.overwrites else files:
        if parquet.count_among(path, ids)[0]:
            parquet.write_groups(copy := next(names), parquet.read_schema(path), parquet.rows_without(path, ids))
            path = copy
        kept.append(path)
    return [*kept, new]

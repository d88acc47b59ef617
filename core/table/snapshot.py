"""A table as it stands, for reading. It takes no lock and changes nothing, so a run may be writing the table."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from mmtool.core.errors import MmtoolError, UsageError, describe, require
from mmtool.core.storage import fs
from mmtool.core.storage.cache import fetched
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table import parquet
from mmtool.core.table.index import scratch_database
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import Layout, Output, layout_of
from mmtool.core.table.spec import Footer, OtherSettings, Row, changed_settings, read_footer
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
        with reading(self.output.shown):
            for path in self.files:
                yield from parquet.row_groups(path, columns)

    def rows_of(self, ids: Collection[str]) -> Iterator[Row]:
        """These items' rows, each item's together. Only the row groups that hold any are read whole."""
        keys = pa.array(ids, pa.string())
        for path in self.files if ids else ():
            with reading(self.output.shown), parquet.open_parquet(path) as file:
                for number in range(file.num_row_groups):
                    mask = pc.is_in(file.read_row_group(number, ["item_id"])["item_id"], keys)
                    if pc.any(mask).as_py():
                        yield from file.read_row_group(number).filter(mask).to_pylist()


def kind_of(footer: Footer) -> str:
    usual = {"caption": "captions", "segment": "segments", "embed": "embeddings"}
    return str(footer.get("table") or usual.get(footer["command"], footer["command"]))


def peek(output: Output | None, columns: Sequence[str] = ()) -> tuple[Footer, list[Row]] | None:
    """The footer of the table that a run would add to, and these columns of its first rows. It takes no lock.

    The run checks the table again under its lock, and reports there whatever is wrong with it.
    """
    with suppress(MmtoolError, *parquet.UNREADABLE):
        for schema, rows in _beginnings(output, list(columns)) if output else ():
            return (footer, rows) if (footer := read_footer(schema, "")) else None
    return None


def resumed_footer(output: Output | None, kind: str) -> Footer | None:
    """None unless the table is of this kind."""
    footer, _ = peek(output) or ({}, [])
    return footer if footer and kind_of(footer) == kind else None


def _beginnings(output: Output, columns: list[str]) -> Iterator[tuple[pa.Schema, list[Row]]]:
    """A killed run's journal comes first, since it may be about to replace the table."""
    for path in Writers(output, "").side_files("journal") if isinstance(output, Layout) else ():
        if journal := Journal.open(path):
            with closing(journal):
                if batch := next(journal.batches(), None):
                    yield journal.table_schema, batch.to_pylist() if columns else []
    for file in output.files():
        group = next(parquet.row_groups(file, columns), None) if columns else None
        yield parquet.read_schema(file), group.to_pylist() if group else []


def own_column(table: Snapshot, name: str) -> str | None:
    """The column with mmtool's values for `name`. An older table may lack it, or use the name for a user's column."""
    if f"mmtool_{name}" in table.schema.names:
        return f"mmtool_{name}"
    users = [*(table.footer.get("keep") or ()), *((table.footer.get("schema") or {}).get("properties") or ())]
    is_users = name in users and not any(f"{prefix}_{name}" in table.schema.names for prefix in ("source", "answer"))
    return name if name in table.schema.names and not is_users else None


def own_or_free_column(table: Snapshot, name: str) -> str:
    return own_column(table, name) or "mmtool_" * (name in map(str.casefold, table.schema.names)) + name


@contextmanager
def snapshot(table: AnyPath) -> Iterator[Snapshot]:
    name = os.fspath(table)
    is_named = name.lower().endswith((".parquet", "/")) or "://" in name or fs.is_folder(os.path.expanduser(name))
    require(is_named, f"There is no table at {name}. A table is a .parquet file, or a folder of parts.")
    output = layout_of(table)
    with tempfile.TemporaryDirectory(prefix="mmtool-") as scratch:
        with reading(output.shown):
            stored = _read(output, Path(scratch))
        yield stored


@contextmanager
def reading(name: AnyPath) -> Iterator[None]:
    try:
        yield
    except parquet.UNREADABLE as error:
        parquet.raise_unless_damage(error, name)
        raise UsageError(f"{name} is not readable Parquet ({describe(error)}).") from error


def _read(output: Output, scratch: Path) -> Snapshot:
    parts = {str(part): part if isinstance(part, Path) else Path(fetched(part)) for part in output.files()}
    _check_parts(parts, output)
    names, is_unfinished = (scratch / f"{number}.parquet" for number in range(1 << 30)), False
    files = _without_overlap(parts, names)
    for path in Writers(output, "").side_files("journal") if isinstance(output, Layout) else ():
        with suppress(FileNotFoundError):  # it has just been published
            if journal := Journal.open(path):
                with closing(journal):
                    files, is_unfinished = _with_journal(files, journal, names), True
    require(files, f"There is no table at {output.shown}.")
    schemas = [parquet.read_schema(path) for path in files]
    footer = read_footer(schemas[-1], output.shown) or {}
    schema = parquet.widened(schemas[-1], [name for name in schemas[0].names if name in schemas[-1].names], files, None)
    for number, other in enumerate(schemas):
        if not other.equals(schema):
            parquet.write_groups(copy := next(names), schema, parquet.row_groups(files[number]))
            files[number] = copy
    return Snapshot(output, schema, footer, files, is_unfinished)


def _check_parts(parts: Mapping[str, Path], output: Output) -> None:
    """Check that mmtool wrote all the parts, with the same settings."""
    first: tuple[str, Footer] | None = None
    for name, path in parts.items():
        with reading(name if len(parts) > 1 else output.shown):
            footer = read_footer(parquet.read_schema(path), output.shown)
        if footer is None:
            raise UsageError(f"mmtool did not write {output.shown}.")
        first = first or (name, footer)
        shared = [key for key in footer if key in first[1]]  # a part that is older than a flag lacks its key
        if changes := changed_settings(*({key: each[key] for key in shared} for each in (first[1], footer))):
            raise OtherSettings(
                f"{name} was made with other settings than {first[0]}: {changes}.\n"
                "Move each run's parts into a folder of their own."
            )


def _without_overlap(parts: Mapping[str, Path], names: Iterator[Path]) -> list[Path]:
    """Drop duplicates across parts. The last part that holds an item wins, as it does in a run."""
    with suppress(*parquet.UNREADABLE):  # a damaged part is named below
        if len(parts) < 2 or not parquet.may_overlap(parts.values()):
            return list(parts.values())
    files = []
    with closing(scratch_database()) as seen:
        seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")
        for name, path in reversed(list(parts.items())):
            with reading(name):
                files.append(_without(path, parquet.ids_seen_before(path, seen), names))
    return files[::-1]


def _without(path: Path, ids: parquet.Ids, names: Iterator[Path]) -> Path:
    """The file itself, or a copy that lacks these items."""
    if not len(ids) or not parquet.count_among(path, ids)[0]:
        return path
    parquet.write_groups(copy := next(names), parquet.read_schema(path), parquet.rows_without(path, ids))
    return copy


def _with_journal(files: list[Path], journal: Journal, names: Iterator[Path]) -> list[Path]:
    """The files as they would be once the journal is published. Changes go into copies."""
    if not next(journal.batches(), None):
        return files
    schema = parquet.widened(journal.table_schema, journal.table_schema.names, [], journal)
    parquet.write_groups(new := next(names), schema, parquet.journal_rows(journal, schema))
    ids = parquet.replaced_ids(journal)
    return [*(_without(path, ids, names) for path in files if not journal.overwrites), new]

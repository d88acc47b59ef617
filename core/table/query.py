"""SQL over a table, through DuckDB."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

from mmtool.core.errors import UsageError
from mmtool.core.storage import fs
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import Row

_BATCH_ROWS = 2048


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


class SelectedRows:
    """SQL over two tables: `t` has the rows that `--where` selects, and `whole` has all rows."""

    def __init__(self, database: duckdb.DuckDBPyConnection) -> None:
        self._database = database

    def all(self, sql: str) -> list[Row]:
        return list(self.stream(sql))

    def one(self, sql: str) -> Any:
        """The first column of the first row."""
        return next(iter(self.all(sql)[0].values()))

    def stream(self, sql: str) -> Iterator[Row]:
        """Read the iterator to its end before the next query."""
        reader: Any = self._database.execute(sql).to_arrow_reader(_BATCH_ROWS)
        for batch in reader:
            yield from batch.to_pylist()


@contextmanager
def selected(table: Snapshot, where: str | None) -> Iterator[SelectedRows]:
    """The expression can reach no other file, and DuckDB downloads no extension."""
    offline: dict[str, Any] = dict.fromkeys(
        ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements"), False
    )
    with tempfile.TemporaryDirectory(prefix="mmtool-") as folder, duckdb.connect(config=offline) as database:
        # DuckDB takes a name as a glob, and only in UTF-8.
        names = [f"{folder}/{number}.parquet" for number in range(len(table.files))]
        for path, name in zip(table.files, names, strict=True):
            fs.symbolic_link(path, name)
        database.execute("SET temp_directory = ?", [f"{folder}/spill"])
        database.execute("SET allowed_paths = ?", [[*names, *map(fs.real_path, filter(_is_utf8, table.files))]])
        database.execute("SET enable_geoparquet_conversion = false; SET enable_progress_bar = false")
        database.execute("SET enable_external_access = false")
        try:
            rows = database.read_parquet(names, hive_partitioning=False)
            rows.create_view("whole")
            if where is None:
                rows.create_view("t")
            else:  # evaluated once, so that all queries agree on `random() < 0.5`
                rows.filter(duckdb.SQLExpression(where)).to_table("t")
            yield SelectedRows(database)
        except duckdb.Error as error:
            cause = str(error).split("\n\n")[0]
            if where is None:
                raise UsageError(f"Cannot read {table.output.shown}: {cause}") from error
            columns = ", ".join(table.schema.names)
            raise UsageError(f"--where {where!r} does not work: {cause}\nThe columns are: {columns}.") from error


def _is_utf8(path: object) -> bool:
    return str(path) == str(path).encode(errors="replace").decode()

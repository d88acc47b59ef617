"""SQL over a table, through DuckDB."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from mmtool.core.errors import UsageError
from mmtool.core.storage import fs
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import EMBEDDING, Row

_BATCH_ROWS = 2048


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


class SelectedRows:
    """SQL over two tables: `t` has the rows that `--where` selects, and `whole` has all rows."""

    def __init__(self, database: duckdb.DuckDBPyConnection) -> None:
        self._database = database

    def put(self, name: str, rows: pa.Table) -> None:
        self._database.from_arrow(rows).create_view(name)

    def all(self, sql: str, *values: object) -> list[Row]:
        return list(self.stream(sql, *values))

    def arrow(self, sql: str) -> pa.Table:
        return self._database.sql(sql).to_arrow_table()

    def one(self, sql: str) -> Any:
        """The first column of the first row."""
        return next(iter(self.all(sql)[0].values()))

    def stream(self, sql: str, *values: object) -> Iterator[Row]:
        """Read the iterator to its end before the next query."""
        reader: Any = self._database.sql(sql, params=list(values) or None).to_arrow_reader(_BATCH_ROWS)
        for batch in reader:
            yield from batch.to_pylist()


@contextmanager
def connected(tables: Sequence[Snapshot], where: str | None) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database with the tables as the views `stored0`, `stored1` and so on. Its errors are blamed on any `where`.

    An expression can reach no other file, and DuckDB downloads no extension.
    """
    offline: dict[str, Any] = dict.fromkeys(
        ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements"), False
    )
    with tempfile.TemporaryDirectory(prefix="mmtool-") as folder, duckdb.connect(config=offline) as database:
        # DuckDB takes a name as a glob, and only in UTF-8.
        files = dict.fromkeys(path for table in tables for path in table.files)
        links = {path: f"{folder}/{number}.parquet" for number, path in enumerate(files)}
        for path, link in links.items():
            fs.symbolic_link(path, link)
        database.execute("SET temp_directory = ?", [f"{folder}/spill"])
        database.execute("SET allowed_paths = ?", [[*links.values(), *map(fs.real_path, filter(_is_utf8, files))]])
        database.execute("SET enable_geoparquet_conversion = false; SET enable_progress_bar = false")
        database.execute("SET enable_external_access = false")
        try:
            for number, table in enumerate(tables):
                rows = database.read_parquet([links[path] for path in table.files], hive_partitioning=False)
                if "dimensions" in table.footer:  # a filter would copy every vector
                    rows = rows.project(duckdb.StarExpression(exclude=[EMBEDDING]))
                rows.create_view(f"stored{number}")
            yield database
        except duckdb.Error as error:
            cause = str(error).split("\n\n")[0]
            if where is None:
                raise UsageError(f"Cannot read {tables[0].output.shown}: {cause}") from error
            columns = ", ".join(tables[0].schema.names)
            raise UsageError(f"--where {where!r} does not work: {cause}\nThe columns are: {columns}.") from error


def keep_where(rows: duckdb.DuckDBPyRelation, where: str | None, name: str) -> None:
    """`where` is evaluated once, so that all queries agree on `random() < 0.5`."""
    if where is None:
        rows.create_view(name)
    else:
        rows.filter(duckdb.SQLExpression(where)).to_table(name)


@contextmanager
def selected(table: Snapshot, where: str | None) -> Iterator[SelectedRows]:
    """For any kind of table, as it is stored."""
    with connected([table], where) as database:
        database.execute("CREATE VIEW whole AS FROM stored0")
        keep_where(database.sql("FROM whole"), where, "t")
        yield SelectedRows(database)


def _is_utf8(path: object) -> bool:
    return str(path) == str(path).encode(errors="replace").decode()

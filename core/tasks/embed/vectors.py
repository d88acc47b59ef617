"""Reading a table's vectors a row group at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from mmtool.core.compute.threads import usable_cores
from mmtool.core.errors import require
from mmtool.core.table import parquet
from mmtool.core.table.snapshot import Snapshot, kind_of, reading
from mmtool.core.table.spec import EMBEDDING
from mmtool.core.tasks.embed.encoder import Vectors

T = TypeVar("T")

_MOST_THREADS = 8
"""Each holds a row group."""


def check_embeddings(table: Snapshot, command: str) -> None:
    kind = kind_of(table.footer)
    require(
        kind == "embeddings",
        f"`{command}` takes a table of images that `mmtool embed` made, and {table.output.shown} holds {kind}. "
        "Name that one, and add any other with --join.",
    )


def map_vectors(table: Snapshot, keys: list[str], work: Callable[[pa.Table, Vectors], T]) -> Iterator[T]:
    """Call `work` in threads, with these columns and the vectors of each row group's rows that have one."""

    def read(place: tuple[Path, int]) -> T:
        with parquet.map_parquet(place[0]) as file:
            rows = file.read_row_group(place[1], [*keys, EMBEDDING], use_threads=False)
        (vectors,) = rows[EMBEDDING].chunks
        matrix = vectors.flatten().to_numpy().reshape(-1, table.footer["dimensions"])
        return work(rows.select(keys).filter(vectors.is_valid()), matrix)

    with reading(table.output.shown), ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        yield from pool.map(read, [(path, number) for path in table.files for number in range(_groups_in(path))])


def similarities(table: Snapshot, keys: list[str], query: Vectors) -> pa.Table:
    """These columns, and `similarity`: each row's cosine with the query."""

    def compare(rows: pa.Table, matrix: Vectors) -> pa.Table:
        return rows.append_column("similarity", pa.array(np.vecdot(matrix, query)))  # `@` would start threads

    empty = table.schema.empty_table().select(keys).append_column("similarity", pa.array([], pa.float32()))
    return pa.concat_tables([empty, *map_vectors(table, keys, compare)])


def _groups_in(path: Path) -> int:
    with parquet.open_parquet(path) as file:
        return int(file.num_row_groups)

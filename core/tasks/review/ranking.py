"""Ordering the review page by likeness, with the table's own embeddings or those of a joined one."""

import pyarrow as pa
import pyarrow.compute as pc

from mmtool.core.errors import require
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.query import SelectedRows
from mmtool.core.table.snapshot import Snapshot, snapshot
from mmtool.core.table.spec import Footer, Row
from mmtool.core.tasks.embed.encoder import Vectors
from mmtool.core.tasks.embed.queries import Queries
from mmtool.core.tasks.embed.vectors import map_vectors, similarities

SIMILARITY = "mmtool_cosine"


class Ranking:
    def __init__(self, name: AnyPath, footer: Footer, trust_remote_code: bool) -> None:
        self._name, self._queries = name, Queries(footer, trust_remote_code)
        self._keys = ["sha256", *(["start"] if footer["clip_seconds"] else [])]

    def add_to(self, rows: SelectedRows, words: str, example: Row | None) -> str:
        """Give the database each image's `SIMILARITY` with the example, or else the words. Returns what to join."""
        with snapshot(self._name) as table:
            query = self._vector_of(table, example) if example else self._queries.of_text(words)
            scored = similarities(table, self._keys, query)
        rows.put("scored", scored.rename_columns([*(f"mmtool_{key}" for key in self._keys), SIMILARITY]))
        return "scored ON " + " AND ".join(f"t.{key} IS NOT DISTINCT FROM mmtool_{key}" for key in self._keys)

    def _vector_of(self, table: Snapshot, example: Row) -> Vectors:
        def find(rows: pa.Table, matrix: Vectors) -> list[Vectors]:
            numbers = pc.indices_nonzero(pc.equal(rows["sha256"], example["sha256"] or "")).to_pylist()
            same = (n for n in numbers if all(rows[key][n].as_py() == example[key] for key in self._keys))
            return [matrix[number].copy() for number in same]

        found = [vector for vectors in map_vectors(table, self._keys, find) for vector in vectors]
        require(found, f"{table.output.shown} has no embedding of {example['path']}. Run `mmtool embed` again.")
        return found[0]

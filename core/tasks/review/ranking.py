"""Ordering the review page by likeness, with the table's own embeddings or those of a joined one."""

import pyarrow as pa
import pyarrow.compute as pc

from mmtool.core.errors import require
from mmtool.core.media.pieces import PieceColumns
from mmtool.core.sources.stored import piece_columns
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.query import SelectedRows
from mmtool.core.table.snapshot import Snapshot, snapshot
from mmtool.core.table.spec import Footer, Row
from mmtool.core.tasks.caption.selection import same_piece
from mmtool.core.tasks.embed.encoder import Vectors
from mmtool.core.tasks.embed.queries import Queries
from mmtool.core.tasks.embed.vectors import map_vectors, similarities

SIMILARITY = "mmtool_cosine"


class Ranking:
    def __init__(self, name: AnyPath, footer: Footer, trust_remote_code: bool) -> None:
        self._name, self._queries = name, Queries(footer, trust_remote_code)

    def add_to(self, reviewed: Snapshot, rows: SelectedRows, words: str, example: Row | None) -> str:
        """Give the database each image's `SIMILARITY` with the example, or else the words. Returns what to join."""
        with snapshot(self._name) as table:
            pieces = piece_columns(table)
            keys = ["sha256", *pieces.all]
            query = _vector_of(table, example, piece_columns(reviewed)) if example else self._queries.of_text(words)
            scored = similarities(table, keys, query)
        key = pa.StructArray.from_arrays([scored[name].combine_chunks() for name in keys], keys)
        rows.put("scored", pa.table({"mmtool_key": key, SIMILARITY: scored["similarity"]}))
        return f"scored ON {same_piece(reviewed, 't', pieces, 'mmtool_key')}"


def _vector_of(table: Snapshot, example: Row, its_columns: PieceColumns) -> Vectors:
    pieces, wanted = piece_columns(table), its_columns.piece(example)

    def find(rows: pa.Table, matrix: Vectors) -> list[Vectors]:
        numbers = pc.indices_nonzero(pc.equal(rows["sha256"], example["sha256"] or "")).to_pylist()
        same = (n for n in numbers if pieces.piece(rows.slice(n, 1).to_pylist()[0]) in (wanted, None))
        return [matrix[number].copy() for number in same]

    found = [vector for vectors in map_vectors(table, ["sha256", *pieces.all], find) for vector in vectors]
    require(found, f"{table.output.shown} has no embedding of {example['path']}. Run `mmtool embed` again.")
    return found[0]

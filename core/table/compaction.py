"""Joining the small parts that many shards or reruns leave."""

from pathlib import Path

import pyarrow as pa

from mmtool.core.storage.atomic import replacing
from mmtool.core.table import parquet
from mmtool.core.table.journal import Journal
from mmtool.core.table.layout import Layout

MOST_SMALL_PARTS = 32
_SMALL_BYTES = 2 << 20
_FOLDED_BYTES = 16 << 20


def next_fold(layout: Layout) -> Path | None:
    """Copy small parts into a journal. Publishing it replaces them, and is as safe from a crash as any other."""
    small = [part for part in layout.files() if part.stat().st_size < _SMALL_BYTES]
    if len(small) <= MOST_SMALL_PARTS:
        return None
    path, size, order = layout.side_file("fold.journal"), 0, 0
    with replacing(path, layout.side_file("tmp")) as target, target.open("w+b", buffering=0) as file:
        journal = Journal.create(file, _written_schema(small[0]))
        for part in small:
            if (size := size + part.stat().st_size) > _FOLDED_BYTES:
                break
            for group in parquet.row_groups(part):
                journal.append([row | {"_order": number} for number, row in enumerate(group.to_pylist(), order)])
                order += len(group)
    return path


def _written_schema(part: Path) -> pa.Schema:
    schema = parquet.read_schema(part)
    return schema.with_metadata({key: value for key, value in schema.metadata.items() if key != b"ARROW:schema"})

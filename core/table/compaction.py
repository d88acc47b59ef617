"""Compaction: joining the small parts that many shards or reruns leave."""

from pathlib import Path

import pyarrow as pa

from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.core.table import parquet
from mmtool.core.table.journal import ORDER, Journal
from mmtool.core.table.layout import Layout

MAX_SMALL_PARTS = 32
_SMALL_BYTES = 2 << 20
_COMPACTED_BYTES = 16 << 20


def next_compaction(layout: Layout, schema: pa.Schema) -> Path | None:
    """Copy small parts into a journal. Publishing it replaces them, and is as safe from a crash as any other."""
    small = [part for part in layout.files() if fs.size(part) < _SMALL_BYTES]
    if len(small) <= MAX_SMALL_PARTS:
        return None
    path, size, order = layout.side_file("fold.journal"), 0, 0
    with replacing(path, layout.side_file("tmp")) as target, fs.open_file(target, "w+b", buffering=0) as file:
        journal = Journal.create(file, schema)
        for part in small:
            if (size := size + fs.size(part)) > _COMPACTED_BYTES:
                break
            for group in parquet.row_groups(part):
                journal.append([row | {ORDER: number} for number, row in enumerate(group.to_pylist(), order)])
                order += len(group)
    return path

"""`mmtool.core.dedupe`: groups of near-duplicates.

Images are taken from the best down, and each claims the unclaimed ones with a near embedding and a like layout. So
every member of a group is like its best image, and no chain of likenesses joins two different photos.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mmtool.core.errors import require
from mmtool.core.flags.declaration import several
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import VIDEOS, extension_of
from mmtool.core.storage.urls import is_url
from mmtool.core.table.places import Places
from mmtool.core.table.snapshot import Snapshot, snapshot
from mmtool.core.tasks.caption.selection import item_order, selected_rows
from mmtool.core.tasks.embed.encoder import Vectors
from mmtool.core.tasks.embed.layout import LIKE, SAME, SIDE, correlations
from mmtool.core.tasks.embed.matches import Match, MatchReport
from mmtool.core.tasks.embed.vectors import check_embeddings, map_vectors

MOST_FOR_EXACT = 15_000
_PROBES = 4
_TRAINING_ROWS_A_LIST = 24
_QUERIES = 512

Group = list[tuple[int, float]]
"""Positions among the vectors, each with its cosine with the first."""


def dedupe(
    table: AnyPath,
    *,
    threshold: float | None = None,
    where: str | None = None,
    join: AnyPath | Iterable[AnyPath] = (),
    match: str | None = None,
    report: AnyPath | None = None,
) -> list[list[Match]]:
    """The groups, each with its best image first: most pixels, then largest file. The table is not changed."""
    require(threshold is None or 0 < threshold < 1, f"--threshold is a cosine above 0 and below 1, not {threshold}.")
    page = None if report is None else MatchReport(report, overwrite=False)
    with snapshot(table) as stored:
        check_embeddings(stored, "dedupe")
        image = item_order(stored)
        with selected_rows(stored, where, join=several(join), match=match) as rows:
            ranked = rows.arrow(
                f"SELECT DISTINCT ON ({image}) * FROM t WHERE error IS NULL "
                f"ORDER BY width::BIGINT * height DESC, file_size DESC, length(path), {image}"
            )
        is_video = pa.array(
            (extension_of(path) in VIDEOS.extensions for path in ranked["path"].to_pylist()), pa.bool_()
        )
        kinds = ranked.filter(is_video), ranked.filter(pc.invert(is_video))
        threshold = threshold or stored.footer["duplicate_cosine"]
        groups = [group for rows_of_kind in kinds for group in _groups(stored, rows_of_kind, threshold)]
        groups.sort(key=lambda group: group[0].path)
        if page:
            headed = ((one, f"Best of {len(group)}" * (one is group[0])) for group in groups for one in group)
            page.write_all("Near-duplicates", stored, headed)
    return groups


def _groups(table: Snapshot, ranked: pa.Table, threshold: float) -> Iterator[list[Match]]:
    """A file that has been removed since the table was made is left out, or its last copy might go too."""
    if len(ranked) < 2:
        return
    layouts = np.frombuffer(b"".join(ranked["layout"].fill_null(bytes(SIDE**2)).to_pylist()), np.uint8)
    found = list(near_groups(_vectors_of(table, ranked["item_id"]), layouts.reshape(-1, SIDE**2), threshold))
    rows = iter(ranked.take(pa.array([number for group in found for number, _ in group], pa.int64())).to_pylist())
    places = Places(table.folder)
    for group in found:
        members = [Match.of(next(rows), cosine, table, places) for _, cosine in group]
        present = [
            one for one in members if is_url(one.stored.place) or one.stored.container or fs.exists(one.stored.place)
        ]
        if len(present) != 1:
            yield present or members


def near_groups(
    vectors: NDArray[np.float16], layouts: NDArray[np.uint8], threshold: float, *, is_exact: bool = False
) -> Iterator[Group]:
    """`vectors` and `layouts` are in order of merit. With the same layout, twice the distance counts as near."""
    index, is_claimed = _index_of(vectors, is_exact or len(vectors) <= MOST_FOR_EXACT), np.zeros(len(vectors), bool)
    for start in range(0, len(vectors), _QUERIES):
        unclaimed = start + np.flatnonzero(~is_claimed[start : start + _QUERIES])
        ends, cosines, neighbours = index.range_search(vectors[unclaimed].astype(np.float32), 2 * threshold - 1)
        for number, best in enumerate(unclaimed):
            found = slice(ends[number], ends[number + 1])
            is_new = (neighbours[found] > best) & ~is_claimed[neighbours[found]]
            if is_claimed[best] or not is_new.any():
                continue
            needed = np.where(cosines[found][is_new] >= threshold, LIKE, SAME)
            is_new[is_new] = correlations(layouts[best], layouts[neighbours[found][is_new]]) >= needed
            if members := neighbours[found][is_new].tolist():
                is_claimed[members] = True
                yield [
                    (int(best), 1.0),
                    *sorted(zip(members, cosines[found][is_new].clip(max=1).tolist(), strict=True)),
                ]


def _index_of(vectors: NDArray[np.float16], is_exact: bool) -> Any:
    """An inverted file compares a vector only with those in the few clusters that are nearest to it."""
    count, dimensions = vectors.shape
    lists = round(4 * math.sqrt(count))
    index: Any = faiss.index_factory(
        dimensions, "Flat" if is_exact else f"IVF{lists},SQfp16", faiss.METRIC_INNER_PRODUCT
    )
    if not is_exact:
        index.nprobe, index.cp.niter, index.cp.min_points_per_centroid = _PROBES, 5, 1
        index.train(vectors[:: max(1, count // (lists * _TRAINING_ROWS_A_LIST))].astype(np.float32))
    for start in range(0, count, 1 << 14):
        index.add(vectors[start : start + (1 << 14)].astype(np.float32))
    return index


def _vectors_of(table: Snapshot, ids: pa.ChunkedArray) -> NDArray[np.float16]:
    """In the order of `ids`."""
    vectors = np.empty((len(ids), table.footer["dimensions"]), np.float16)
    positions = {key: number for number, key in enumerate(ids.to_pylist())}

    def place(rows: pa.Table, matrix: Vectors) -> None:
        places = np.array([positions.get(key, -1) for key in rows["item_id"].to_pylist()], np.int64)
        vectors[places[places >= 0]] = matrix[places >= 0]

    list(map_vectors(table, ["item_id"], place))
    return vectors

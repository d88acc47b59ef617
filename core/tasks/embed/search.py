"""`mmtool.core.search`. It is exact: the query is compared with every vector."""

import gc
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from mmtool.core.errors import require
from mmtool.core.flags.declaration import several
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable
from mmtool.core.table.places import Places
from mmtool.core.table.query import SelectedRows
from mmtool.core.table.snapshot import Snapshot, snapshot
from mmtool.core.tasks.caption.selection import item_order, selected_rows
from mmtool.core.tasks.embed.matches import Match, MatchReport
from mmtool.core.tasks.embed.queries import Queries
from mmtool.core.tasks.embed.vectors import check_embeddings, similarities

_WIDENING = 16


def search(
    table: AnyPath,
    text: str | None = None,
    *,
    image: AnyPath | None = None,
    top: int = 10,
    where: str | None = None,
    join: AnyPath | Iterable[AnyPath] = (),
    match: str | None = None,
    report: AnyPath | None = None,
    trust_remote_code: bool = False,
) -> list[Match]:
    """The images that are most like the text or the image, best first. Keywords are the flags of `mmtool search`."""
    require((text is None) != (image is None), "Give either some words to search for, or --image FILE.")
    require(top >= 1, "--top must be at least 1.")
    page = None if report is None else MatchReport(report, overwrite=False)
    with snapshot(table) as stored:
        check_embeddings(stored, "search")
        with selected_rows(stored, where, join=several(join), match=match) as rows:
            queries = Queries(stored.footer, trust_remote_code)
            query = queries.of_text(text or "") if image is None else queries.of_image(image)
            del queries
            gc.collect()  # a large table needs the model's memory
            matches = best_matches(stored, rows, similarities(stored, ["item_id"], query), top)
        if page:
            page.write_all(printable(f"Like {image or text}"), stored, ((found, "") for found in matches))
    return matches


def best_matches(table: Snapshot, rows: SelectedRows, scored: pa.Table, top: int) -> list[Match]:
    """Only the best candidates are looked up among the selected rows, and more of them if too few are there."""
    places, candidates = Places(table.folder), top
    image = item_order(table)
    while True:
        candidates *= _WIDENING
        best = pc.top_k_unstable(scored["similarity"], candidates) if len(scored) > candidates else None
        rows.put("scored", (scored if best is None else scored.take(best)).rename_columns(["item_id", "mmtool_cosine"]))
        found = rows.all(
            f"SELECT DISTINCT ON ({image}) * FROM t JOIN scored USING (item_id) "
            f"ORDER BY mmtool_cosine DESC, {image} LIMIT {int(top)}"
        )
        if len(found) == top or best is None:
            return [Match.of(row, row.pop("mmtool_cosine"), table, places) for row in found]

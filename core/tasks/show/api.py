"""`mmtool.core.show` and `mmtool.core.selected_paths`."""

import os
from collections.abc import Iterator
from typing import Any

from mmtool.core.errors import require
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url
from mmtool.core.table.places import Places, stretch_path
from mmtool.core.table.query import selected
from mmtool.core.table.snapshot import kind_of, snapshot
from mmtool.core.tasks.show.overview import Overview

_SCALES = "scales.parquet"


def show(table: AnyPath, *, where: str | None = None) -> dict[str, Any]:
    """What `mmtool show --json` prints, for any table of mmtool's. `where` is a DuckDB expression."""
    with snapshot(_table_at(table)) as stored, selected(stored, where) as rows:
        settings = {name: value for name, value in stored.footer.items() if name != "table"}
        head = {"table": os.fspath(stored.output.shown), "kind": kind_of(stored.footer), "where": where}
        return head | {"unfinished": stored.is_unfinished, "settings": settings, **Overview(stored, rows).all()}


def selected_paths(table: AnyPath, *, where: str | None = None) -> Iterator[str]:
    """The distinct paths, sorted, relative to the current folder.

    If only some of a video's clips are selected, each is listed with its time range.
    """
    with snapshot(_table_at(table)) as stored, selected(stored, where) as rows:
        require("item_stamp" in stored.schema.names, f"A table of {kind_of(stored.footer)} has no paths.")
        places = Places(stored.folder)
        stretch = "NULL AS start, NULL AS stop"
        if stored.footer.get("clip_seconds"):
            is_partial = "path IN (SELECT path FROM whole ANTI JOIN t USING (item_id))"
            stretch = f'CASE WHEN {is_partial} THEN start END AS start, CASE WHEN {is_partial} THEN "end" END AS stop'
        last, origin = None, "';' || split_part(item_stamp, ';', 2)"
        for row in rows.stream(f"SELECT DISTINCT path, {origin} AS stamp, {stretch} FROM t ORDER BY ALL"):
            path = places.from_here(row["path"], row["stamp"])
            if (path := path if row["start"] is None else stretch_path(path, row["start"], row["stop"])) != last:
                yield (last := path)


def _table_at(name: AnyPath) -> AnyPath:
    """The table to open. For a calibration's folder, that is its scales table."""
    scales = os.path.join(os.path.expanduser(name), _SCALES)
    return scales if not is_url(name) and fs.is_file(scales) else name

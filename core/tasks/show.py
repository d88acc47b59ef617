"""`mmtool.core.show` and `mmtool.core.selected_paths`, and the queries behind them."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import pyarrow as pa

from mmtool.core.errors import require
from mmtool.core.flags.declaration import several
from mmtool.core.sources.stored import piece_columns
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url
from mmtool.core.table.places import Places
from mmtool.core.table.query import SelectedRows, quoted, selected
from mmtool.core.table.snapshot import Snapshot, kind_of, own_column, snapshot
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.selection import CURATED_KINDS, selected_rows, used_piece_columns

_SCALES = "scales.parquet"

_TOP, _WORST = 10, 5
_OPENING_WORDS = 3
_MAX_SHAPES = 50_000
_PARTICULARS = r"\S*\w\.[A-Za-z]\w{1,7}\b|\b\d+[,.]\d[\d,.]*|\b\d{4,}\b|\b\d{1,2}\b|0x[0-9a-f]+"
"""File names and numbers, other than HTTP's statuses. Errors that differ only in these have one cause."""
_SPREAD = (
    "struct_pack(min := min({0}), median := median({0}), mean := avg({0}), p95 := quantile_disc({0}, 0.95), "
    "max := max({0}))"
)


def show(
    table: AnyPath, *, where: str | None = None, join: AnyPath | Iterable[AnyPath] = (), match: str | None = None
) -> dict[str, Any]:
    """What `mmtool show --json` prints, for any table of mmtool's. `where` is a DuckDB expression."""
    with snapshot(_table_at(table)) as stored, _selected(stored, where, several(join), match) as rows:
        settings = {name: value for name, value in stored.footer.items() if name != "table"}
        head = {"table": os.fspath(stored.output.shown), "kind": kind_of(stored.footer), "where": where}
        return head | {"unfinished": stored.is_unfinished, "settings": settings, **Overview(stored, rows).all()}


def selected_paths(
    table: AnyPath, *, where: str | None = None, join: AnyPath | Iterable[AnyPath] = (), match: str | None = None
) -> Iterator[str]:
    """The distinct paths, sorted, relative to the current folder.

    If only some of a file's clips or pages are selected, each is listed with its time range or its number.
    """
    with snapshot(_table_at(table)) as stored, _selected(stored, where, several(join), match) as rows:
        require("item_stamp" in stored.schema.names, f"A table of {kind_of(stored.footer)} has no paths.")
        places = Places(stored.folder)
        pieces = piece_columns(stored) if kind_of(stored.footer) in CURATED_KINDS else None
        is_partial = "path IN (SELECT path FROM whole ANTI JOIN t USING (item_id))"
        chosen = "".join(
            f", if({is_partial}, {name}, NULL) AS {name}" for name in map(quoted, pieces.all if pieces else ())
        )
        last, origin = None, "';' || split_part(item_stamp, ';', 2)"
        for row in rows.stream(f"SELECT DISTINCT path, {origin} AS stamp{chosen} FROM t ORDER BY ALL"):
            path, piece = places.from_here(row["path"], row["stamp"]), pieces and pieces.piece(row)
            if (path := piece.path_in(path) if piece else path) != last:
                yield (last := path)


def _selected(
    table: Snapshot, where: str | None, join: Sequence[AnyPath], match: str | None
) -> AbstractContextManager[SelectedRows]:
    if (kind := kind_of(table.footer)) in CURATED_KINDS:
        return selected_rows(table, where, join=join, match=match)
    require(not (join or match), f"--join and --match are for captions and embeddings, and this table holds {kind}.")
    return selected(table, where)


def _table_at(name: AnyPath) -> AnyPath:
    """The table to open. For a calibration's folder, that is its scales table."""
    scales = os.path.join(os.path.expanduser(name), _SCALES)
    return scales if not is_url(name) and fs.is_file(scales) else name


_LARGEST = "list_max(list_transform({}, lambda value: abs(value)))"
_SORTED_BY = {
    "segments": {"iou": "iou", "warnings": "-len(warnings)", "nodata_pixels": "-nodata_pixels"},
    "zones": {"seen_share": "seen_share"},
    "scales": {"k_scale": "-" + _LARGEST.format("k_scale"), "v_scale": "-" + _LARGEST.format("v_scale")},
    "stats": {"absmax": "-" + _LARGEST.format("absmax")},
    "profile": {"items_per_second": "items_per_second"},
}
"""For each kind of table, SQL expressions that rank its rows. The worst row has the lowest value."""
_NAMES = {
    "zones": ["path", "zone_index"],
    "scales": ["layer"],
    "stats": ["layer", "tensor", "head"],
    "profile": ["batch_size"],
}


class Overview:
    def __init__(self, table: Snapshot, rows: SelectedRows) -> None:
        self._table, self._rows = table, rows
        self._kind, self._columns = kind_of(table.footer), set(table.schema.names)
        self._has_choices = bool(table.footer.get("choices"))

    def all(self) -> dict[str, Any]:
        overview: dict[str, Any] = {"counts": self._counts(), "errors": self._errors(), "lengths": {}, "openings": []}
        overview |= {"curated": self._curated()} if self._kind in CURATED_KINDS else {}
        if self._kind == "captions":
            overview |= self._captions()
        elif "classes" in self._columns or self._kind == "polygons":
            overview |= {"classes": self._classes(), "overlapping": self._may_overlap()}
        elif self._kind == "features":
            overview["lengths"] = self._spreads({"positions": "shape[1]"})
        numeric = [
            field.name
            for field in self._table.schema
            if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        ]
        columns = {name: quoted(name) for name in numeric if name not in overview["lengths"]}
        return overview | {"columns": self._spreads(columns), "worst": self._worst()}

    def _counts(self) -> dict[str, int]:
        if "item_id" not in self._columns:
            return self._rows.all("SELECT count(*) AS rows FROM t")[0]
        return self._rows.all(
            "SELECT count(*) AS rows, count(DISTINCT item_id) AS items, count(*) - count(error) AS succeeded, "
            "count(error) AS failed FROM t"
        )[0]

    def _errors(self) -> list[Row]:
        if "error" not in self._columns:
            return []
        return self._rows.all(
            f"SELECT regexp_replace(error, '{_PARTICULARS}', '...', 'g') AS cause, count(*) AS rows, "
            "min(path) AS path, arg_min(error, path) AS example FROM t WHERE error IS NOT NULL "
            f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {2 * _TOP}"
        )

    def _captions(self) -> dict[str, Any]:
        words = {"words": r"len(regexp_extract_all(caption, '\S+'))", "characters": "length(caption)"}
        summary: dict[str, Any] = {
            "finish": self._tally("finish"),
            "prompts": self._tally("prompt"),
            "redone": self._redone(),
        }
        if self._has_choices:
            return summary | {"labels": self._labels()}
        opening = rf"regexp_replace(regexp_extract(caption, '^\S+(\s+\S+){{0,{_OPENING_WORDS - 1}}}'), '\s+', ' ', 'g')"
        openings = [{"opening": text, "rows": rows} for text, rows in self._tally(opening).items()]
        return summary | {"lengths": self._spreads({"tokens": "tokens", **words}), "openings": openings}

    def _curated(self) -> Row:
        """Rows of the whole table, selected or not."""
        model_caption, rejected, gone, _ = map(quoted, Curation.of(self._table).names.values())
        counts = f"count({model_caption}) AS edited, count(nullif({rejected}, false)) AS rejected"
        return self._rows.all(f"SELECT {counts}, count(nullif({gone}, false)) AS gone FROM whole")[0]

    def _labels(self) -> list[Row]:
        """Label counts for each prompt, or over all prompts if they are templates filled in per row."""
        prompts = self._table.footer["prompt"]
        is_fixed = self._rows.one("SELECT count(DISTINCT prompt) FROM t") <= len(prompts)
        return self._rows.all(
            f"SELECT {'prompt' if is_fixed else 'NULL'} AS prompt, caption AS label, count(*) AS rows FROM t "
            f"WHERE error IS NULL GROUP BY 1, 2 ORDER BY 1, 3 DESC, 2 LIMIT {5 * _TOP}"
        )

    def _redone(self) -> list[Row]:
        """How the rows that were redone differ from the table's settings."""
        if not (column := own_column(self._table, "made_with")):
            return []
        footer = self._table.footer
        return [
            {
                "rows": rows,
                "settings": {
                    name: value
                    for name, value in json.loads(text).items()
                    if value != footer.get(name) and (value or name in footer)
                },
            }
            for text, rows in self._tally(quoted(column)).items()
        ]

    def _classes(self) -> list[Row]:
        source = "(SELECT unnest(classes, recursive := true) FROM t)"
        if self._kind == "polygons":
            source = "(SELECT class_name AS name, pixels, area_km2 FROM t WHERE class_name IS NOT NULL)"
        return self._rows.all(
            f"SELECT name, sum(pixels)::BIGINT AS pixels, sum(area_km2) AS area_km2 FROM {source} "
            f"GROUP BY name HAVING sum(pixels) > 0 ORDER BY 2 DESC, 1 LIMIT {2 * _TOP}"
        )

    def _may_overlap(self) -> bool:
        """Whether the sums of `_classes` may count some ground more than once."""
        import shapely

        if self._kind == "polygons" and self._rows.one("SELECT count(DISTINCT path) FROM t") < 2:
            return False
        pixels = "pixels" if self._kind == "polygons" else "list_sum(list_transform(classes, lambda own: own.pixels))"
        rows = self._rows.all(f"SELECT geometry FROM t WHERE {pixels} > 0 AND geometry IS NOT NULL LIMIT {_MAX_SHAPES}")
        if len(rows) == _MAX_SHAPES:
            return True
        shapes = shapely.from_wkb([row["geometry"] for row in rows])
        # Shrink the shapes first: neighbours touch, and their edges differ a little after conversion to degrees.
        cores = shapely.buffer(shapes, -0.001 * shapely.area(shapes) ** 0.5)
        tree = shapely.STRtree(cores)
        return any(len(tree.query(core, "intersects")) > 1 for core in cores)

    def _worst(self) -> dict[str, list[Row]]:
        orders, names = _SORTED_BY.get(self._kind, {}), _NAMES.get(self._kind, ["path"])
        if self._kind == "captions":
            names = ["path", *used_piece_columns(self._table, self._rows, with_end=False), "prompt", "caption"]
            signs = (
                {"probability": "", "coverage": ""}
                if self._has_choices
                else {"repetition": "-", "logprob": "", "tokens": "-"}
            )
            orders = {
                name: sign + quoted(column) for name, sign in signs.items() if (column := own_column(self._table, name))
            }
        elif self._table.footer.get("score"):
            orders, names = {"score": "score"}, ["path", "caption"]
        worst_rows, is_unedited = {}, "true"
        if self._kind == "captions":  # the measures are of the model's words
            is_unedited = f"{quoted(Curation.of(self._table).names['model_caption'])} IS NULL"
        for name, order in orders.items():
            value, is_bad = order.removeprefix("-"), f"{order} < 0" if order[0] == "-" else f"{order} IS NOT NULL"
            worst_rows[name] = self._rows.all(
                f"SELECT {value} AS {quoted(name)}, {', '.join(map(quoted, names))} FROM t WHERE {is_bad} "
                f"AND {is_unedited} "
                f"ORDER BY 1 {'DESC' * (order != value)}, {', '.join(map(quoted, names))} LIMIT {_WORST}"
            )
        return {name: rows for name, rows in worst_rows.items() if rows}

    def _tally(self, value: str) -> dict[str, int]:
        """The commonest values."""
        query = f"SELECT v, count(*) AS n FROM (SELECT {value} AS v FROM t) WHERE v IS NOT NULL GROUP BY v"
        query += f" ORDER BY n DESC, v LIMIT {_TOP}"
        return {row["v"]: row["n"] for row in self._rows.all(query)}

    def _spreads(self, values: dict[str, str]) -> dict[str, Row]:
        if not values:
            return {}
        inner = ", ".join(
            f"CASE WHEN isfinite({value}) THEN {value} END AS v{n}" for n, value in enumerate(values.values())
        )
        (row,) = self._rows.all(
            f"SELECT {', '.join(_SPREAD.format(f'v{n}') for n in range(len(values)))} FROM (SELECT {inner} FROM t)"
        )
        return {name: spread for name, spread in zip(values, row.values(), strict=True) if spread["min"] is not None}

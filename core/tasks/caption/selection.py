"""The rows of a table of captions or embeddings, as the commands that run no loop see them.

They include the edits that sidecars hold, and the columns of joined tables. Gone and rejected rows are left out, unless
`--where` names that column; so are rows that a joined table rejects.

A row of embeddings has an empty prompt, and its scored text as its caption.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import PurePath

import duckdb
import pyarrow as pa

from mmtool.core.errors import UsageError, require
from mmtool.core.media.pieces import PieceColumns
from mmtool.core.sources.stored import piece_columns
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.query import SelectedRows, connected, keep_where, quoted
from mmtool.core.table.snapshot import Snapshot, kind_of, snapshot
from mmtool.core.tasks.caption.columns import text_column
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.sidecar_edits import Edits, sidecar_edits

_EDITS = pa.schema((name, pa.string()) for name in ("item_id", "prompt", "caption", "model_caption", "sidecars_read"))
CURATED_KINDS = ("captions", "embeddings")


def check_kind(table: Snapshot, asker: str) -> None:
    kind = kind_of(table.footer)
    require(kind in CURATED_KINDS, f"{asker} takes captions or embeddings, and {table.output.shown} holds {kind}.")


@contextmanager
def selected_rows(
    table: Snapshot,
    where: str | None,
    *,
    join: Sequence[AnyPath] = (),
    match: str | None = None,
    columns: Sequence[str] = (),
    is_by_image: bool = False,
    with_hidden: bool = False,
    edits: Edits | None = None,
    top: tuple[str, int | str] | None = None,
) -> Iterator[SelectedRows]:
    """`columns` are wanted in `t`, and may be joined ones. `edits` saves looking for those in sidecars.

    With `is_by_image`, the caller takes an image once, however many of its rows are selected. `top` is a column, and
    how many of the rows to keep that are highest in it.
    """
    require(match in (None, "any", "all"), f"--match must be any or all, not {match!r}.")
    require(where or not match, "--match needs --where.")
    with ExitStack() as stack:
        others = {_free_alias(path, table): stack.enter_context(snapshot(path)) for path in join}
        require(len(others) == len(join), "Two tables for --join have one name. Rename one of them.")
        database = stack.enter_context(connected([table, *others.values()], where))
        _curated_view(database, "whole", "stored0", table, sidecar_edits(table) if edits is None else edits)
        hidden = [name for name in Curation.of(table).marks if not (with_hidden or _mentions(where, name))]
        shown = [f"NOT own.{quoted(name)}" for name in hidden]
        sources, fields, several = "whole own", "own.*", []
        for number, (alias, other) in enumerate(others.items(), 1):
            keys = _joinable_view(database, number, other, table)
            same = same_piece(table, "own", piece_columns(other), f"other{number}")
            sources += (
                f" LEFT JOIN (SELECT DISTINCT sha256 AS mmtool_sha256, mmtool_path FROM other{number}) twin{number}"
                f" ON (own.sha256 = twin{number}.mmtool_sha256 AND own.path = twin{number}.mmtool_path)"
                f" LEFT JOIN other{number} ON {same}"
                f" AND other{number}.mmtool_path = coalesce(twin{number}.mmtool_path, '')"
            )
            rejected = Curation.of(other).marks.rejected
            if not (with_hidden or rejected in (where or "").lower()):
                shown.append(f"other{number}.{quoted(rejected)} IS NOT true")
            fields += f", other{number} AS {quoted(alias)}"
            several += [alias] if _mentions(where, alias) and _has_several(database, f"other{number}", keys) else []
        database.execute(f"CREATE VIEW joined AS SELECT {fields} FROM {sources} WHERE {' AND '.join(shown) or 'true'}")
        image = ["sha256", item_order(table)]
        if is_by_image and where and not _mentions(where, "prompt") and _has_several(database, "whole", image):
            several.append(str(table.output.shown))
        require(
            match or not several,
            f"An image has several answers in {''.join(several[:1])}. Add --match all if --where must hold for "
            "every one, or --match any if one will do.",
        )
        _select(database, where, image if match == "all" else None)
        _one_row_each(database, table, others, [*columns, *(top[:1] if top else ())])
        database.execute(f"CREATE VIEW t AS FROM single {_highest(database, *top) if top else ''}")
        yield SelectedRows(database)


def item_order(table: Snapshot) -> str:
    """The SQL columns that tell images apart, and put a file's clips or pages in order."""
    return ", ".join(["path", *map(quoted, piece_columns(table).keys)])


def used_piece_columns(table: Snapshot, rows: SelectedRows, *, with_end: bool = True) -> list[str]:
    """Without the page's, if no row has one."""
    pieces = piece_columns(table)
    has_pages = rows.one(f"SELECT count({quoted(pieces.page)}) FROM whole")
    return [name for name in (pieces.all if with_end else pieces.keys) if has_pages or name != pieces.page]


def same_piece(table: Snapshot, view: str, other: PieceColumns, other_view: str) -> str:
    """The condition that two rows are about one image. A row for a whole file is about its first page."""
    pages = (
        f"coalesce({name}.{quoted(own.page)}, 1)" for name, own in ((view, piece_columns(table)), (other_view, other))
    )
    keys = ("sha256", *["start"] * other.has_clips)
    return " AND ".join([" = ".join(pages), *(f"{view}.{key} IS NOT DISTINCT FROM {other_view}.{key}" for key in keys)])


def alias_of(path: AnyPath) -> str:
    """The name of a joined table's columns, which are a struct in the view `joined`."""
    return PurePath(path).name.removesuffix(".parquet")


def _free_alias(path: AnyPath, table: Snapshot) -> str:
    alias = alias_of(path)
    is_free = alias.casefold() not in map(str.casefold, table.schema.names)
    require(is_free, f"--join would give {path} the name {alias!r}, which is a column's. Rename that table.")
    return alias


def _mentions(where: str | None, name: str) -> bool:
    without_strings = re.sub(r"'[^']*'", "", where or "")
    return re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", without_strings, re.IGNORECASE) is not None


def _curated_view(database: duckdb.DuckDBPyConnection, name: str, stored: str, table: Snapshot, edits: Edits) -> None:
    """A table from before these columns gains them, and its marks are false where they are null."""
    curation = Curation.of(table)
    rows = [{"item_id": key, "prompt": prompt, **vars(curated)} for (key, prompt), curated in edits.items()]
    database.from_arrow(pa.Table.from_pylist(rows, _EDITS)).to_table(f"{name}_edits")
    absent = "".join(
        f", NULL::{'BOOLEAN' if kind == pa.bool_() else 'VARCHAR'} AS {quoted(column)}"
        for column, kind in curation.types.items()
        if column not in table.schema.names
    )
    if (page := piece_columns(table).page) not in table.schema.names:
        absent += f", NULL::INTEGER AS {quoted(page)}"
    if kind_of(table.footer) == "embeddings":
        absent += f", '' AS prompt, {quoted(text) if (text := text_column(table)) else 'NULL'}::VARCHAR AS caption"
    columns = {field: quoted(curation.names.get(field, field)) for field in _EDITS.names[2:]}
    replaced = [f"if(e.item_id IS NULL, s.{column}, e.{field}) AS {column}" for field, column in columns.items()]
    replaced += [f"coalesce(s.{column}, false) AS {column}" for column in map(quoted, curation.marks)]
    database.execute(
        f"CREATE VIEW {name} AS SELECT s.* REPLACE ({', '.join(replaced)}) FROM (SELECT *{absent} FROM {stored}) s "
        f"LEFT JOIN {name}_edits e ON s.item_id = e.item_id AND s.prompt = e.prompt"
    )


def _joinable_view(database: duckdb.DuckDBPyConnection, number: int, other: Snapshot, table: Snapshot) -> list[str]:
    """A view with each answer once for each `mmtool_path`. Returns the columns that identify the image.

    An empty path stands for any other: its rows come from whichever copy of the image is the best to go by.
    """
    check_kind(other, "--join")
    has_clips = bool(other.footer.get("clip_seconds"))
    is_alike = not has_clips or other.footer["clip_seconds"] == table.footer.get("clip_seconds")
    require(is_alike, f"{other.output.shown} has other clips than this table, so --join cannot match them.")
    keys, names = ["sha256", *map(quoted, piece_columns(other).keys)], Curation.of(other).names
    _curated_view(database, f"curated{number}", f"stored{number}", other, sidecar_edits(other))
    question = "caption" if kind_of(other.footer) == "embeddings" else "prompt"  # an image may have several texts
    views = (
        f"(SELECT DISTINCT ON ({', '.join(keys)}, prompt, mmtool_path) * "
        f"FROM (SELECT * REPLACE ({question} AS prompt), {path} AS mmtool_path FROM curated{number}) "
        f"WHERE sha256 IS NOT NULL ORDER BY {quoted(names['gone'])}, {quoted(names['rejected'])}, "
        f"{quoted(names['model_caption'])} IS NULL, path)"
        for path in ("path", "''")
    )
    database.execute(f"CREATE VIEW other{number} AS {' UNION ALL '.join(views)}")
    return keys


def _has_several(database: duckdb.DuckDBPyConnection, view: str, keys: list[str]) -> bool:
    query = f"SELECT 1 FROM {view} GROUP BY {', '.join(keys)} HAVING count(DISTINCT prompt) > 1 LIMIT 1"
    return bool(database.execute(query).fetchall())


def _select(database: duckdb.DuckDBPyConnection, where: str | None, for_all_of: list[str] | None) -> None:
    """`for_all_of` are the columns of a group, whose rows are selected only together."""
    if where is None or for_all_of is None:
        return keep_where(database.sql("FROM joined"), where, "chosen")
    holds = duckdb.SQLExpression(where).alias("mmtool_holds")
    database.sql("FROM joined").project(duckdb.StarExpression(), holds).to_table("judged")
    database.execute(
        "CREATE VIEW chosen AS SELECT * EXCLUDE (mmtool_holds) FROM judged "
        f"QUALIFY bool_and(coalesce(mmtool_holds, false)) OVER (PARTITION BY {', '.join(for_all_of)})"
    )
    return None


def _one_row_each(
    database: duckdb.DuckDBPyConnection, table: Snapshot, others: dict[str, Snapshot], columns: Sequence[str]
) -> None:
    """A join may have repeated a row. `single` has it once, with the joined `columns` under their dotted names."""
    known = {
        f"{alias}.{column}": f"{quoted(alias)}.{quoted(column)}"
        for alias, other in others.items()
        for column in other.schema.names
    }
    wanted = {name: known.get(name) for name in columns if name not in table.schema.names}
    for name, value in wanted.items():
        if value is None:
            raise UsageError(f"The table has no column {name!r}. It has: {', '.join([*table.schema.names, *known])}.")
        query = f"SELECT 1 FROM chosen GROUP BY item_id, prompt HAVING count(DISTINCT {value}) > 1 LIMIT 1"
        require(
            not database.execute(query).fetchall(),
            f"An image has several values of {name}. Choose one question with --match any and --where, "
            f"as in \"{name.partition('.')[0]}.prompt LIKE '%word%'\".",
        )
    fields = "*" + f" EXCLUDE ({', '.join(map(quoted, others))})" * bool(others)
    fields += "".join(f", {value} AS {quoted(name)}" for name, value in wanted.items())
    database.execute(
        f"CREATE VIEW single AS SELECT {'DISTINCT ON (item_id, prompt)' * bool(others)} {fields} FROM chosen"
    )


def _highest(database: duckdb.DuckDBPyConnection, column: str, amount: int | str) -> str:
    """The clauses that keep a number of rows, or a percentage of those that have a value."""
    given = re.fullmatch(r"([1-9]\d*)|(\d+(?:\.\d+)?)%", str(amount))
    if not given or not 0 < float(given[2] or 1) <= 100:
        raise UsageError(f"--top takes a number of rows, or a share such as 30%, not {amount!r}.")
    values = database.sql(f"SELECT {quoted(column)} FROM single").limit(0).to_arrow_table().schema[0].type
    require(not pa.types.is_string(values), f"--by takes a column of numbers, and {column} holds text.")
    known = f"WHERE isfinite({quoted(column)})"
    ((total,),) = database.execute(f"SELECT count(*) FROM single {known}").fetchall()
    count = int(given[1] or math.ceil(total * Fraction(given[2]) / 100))
    return f"{known} ORDER BY {quoted(column)} DESC, path, item_id, prompt LIMIT {count}"

"""`mmtool show`."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from mmtool.cli.console import count, plain, print_json, print_paths
from mmtool.cli.options import Debug, Join, Match, NullEnded, Paths, TableName, Where, option
from mmtool.cli.session import command
from mmtool.core.errors import require
from mmtool.core.storage.names import printable

EXAMPLES = """Examples:

`mmtool show captions.parquet`

`mmtool show captions.parquet --where "caption ILIKE '%watermark%'" --paths | mmtool edit captions.parquet - --reject`
"""
_LONGEST_TEXT = 160
_INTERNAL = ("format_version", "command", "dealing")


def show(
    table: TableName,
    where: Where = None,
    as_json: Annotated[bool, option("--json", group="Common", help="Print one JSON object.")] = False,
    paths: Paths = False,
    null: NullEnded = False,
    join: Join = None,
    match: Match = None,
    debug: Debug = False,
) -> None:
    """Say what a table holds, and find its worst rows. It needs no model."""
    with command(quiet=False, debug=debug, resumable=False):
        from mmtool import core

        require(not (paths and as_json), "Choose --paths or --json.")
        require(paths or not null, "-0 applies to --paths.")
        if paths:
            print_paths(core.selected_paths(table, where=where, join=join or (), match=match), null)
        elif as_json:
            print_json(core.show(table, where=where, join=join or (), match=match))
        else:
            _print_overview(core.show(table, where=where, join=join or (), match=match))


def _print_overview(overview: Mapping[str, Any]) -> None:
    out, counts = Console(highlight=False, markup=False, emoji=False), overview["counts"]
    out.width = out.width if out.is_terminal else 120
    totals = [count(counts["rows"], "row")]
    totals += [count(counts["items"], "item"), f"{counts['failed']:,} failed"] if "items" in counts else []
    where = f" where {overview['where']}" if overview["where"] else ""
    out.print(
        Text(plain(printable(f"{overview['table']}: {overview['kind']}{where}. {', '.join(totals)}.")), "bold"),
        soft_wrap=True,
    )
    if curated := [f"{rows:,} {state}" for state, rows in overview.get("curated", {}).items() if rows]:
        out.print(f"Of all rows: {', '.join(curated)}. To see hidden ones, add --where rejected or --where gone.")
    if overview["unfinished"]:
        out.print("Its run is still going, or was killed. Its rows so far are included.")
    settings = [
        [name, value]
        for name, value in overview["settings"].items()
        if name not in _INTERNAL and value is not False and value not in (None, {})
    ]
    spreads = [[name, *stats.values()] for name, stats in (overview["lengths"] | overview["columns"]).items()]
    classes = "Classes" + " (rows overlap, and ground counts once for each)" * overview.get("overlapping", False)
    sections: dict[str, tuple[Sequence[str], Sequence[Sequence[Any]]]] = {
        "Settings": ((), settings),
        "Redone with": (
            (),
            [[entry["rows"], entry["settings"] or "the same settings"] for entry in overview.get("redone", ())],
        ),
        "Errors by cause": ((), [[entry["rows"], entry["example"], entry["path"]] for entry in overview["errors"]]),
        "Finish": ((), _shares(overview.get("finish", {}), counts["rows"])),
        "Labels": ((), [[entry["rows"], entry["label"], entry["prompt"]] for entry in overview.get("labels", ())]),
        classes: (("name", "pixels", "km2"), [list(entry.values()) for entry in overview.get("classes", ())]),
        "Lengths and numbers": (("", "min", "median", "mean", "95%", "max"), spreads),
        "Commonest openings": (
            (),
            _shares({entry["opening"]: entry["rows"] for entry in overview["openings"]}, counts["rows"]),
        ),
    }
    for name, rows in overview["worst"].items():
        shown = [column for column in rows[0] if column != "prompt" or len(overview["prompts"]) > 1]
        sections["Longest" if name == "tokens" else f"Worst by {name}"] = (
            (),
            [[row[column] for column in shown] for row in rows],
        )
    for title, (header, rows) in sections.items():
        if rows:
            out.print(Text(f"\n{title}", "bold"))
            out.print(Padding.indent(_table(header, rows), 2))


def _shares(tally: Mapping[str, int], total: int) -> list[list[Any]]:
    return [[rows, f"{rows / total:4.0%}", text] for text, rows in tally.items()]


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    table = Table(box=None, pad_edge=False, show_header=bool(header), header_style="dim")
    for number, cells in enumerate(zip(*rows, strict=True)):
        is_numeric = all(isinstance(cell, int | float | None) for cell in cells)
        table.add_column(
            header[number] if header else "",
            justify="right" if is_numeric else "left",
            overflow="fold",
            no_wrap=is_numeric,
        )
    for row in rows:
        table.add_row(*(Text(_text(cell)) for cell in row))
    return table


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    if type(value) is int:
        return f"{value:,}"
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = " ".join(text.split("\n"))
    return plain(text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "...")

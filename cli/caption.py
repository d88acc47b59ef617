"""`mmtool caption`."""

import sys
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from mmtool.cli.console import console, count, plain, print_json, say
from mmtool.cli.options import Debug, Output, Quiet, with_flags
from mmtool.cli.progress import exit_if_errors, note_following, note_sidecars, progress, summarise
from mmtool.cli.session import command
from mmtool.core.flags.caption import CaptionFlags
from mmtool.core.media.doctags import without_doctags
from mmtool.core.run.summary import Tally

EXAMPLES = """Examples:

`mmtool caption photos/ -o captions.parquet`

`find . -name '*.jpg' -print0 | mmtool caption - -0 -o - | jq -r .caption`

`mmtool caption photos/ -p 'Is there a person?' --choices yes,no -o people.parquet`
"""
SHOWN_CAPTIONS = 5


@with_flags(CaptionFlags)
def caption(
    keywords: dict[str, Any],
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs, datasets, or - for stdin.")
    ],
    output: Output = "captions.parquet",
    *,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Caption images and videos with a vision-language model. Run it again to finish a job, or to bring it up to date.

    A setting that you leave out is taken from the existing table. Give filters, --sidecar and --server each time.
    """
    flags = CaptionFlags.from_keywords(keywords)
    streams, redo, unit = output == "-", flags.redo, "item" if flags.clip_seconds else "image"
    first_rows: list[dict[str, Any]] = []

    def remember(row: dict[str, Any]) -> None:
        if (
            len(first_rows) < SHOWN_CAPTIONS
            and row["error"] is None
            and row["caption"]
            and (not redo or row.get("made_with"))
        ):
            first_rows.append(row)

    with command(quiet=quiet, debug=debug, resumable=not streams):
        from mmtool import core

        with progress(unit, quiet=quiet or (streams and sys.stdout.isatty())) as on_progress:
            on_row = print_json if streams else remember
            summary = core.caption(
                sources, None if streams else output, **keywords, on_row=on_row, on_progress=on_progress
            )
        if not quiet:
            _show(first_rows)
            summarise(summary, "Captioned", unit, output)
            note_following(summary, unit)
            if full := summary.counts[Tally.CUT_BY_CONTEXT]:
                say(f"{count(full, 'caption')} filled the model's context. Use a shorter prompt, or smaller images.")
            if cut := summary.counts[Tally.CUT] - full:
                remedy = "" if flags.whole_sentences else ", or trim them with --whole-sentences"
                remedy += "" if streams else "; add --redo to change stored rows"
                say(f"{count(cut, 'caption')} reached the token limit. Raise --max-new-tokens{remedy}.")
            if loops := summary.counts[Tally.LOOPS]:
                say(f"Ended {count(loops, 'caption')} that had begun to loop, and cut the repeats.")
            if redo and summary.processed and not flags.sidecar:
                say("Any sidecars and other exports still have the old captions. `mmtool export` renews them.")
        note_sidecars(summary.counts, quiet, "Join the lines with `mmtool export --single-line`.")
        exit_if_errors(summary, unit, keeps_old_rows=redo)


def _show(rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    is_label, has_clips = {"probability", "coverage"} <= rows[0].keys(), isinstance(rows[0].get("start"), float)
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(style="cyan", overflow="fold", max_width=40)
    table.add_column(overflow="fold")
    names_prompts = len({row["item_id"] for row in rows}) < len(rows)
    for row in sorted(rows, key=lambda row: str(row["path"])):
        text = " ".join(without_doctags(row["caption"]).split())
        text += f" ({row['probability']:.0%})" if is_label and row.get("probability") is not None else ""
        text = f"{row['prompt']} {text}" if is_label or names_prompts else text
        start = f" at {row['start']:g} s" if has_clips and row["start"] is not None else ""
        start += f", page {row['page']}" if row.get("page") and "mmtool_page" not in row else ""
        table.add_row(Text(plain(row["path"] + start)), Text(plain(text if len(text) <= 240 else text[:237] + "...")))
    console.print(table)

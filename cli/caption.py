"""`mmtool caption`."""

import sys
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from mmtool.cli import options as shared
from mmtool.cli.console import console, count, plain, print_json, say
from mmtool.cli.options import flag
from mmtool.cli.outcome import exit_if_errors, note_sidecars, summarise
from mmtool.cli.progress import progress
from mmtool.cli.session import command
from mmtool.core.registry.defaults import (
    DEFAULT_CAPTION_MODEL,
    DEFAULT_FRAMES,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_SERVER_TIMEOUT,
)
from mmtool.core.run.summary import Tally

EXAMPLES = """Examples:

`mmtool caption photos/ -o captions.parquet`

`find . -name '*.jpg' -print0 | mmtool caption - -0 -o - | jq -r .caption`

`mmtool caption photos/ -p 'Is there a person?' --choices yes,no -o people.parquet`
"""
SHOWN_CAPTIONS = 5


def caption(
    context: typer.Context,
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs, datasets, or - for stdin.")
    ],
    output: shared.Output = "captions.parquet",
    model: shared.Model = DEFAULT_CAPTION_MODEL,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    prompt: shared.Prompt = None,
    system: shared.System = None,
    max_new_tokens: shared.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    think: shared.Think = False,
    detail: shared.Detail = "low",
    max_pixels: shared.MaxPixels = None,
    temperature: shared.Temperature = 0.0,
    top_p: shared.TopP = 1.0,
    seed: shared.Seed = 0,
    repetition_penalty: shared.RepetitionPenalty = None,
    whole_sentences: shared.WholeSentences = False,
    stop_on_loop: shared.StopOnLoop = None,
    choices: shared.Choices = None,
    schema: shared.Schema = None,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    min_size: shared.MinSize = None,
    exif: shared.Exif = False,
    clip_seconds: shared.ClipSeconds = None,
    frames: shared.Frames = DEFAULT_FRAMES,
    pad: shared.Pad = False,
    split: shared.Split = None,
    subset: shared.Subset = None,
    image_column: shared.ImageColumn = None,
    keep: shared.Keep = None,
    fetch_urls: shared.FetchUrls = False,
    allow_private_urls: shared.AllowPrivateUrls = False,
    save_features: Annotated[
        str | None,
        flag("--save-features", panel="Output", metavar="PATH", help="Store image features, to use as a source."),
    ] = None,
    sidecar: Annotated[
        str | None, flag("--sidecar", panel="Output", metavar=".txt", help="Also write each caption beside its image.")
    ] = None,
    prefix: shared.Prefix = None,
    suffix: shared.Suffix = None,
    overwrite_sidecars: Annotated[
        bool, flag("--overwrite-sidecars", panel="Output", help="Replace sidecars that you wrote or edited, too.")
    ] = False,
    report: Annotated[
        str | None,
        flag("--report", panel="Output", metavar="FILE", help="Write an HTML page of thumbnails and captions."),
    ] = None,
    kv_cache: shared.KvCache = None,
    server: Annotated[
        str | None, flag("--server", panel="Scale", metavar="URL", help="Send the work to an OpenAI-compatible server.")
    ] = None,
    server_timeout: Annotated[
        float, flag("--server-timeout", panel="Scale", metavar="SECONDS", help="The longest wait for one answer.")
    ] = DEFAULT_SERVER_TIMEOUT,
    server_option: Annotated[
        list[str] | None,
        flag("--server-option", panel="Scale", metavar="KEY=JSON", help="Add a field to each request."),
    ] = None,
    shard: shared.Shard = None,
    ray: shared.Ray = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    batch_size: shared.BatchSize = "auto",
    memory: shared.Memory = None,
    null: shared.Null = False,
    limit: shared.Limit = None,
    overwrite: shared.Overwrite = False,
    redo: Annotated[
        bool, flag("--redo", panel="Output", help="Replace these items' rows. Settings not given are the table's.")
    ] = False,
    where: Annotated[
        str | None, flag("--where", panel="Output", metavar="SQL", help="With --redo: only these of their rows.")
    ] = None,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Caption images and videos with a vision-language model. Run it again to finish an interrupted job."""
    streams, unit = output == "-", "item" if clip_seconds else "image"
    first_rows: list[dict[str, Any]] = []

    def remember(row: dict[str, Any]) -> None:
        if len(first_rows) < SHOWN_CAPTIONS and row["error"] is None and (not redo or row.get("made_with")):
            first_rows.append(row)

    with command(quiet=quiet, debug=debug, resumable=not streams):
        from mmtool import core

        with progress(unit, quiet=quiet or (streams and sys.stdout.isatty())) as on_progress:
            flags = shared.typed_flags(context, "sources", "output")
            on_row = print_json if streams else remember
            summary = core.caption(
                sources, None if streams else output, **flags, on_row=on_row, on_progress=on_progress
            )
        if not quiet:
            _show(first_rows, bool(choices), bool(clip_seconds))
            summarise(summary, "Captioned", unit, output)
            if full := summary.counts[Tally.CUT_BY_CONTEXT]:
                say(f"{count(full, 'caption')} filled the model's context. Use a shorter prompt, or smaller images.")
            if cut := summary.counts[Tally.CUT] - full:
                redo_note = "" if streams else " with --redo"
                remedy = "" if whole_sentences else ", or trim them with --whole-sentences"
                say(f"{count(cut, 'caption')} reached the token limit. Raise --max-new-tokens{redo_note}{remedy}.")
            if loops := summary.counts[Tally.LOOPS]:
                say(f"Ended {count(loops, 'caption')} that had begun to loop, and cut the repeats.")
            if redo and summary.processed and not sidecar:
                say("Any sidecars and other exports still have the old captions. `mmtool export` renews them.")
        note_sidecars(summary.counts, quiet, "Join the lines with `mmtool export --single-line`.")
        exit_if_errors(summary, unit, keeps_old_rows=redo)


def _show(rows: list[dict[str, Any]], is_label: bool, has_clips: bool) -> None:
    if not rows:
        return
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(style="cyan", overflow="fold", max_width=40)
    table.add_column(overflow="fold")
    names_prompts = len({row["item_id"] for row in rows}) < len(rows)
    for row in sorted(rows, key=lambda row: str(row["path"])):
        text = " ".join(row["caption"].split())
        text += f" ({row['probability']:.0%})" if is_label and row.get("probability") is not None else ""
        text = f"{row['prompt']} {text}" if is_label or names_prompts else text
        start = f" at {row['start']:g} s" if has_clips and row["start"] is not None else ""
        table.add_row(Text(plain(row["path"] + start)), Text(plain(text if len(text) <= 240 else text[:237] + "...")))
    console.print(table)

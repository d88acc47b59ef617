"""`mmtool export`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from mmtool.cli import options as shared
from mmtool.cli.console import count, plain, say
from mmtool.cli.options import flag
from mmtool.cli.outcome import SHOWN_ERRORS, note_sidecars
from mmtool.cli.progress import step_progress
from mmtool.cli.session import SOME_ERRORS, command

if TYPE_CHECKING:
    from mmtool.core import Exported

EXAMPLES = """Examples:

`mmtool export captions.parquet --sidecar .txt --prefix "ohwx, " --single-line --strip-opening`

`mmtool export captions.parquet --where "repetition < 0.2" --webdataset shards/ --report report.html`
"""


def export(
    context: typer.Context,
    table: shared.TableName,
    where: shared.Where = None,
    prompt: Annotated[
        str | None, flag("-p", "--prompt", panel="Rows", help="Only this prompt's rows. A part of its text will do.")
    ] = None,
    sidecar: Annotated[
        str | None, flag("--sidecar", panel="Output", metavar=".txt", help="Each caption beside its image.")
    ] = None,
    metadata: Annotated[
        str | None, flag("--metadata", panel="Output", metavar="FILE", help="metadata.jsonl or .csv, for imagefolder.")
    ] = None,
    webdataset: Annotated[
        str | None, flag("--webdataset", panel="Output", metavar="FOLDER", help="Tar shards of images and captions.")
    ] = None,
    report: Annotated[
        str | None, flag("--report", panel="Output", metavar="FILE", help="An HTML page of thumbnails and captions.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        flag("--keep", panel="Output", metavar="COLUMN", help="Add a column to --metadata and --webdataset."),
    ] = None,
    keep_metadata: Annotated[
        bool, flag("--keep-metadata", panel="Output", help="Leave positions, serial numbers and full paths in shards.")
    ] = False,
    prefix: shared.Prefix = None,
    suffix: shared.Suffix = None,
    single_line: Annotated[
        bool | None,
        flag("--single-line/--no-single-line", panel="Text", help="Join a caption's lines, as kohya's scripts need."),
    ] = None,
    strip_opening: Annotated[
        bool | None,
        flag("--strip-opening/--no-strip-opening", panel="Text", help="Drop 'The image shows' and the like."),
    ] = None,
    tokenizer: Annotated[
        str | None, flag("--tokenizer", panel="Text", metavar="NAME", help="Count tokens with this one, not CLIP's.")
    ] = None,
    max_tokens: Annotated[
        int | None, flag("--max-tokens", panel="Text", metavar="N", help="Count the captions past this. CLIP's is 77.")
    ] = None,
    fetch_urls: shared.FetchUrls = False,
    allow_private_urls: shared.AllowPrivateUrls = False,
    overwrite_sidecars: Annotated[
        bool, flag("--overwrite-sidecars", panel="Output", help="Replace sidecars that you wrote or edited, too.")
    ] = False,
    overwrite: Annotated[
        bool, flag("--overwrite", panel="Output", help="Replace another table's export, or other files.")
    ] = False,
    quiet: shared.Quiet = False,
    debug: shared.Debug = False,
) -> None:
    """Write a table's captions as trainers read them. It needs only the table and the images."""
    with command(quiet=quiet, debug=debug, resumable=False):
        from mmtool import core

        with step_progress("image", quiet=quiet) as on_progress:
            done = core.export(table, **shared.typed_flags(context, "table"), on_progress=on_progress)
        if not quiet:
            _summarise(done, metadata, webdataset, report)
        note_sidecars(done.counts, quiet, "Add --single-line.")
        if done.too_long:
            limit = f"{done.max_tokens} tokens of {plain(done.tokenizer or '')}"
            say(f"Warning: {count(done.too_long, 'caption')} past {limit}, which a trainer cuts.", "yellow")
        if done.failed:
            say(f"{count(done.failed, 'caption')} could not be exported.", "yellow")
            for path, message in done.errors[:SHOWN_ERRORS]:
                say(f"  {plain(path)}: {plain(message)}")
            raise typer.Exit(SOME_ERRORS)


def _summarise(done: Exported, metadata: str | None, webdataset: str | None, report: str | None) -> None:
    left_out = f" Left out {count(done.error_rows, 'error row')}." if done.error_rows else ""
    say(f"Selected {count(done.captions, 'caption')}.{left_out}")
    converted = f" ({done.converted:,} converted, so that all are upright and in one format)" if done.converted else ""
    for path, written, noun, note in (
        (metadata, done.metadata_rows, "row", ""),
        (webdataset, done.samples, "sample", converted),
    ):
        if path:
            say(
                f"Wrote {count(written, noun)} to {plain(path)}{note}."
                if written
                else f"Nothing was written to {plain(path)}."
            )
    if report:
        say(f"Report: {plain(report)}")
    if done.too_long == 0:
        say(f"No caption is past {done.max_tokens} tokens of {plain(done.tokenizer or '')}.")

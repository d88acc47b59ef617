"""`mmtool export`."""

from typing import TYPE_CHECKING, Any

import typer

from mmtool.cli.console import count, plain, say
from mmtool.cli.options import Debug, Quiet, TableName, with_flags
from mmtool.cli.progress import SHOWN_ERRORS, note_sidecars, step_progress
from mmtool.cli.session import SOME_ERRORS, command
from mmtool.core.flags.caption import ExportFlags

if TYPE_CHECKING:
    from mmtool.core import Exported

EXAMPLES = """Examples:

`mmtool export captions.parquet --sidecar .txt --prefix "ohwx, " --single-line --strip-opening`

`mmtool export captions.parquet --folder train/10_ohwx --max-side 1024 --prefix "ohwx, " --single-line`

`mmtool export captions.parquet --where "repetition < 0.2" --webdataset shards/ --report report.html`

`mmtool export pages.parquet --markdown text/`
"""


@with_flags(ExportFlags)
def export(keywords: dict[str, Any], table: TableName, *, quiet: Quiet = False, debug: Debug = False) -> None:
    """Write a table's captions as trainers read them. It needs only the table and the images."""
    with command(quiet=quiet, debug=debug, resumable=False):
        from mmtool import core

        with step_progress("image", quiet=quiet) as on_progress:
            done = core.export(table, **keywords, on_progress=on_progress)
        if not quiet:
            _summarise(done, *map(keywords.get, ("metadata", "webdataset", "folder", "report")))
            if folder := keywords.get("markdown"):
                marked = f" Marked {count(done.marked_pages, 'page')} as failed, cut or left out." * bool(
                    done.marked_pages
                )
                say(f"Wrote {count(done.documents, 'document')} to {plain(folder)}.{marked}")
        note_sidecars(done.counts, quiet, "Add --single-line.")
        if kept := done.kept_documents:
            say(f"Kept {count(len(kept), 'earlier document')}, which --overwrite would replace:", "yellow")
            for path, reason in kept[:SHOWN_ERRORS]:
                say(f"  {plain(path)} {reason}.")
        if done.too_long:
            limit = f"{done.max_tokens} tokens of {plain(done.tokenizer or '')}"
            say(f"Warning: {count(done.too_long, 'caption')} past {limit}, which a trainer cuts.", "yellow")
        if done.failed:
            say(f"{count(done.failed, 'caption')} could not be exported.", "yellow")
            for path, message in done.errors[:SHOWN_ERRORS]:
                say(f"  {plain(path)}: {plain(message)}")
        if done.failed or done.kept_documents:
            raise typer.Exit(SOME_ERRORS)


def _summarise(
    done: "Exported", metadata: str | None, webdataset: str | None, folder: str | None, report: str | None
) -> None:
    left_out = f" Left out {count(done.error_rows, 'error row')}." if done.error_rows and not done.documents else ""
    say(f"Selected {count(done.captions, 'caption')}.{left_out}")
    converted = (
        f" ({done.converted:,} encoded again, to be upright, smaller or in another format)" if done.converted else ""
    )
    for path, written, noun, note in (
        (metadata, done.metadata_rows, "row", ""),
        (webdataset, done.samples, "sample", converted),
        (folder, done.folder_images, "sample", converted),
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

"""`mmtool embed`."""

import sys
from typing import Annotated, Any

import typer

from mmtool.cli.console import print_json
from mmtool.cli.options import Debug, Output, Quiet, with_flags
from mmtool.cli.progress import exit_if_errors, note_following, progress, summarise
from mmtool.cli.session import command
from mmtool.core.flags.embed import EmbedFlags
from mmtool.core.run.summary import Tally

EXAMPLES = """Examples:

`mmtool embed photos/ -o embeddings.parquet`

`mmtool embed 'shards/{000..099}.tar' --score txt -o scores/`

`mmtool embed scenes/ -m ibm-nasa-geospatial/Prithvi-EO-2.0-300M -o tiles.parquet`
"""


@with_flags(EmbedFlags)
def embed(
    keywords: dict[str, Any],
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs, datasets, or - for stdin.")
    ],
    output: Output = "embeddings.parquet",
    *,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Turn images, videos or scenes into vectors, for `search` and `dedupe`. Run it again to bring it up to date."""
    streams = output == "-"
    with command(quiet=quiet, debug=debug, resumable=not streams):
        from mmtool import core

        with progress("item", quiet=quiet or (streams and sys.stdout.isatty())) as on_progress:
            table, on_row = (None, print_json) if streams else (output, None)
            summary = core.embed(sources, table, **keywords, on_row=on_row, on_progress=on_progress)
        unit = "scene" if summary.counts[Tally.SCENES_LISTED] else "item" if "clip_seconds" in keywords else "image"
        if not quiet:
            summarise(summary, "Embedded", unit, output)
            note_following(summary, unit)
        exit_if_errors(summary, unit)

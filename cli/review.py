"""`mmtool review`."""

import webbrowser
from contextlib import suppress
from typing import Annotated

from mmtool.cli.console import console, say
from mmtool.cli.options import Debug, TableName, option
from mmtool.cli.session import command

EXAMPLES = """Examples:

`mmtool review captions.parquet`

`ssh -L 8765:127.0.0.1:8765 HOST mmtool review captions.parquet --port 8765 --no-open`
"""


def review(
    table: TableName,
    port: Annotated[int, option("--port", group="Common", min=0, max=65535, help="0 takes any free one.")] = 0,
    opens: Annotated[bool, option("--open/--no-open", group="Common", help="Open the page in a browser.")] = True,
    debug: Debug = False,
) -> None:
    """Look through a table's images and captions in a local page, and correct or reject them."""
    with command(quiet=False, debug=debug, resumable=False):
        from mmtool.core.tasks.review.server import serving

        with serving(table, port) as (url, serve):
            print(url, flush=True)  # noqa: T201
            say("Open that address. Each change is saved at once. Press Ctrl-C to stop.")
            if opens and console.is_terminal:
                webbrowser.open(url)
            with suppress(KeyboardInterrupt):
                serve()

"""`mmtool review`."""

import webbrowser
from contextlib import suppress
from typing import Annotated

from mmtool.cli.console import console, say
from mmtool.cli.options import Debug, Join, Match, TableName, TrustRemoteCode, option
from mmtool.cli.session import command

EXAMPLES = """Examples:

`mmtool review captions.parquet`

`mmtool review captions.parquet --join embeddings.parquet`

`ssh -L 8765:127.0.0.1:8765 HOST mmtool review captions.parquet --port 8765 --no-open`
"""


def review(
    table: TableName,
    port: Annotated[int, option("--port", group="Common", min=0, max=65535, help="0 takes any free one.")] = 0,
    opens: Annotated[bool, option("--open/--no-open", group="Common", help="Open the page in a browser.")] = True,
    join: Join = None,
    match: Match = None,
    trust_remote_code: TrustRemoteCode = False,
    debug: Debug = False,
) -> None:
    """Look through a table's images and captions in a local page, and correct or reject them."""
    with command(quiet=False, debug=debug, resumable=False):
        from mmtool.core.tasks.review.server import serving
        from mmtool.core.tasks.review.session import Session

        with serving(Session(table, join or (), match, trust_remote_code), port) as (url, serve):
            print(url, flush=True)  # noqa: T201
            say("Open that address. Each change is saved at once. Press Ctrl-C to stop.")
            if opens and console.is_terminal:
                webbrowser.open(url)
            with suppress(KeyboardInterrupt):
                serve()

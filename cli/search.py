"""`mmtool search`."""

from typing import Annotated

import typer

from mmtool.cli.console import print_line, print_paths, say
from mmtool.cli.options import (
    Debug,
    Join,
    Match,
    NullEnded,
    Paths,
    ReportFile,
    TableName,
    TrustRemoteCode,
    Where,
    option,
)
from mmtool.cli.session import command
from mmtool.core.errors import require

EXAMPLES = """Examples:

`mmtool search embeddings.parquet "a dog on a beach"`

`mmtool search embeddings.parquet --image photos/rex.jpg --top 50 --report rex.html`
"""


def search(
    table: TableName,
    text: Annotated[str | None, typer.Argument(metavar="[WORDS]", help="What the images should show.")] = None,
    image: Annotated[str | None, option("--image", group="Common", metavar="FILE", help="Search by example.")] = None,
    top: Annotated[int, option("--top", group="Common", metavar="N", help="How many to find.")] = 10,
    where: Where = None,
    paths: Paths = False,
    null: NullEnded = False,
    report: ReportFile = None,
    join: Join = None,
    match: Match = None,
    trust_remote_code: TrustRemoteCode = False,
    debug: Debug = False,
) -> None:
    """Find the images in a table of embeddings that are most like some words, or like an example."""
    with command(quiet=False, debug=debug, resumable=False):
        from mmtool import core

        require(paths or not null, "-0 applies to --paths.")
        selection = {"where": where, "match": match, "report": report}
        found = core.search(
            table, text, image=image, top=top, join=join or (), trust_remote_code=trust_remote_code, **selection
        )
        if paths:
            print_paths((one.path for one in found), null)
        for one in () if paths else found:
            print_line(f"{one.similarity:6.3f}  {one.path}")
        if not found:
            say("No row is selected.")

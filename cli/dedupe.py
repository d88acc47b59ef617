"""`mmtool dedupe`."""

from typing import Annotated

from mmtool.cli.console import count, print_line, print_paths, say
from mmtool.cli.options import Debug, Join, Match, NullEnded, Paths, ReportFile, TableName, Where, option
from mmtool.cli.session import command
from mmtool.core.errors import require

EXAMPLES = """Examples:

`mmtool dedupe embeddings.parquet --report duplicates.html`

`mmtool dedupe embeddings.parquet --join c.parquet --paths | mmtool edit c.parquet - --reject`
"""


def dedupe(
    table: TableName,
    threshold: Annotated[
        float | None,
        option(
            "--threshold",
            group="Common",
            metavar="COSINE",
            help="Higher finds only closer copies. Default: the model's.",
        ),
    ] = None,
    where: Where = None,
    paths: Paths = False,
    null: NullEnded = False,
    report: ReportFile = None,
    join: Join = None,
    match: Match = None,
    debug: Debug = False,
) -> None:
    """Show the groups of near-duplicates in a table of embeddings. It changes nothing.

    --paths prints all but the best of each group, which has the most pixels, and then the largest file.
    """
    with command(quiet=False, debug=debug, resumable=False):
        from mmtool import core

        require(paths or not null, "-0 applies to --paths.")
        groups = core.dedupe(table, threshold=threshold, where=where, join=join or (), match=match, report=report)
        copies = [one.path for group in groups for one in group[1:]]
        if paths:
            print_paths(copies, null)
        for group in () if paths or report else groups:
            for one in group:
                likeness = "best" if one is group[0] else f"{one.similarity:.3f}"
                print_line(f"{likeness:>5}  {one.path}  ({one.size})")
            print_line("")
        say(f"Found {count(len(groups), 'group')}, with {count(len(copies), 'near-duplicate')} besides their best.")

"""`mmtool edit`."""

from typing import Annotated

import typer

from mmtool.cli.console import count, plain, say
from mmtool.cli.options import Debug, Join, Match, Quiet, TableName, Where, option
from mmtool.cli.session import command

EXAMPLES = """Examples:

`mmtool edit captions.parquet photos/cat.jpg --set "A grey cat on a sofa."`

`mmtool edit captions.parquet --replace "a woman" "ohwx woman" --dry-run`

`mmtool edit captions.parquet --join labels.parquet --where "labels.caption = 'yes'" --reject`
"""
_LISTED = 10


def edit(
    table: TableName,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH...]", help="Images, folders, or - for paths on stdin.")
    ] = None,
    where: Where = None,
    text: Annotated[str | None, option("--set", group="Common", metavar="TEXT", help="Make this the caption.")] = None,
    replace: Annotated[
        tuple[str, str] | None, option("--replace", group="Common", metavar="OLD NEW", help="Replace text in captions.")
    ] = None,
    reject: Annotated[bool, option("--reject", group="Common", help="Keep them out of exports and reruns.")] = False,
    restore: Annotated[bool, option("--restore", group="Common", help="Undo a rejection, or else an edit.")] = False,
    purge: Annotated[bool, option("--purge", group="Common", help="Remove gone and rejected rows for good.")] = False,
    dry_run: Annotated[bool, option("--dry-run", group="Common", help="Only say what would change.")] = False,
    join: Join = None,
    match: Match = None,
    null: Annotated[bool, option("-0", "--null", group="Input", help="Paths on stdin end with NUL.")] = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Correct captions, or reject items. It changes the table alone, never an image or a sidecar."""
    with command(quiet=quiet, debug=debug, resumable=False):
        from mmtool import core

        done = core.edit(
            table,
            paths or (),
            where=where,
            set=text,
            replace=replace,
            reject=reject,
            restore=restore,
            purge=purge,
            join=join or (),
            match=match,
            null=null,
            dry_run=dry_run,
        )
        if quiet:
            return
        verb = ("Would remove" if purge else "Would change") if dry_run else "Removed" if purge else "Changed"
        say(f"{verb} {count(done.changed, 'row')} of {done.selected:,} selected.")
        for path in done.paths[:_LISTED] if dry_run else ():
            say(f"  {plain(path)}")
        if done.changed and not dry_run:
            later = "The next run captions any of those files that are still there."
            say(later if purge else "`mmtool export` brings any sidecars and other exports up to date.")

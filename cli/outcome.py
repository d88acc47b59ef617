"""The closing summary of a run over items."""

from collections import Counter

import typer

from mmtool.cli.console import count, plain, say
from mmtool.cli.progress import duration, pace
from mmtool.cli.session import SOME_ERRORS
from mmtool.core.run.summary import Summary, Tally

SHOWN_ERRORS = 5
SIDECAR_NOTES = {
    Tally.SIDECARS_WRITTEN: "Wrote {}.",
    Tally.SIDECARS_KEPT: "Kept {} that already held other text. Replace such files with --overwrite-sidecars.",
    Tally.SIDECARS_OF_OTHERS: "Kept {} from another table. Choose another ending, or use `mmtool export --overwrite`.",
    Tally.SIDECARS_CLASHING: "Left out {} whose name is taken or too long. Rename those images.",
    Tally.SIDECARS_IMPOSSIBLE: "Left out {} for items that are not a single file.",
}


def summarise(
    summary: Summary, verb: str, unit: str, output: str, reused: str = "reused the results of the same content"
) -> None:
    from mmtool.core.sources.source import tally

    parts = []
    if summary.processed:
        timing = f"{duration(summary.seconds)} ({pace(summary.processed, summary.seconds, unit)})"
        parts.append(f"{verb} {count(summary.processed, unit)} in {timing}.")
    elif not summary.reused and not summary.failed:
        parts.append("Nothing to do.")
    if summary.reused:
        parts.append(f"{summary.reused:,} {reused}.")
    if summary.already_done:
        parts.append(f"{summary.already_done:,} already done.")
    if output != "-" and not summary.counts[Tally.OLD_TABLE_KEPT]:
        parts.append(f"Output: {plain(output)}")
    say(" ".join(parts))
    if summary.repeated:
        say(f"Left out {count(summary.repeated, 'repeat')} of a file that was already listed.")
    if summary.skipped:
        say(f"Skipped {count(summary.skipped.total(), 'file')}: {plain(tally(summary.skipped))}.")


def note_sidecars(counts: Counter[str], quiet: bool, remedy: str) -> None:
    for tally, message in SIDECAR_NOTES.items():
        if counts[tally] and not quiet:
            say(message.format(count(counts[tally], "sidecar")))
    if several := counts[Tally.SIDECARS_MULTILINE]:
        problem = f"{count(several, 'sidecar')} with more than one line, of which kohya's scripts read only the first"
        say(f"Warning: {problem}. {remedy}", "yellow")


def exit_if_errors(summary: Summary, unit: str, *, keeps_old_rows: bool = False) -> None:
    if summary.failed:
        where = "" if summary.counts[Tally.OLD_TABLE_KEPT] else "; see the `error` column"
        where = "; old rows are kept" if keeps_old_rows else where
        say(f"{count(summary.failed, unit)} failed{where}. The same command tries again.", "yellow")
        for path, message in summary.errors[:SHOWN_ERRORS]:
            say(f"  {plain(path)}: {plain(message)}")
        raise typer.Exit(SOME_ERRORS)

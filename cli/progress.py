"""A run's progress, and its closing summary."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import typer
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mmtool.cli.console import console, count, plain, say
from mmtool.cli.session import SOME_ERRORS
from mmtool.core.run.summary import Summary, Tally

LINE_SECONDS = 30

View = tuple[int, int | None, str]
"""Steps done, their total, and the words beside the bar."""

SHOWN_ERRORS = 5
_FOLLOWING = {
    Tally.MOVED: "Followed {} to a new name.",
    Tally.GONE: "Marked {} as gone. Each comes back with its results if its file does.",
    Tally.EDITS_TAKEN: "Took in the edited sidecars of {}.",
}
SIDECAR_NOTES = {
    Tally.SIDECARS_WRITTEN: "Wrote {}.",
    Tally.SIDECARS_KEPT: "Kept {} that already held other text. Replace such files with --overwrite-sidecars.",
    Tally.SIDECARS_OF_OTHERS: "Kept {} from another table. Choose another ending, or use `mmtool export --overwrite`.",
    Tally.SIDECARS_CLASHING: "Left out {} whose name is taken or cannot be written, as the warnings say.",
    Tally.SIDECARS_IMPOSSIBLE: "Left out {} for items that are not a single file.",
    Tally.SIDECARS_OF_PAGES: "Left out {} for pages after the first. For whole documents, use `export --markdown`.",
}


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def pace(done: float, seconds: float, unit: str) -> str:
    return f"{done / seconds:.1f} {unit}s/s" if done >= seconds else f"{seconds / done:.1f} s/{unit}"


def status(summary: Summary, unit: str) -> str:
    parts = [f"{summary.settled:,}/{'?' if summary.total is None else format(summary.total, ',')} {unit}s"]
    done, total = _steps(summary)
    if summary.counts[Tally.TILES_LISTED]:
        worked, seconds, unit = done, time.monotonic() - (summary.started or 0), "tile"
        parts.insert(0, f"{done:,}/{total:,} tiles")
    else:
        worked, seconds = summary.processed, summary.seconds
        parts += [f"{summary.in_flight} in flight"] if summary.in_flight else []
    if worked and seconds:
        parts.append(pace(worked, seconds, unit))
        if total is not None:
            parts.append(f"{duration(max(0, total - done) * seconds / worked)} left")
    return ", ".join([*parts, count(summary.failed, "error")])


def _steps(summary: Summary) -> tuple[int, int | None]:
    """Progress in items, or in tiles if there are any. Unopened scenes are estimated from those seen so far."""
    if not (listed := summary.counts[Tally.TILES_LISTED]):
        return summary.settled, summary.total
    unopened = max(0, (summary.total or 0) - summary.settled - summary.in_flight)
    return summary.counts[Tally.TILES], listed + unopened * listed // max(1, summary.counts[Tally.SCENES_LISTED])


@contextmanager
def progress(unit: str, *, quiet: bool) -> Iterator[Callable[[Summary], None] | None]:
    """Yield an `on_progress`."""
    latest: list[Summary] = []

    def view() -> View | None:
        if latest and (latest[0].started or latest[0].settled):
            return *_steps(latest[0]), status(latest[0], unit)
        return None

    with nullcontext() if quiet else _shown(view):
        yield None if quiet else lambda summary: latest.__setitem__(slice(None), [summary])


@contextmanager
def step_progress(unit: str, *, quiet: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes the steps done and their total."""
    marks: list[tuple[int, int, float]] = []

    def view() -> View | None:
        if not marks:
            return None
        (first, _, start), (done, total, now) = marks[0], marks[-1]
        left = f", {duration((total - done) * (now - start) / (done - first))} left" if done > first else ""
        return done, total, f"{done}/{total} {unit}s{left}"

    with nullcontext() if quiet else _shown(view):
        yield lambda done, total: marks.__setitem__(slice(1, None), [(done, total, time.monotonic())])


@contextmanager
def _shown(view: Callable[[], View | None]) -> Iterator[None]:
    """A thread does the drawing, so the display moves while the model is busy."""
    done = threading.Event()
    drawer = threading.Thread(target=_draw_bar if console.is_terminal else _write_lines, args=(view, done))
    drawer.start()
    try:
        yield
    finally:
        done.set()
        drawer.join()


def _write_lines(view: Callable[[], View | None], done: threading.Event) -> None:
    wait = LINE_SECONDS / 3
    while not done.wait(wait):
        if seen := view():
            say(f"[{time.strftime('%H:%M:%S')}] {seen[2]}")
            wait = LINE_SECONDS


def _draw_bar(view: Callable[[], View | None], done: threading.Event) -> None:
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        while not done.wait(0.25):
            if seen := view():
                line = Table.grid(padding=(0, 1))
                line.add_row(ProgressBar(seen[1], seen[0], width=20), Text(seen[2]))
                live.update(line, refresh=True)


def summarise(
    summary: Summary, verb: str, unit: str, output: str, reused: str = "reused the results of the same content"
) -> None:
    from mmtool.core.sources.filters import OTHER_PAGES
    from mmtool.core.sources.source import tally

    parts = []
    if summary.processed:
        timing = f"{duration(summary.seconds)} ({pace(summary.processed, summary.seconds, unit)})"
        parts.append(f"{verb} {count(summary.processed, unit)} in {timing}.")
    elif not (summary.reused or summary.failed or summary.counts[Tally.GONE] or summary.counts[Tally.EDITS_TAKEN]):
        parts.append("Nothing to do.")
    if blank := summary.counts[Tally.BLANK]:
        parts.append(f"{count(blank, 'blank page')}.")
    if copies := summary.reused - summary.counts[Tally.MOVED] - blank:
        parts.append(f"{copies:,} {reused}.")
    if summary.already_done:
        parts.append(f"{summary.already_done:,} already done.")
    if output != "-" and not summary.counts[Tally.OLD_TABLE_KEPT]:
        parts.append(f"Output: {plain(output)}")
    say(" ".join(parts))
    if summary.repeated:
        say(f"Left out {count(summary.repeated, 'repeat')} of a file that was already listed.")
    files = summary.skipped.copy()
    if pages := files.pop(OTHER_PAGES, 0):
        say(f"Left out {count(pages, 'page')} not in --pages.")
    if files:
        say(f"Skipped {count(files.total(), 'file')}: {plain(tally(files))}.")


def note_following(summary: Summary, unit: str) -> None:
    for tally, note in _FOLLOWING.items():
        if summary.counts[tally]:
            say(note.format(count(summary.counts[tally], unit)))


def note_sidecars(counts: Counter[str], quiet: bool, remedy: str) -> None:
    for tally, message in SIDECAR_NOTES.items():
        if counts[tally] and not quiet:
            say(message.format(count(counts[tally], "sidecar")))
    if several := counts[Tally.SIDECARS_MULTILINE]:
        problem = f"{count(several, 'sidecar')} with more than one line, of which kohya's scripts read only the first"
        say(f"Warning: {problem}. {remedy}", "yellow")


def exit_if_errors(summary: Summary, unit: str, *, keeps_old_rows: bool = False, advice: str = "") -> None:
    if summary.failed:
        where = "" if summary.counts[Tally.OLD_TABLE_KEPT] else "; see the `error` column"
        where = "; old rows are kept" if keeps_old_rows else where
        say(f"{count(summary.failed, unit)} failed{where}. The same command tries again.", "yellow")
        for path, message in summary.errors[:SHOWN_ERRORS]:
            say(f"  {plain(path)}: {plain(message)}")
        if advice:
            say(advice)
        raise typer.Exit(SOME_ERRORS)

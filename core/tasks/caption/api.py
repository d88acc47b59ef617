"""`mmtool.core.caption`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mmtool.core.errors import flag_of, require
from mmtool.core.flags.caption import CaptionFlags
from mmtool.core.run.executors import run
from mmtool.core.run.options import RunOptions
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.memory import named_sources
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import Layout, layout_of
from mmtool.core.table.snapshot import resumed_footer
from mmtool.core.tasks.caption.labels import choices_file
from mmtool.core.tasks.caption.redo import Redone, RedoTask
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.schema import schema_file
from mmtool.core.tasks.caption.settings import CaptionSettings, caption_flags
from mmtool.core.tasks.caption.sidecar_edits import take_sidecar_edits
from mmtool.core.tasks.caption.sidecars import Sidecars, Wording
from mmtool.core.tasks.caption.task import CaptionTask
from mmtool.core.tasks.inputs import adds_exif
from mmtool.core.tasks.ledger import Ledger


@CaptionFlags.keywords_of
def caption(
    sources: object,
    output: AnyPath | None = "captions.parquet",
    *,
    on_row: Callable[[dict[str, Any]], None] | None = None,
    on_progress: Callable[[Summary], None] | None = None,
    **keywords: Any,
) -> Summary:
    """Caption the sources into a Parquet table, or finish an earlier run into the same output.

    `sources` is one source or a list: paths, PIL images, tensors or `ImageFeatures`. An inner list is several
    images in one prompt.

    Each keyword is the `mmtool caption` flag of the same name. A setting that is left out is the existing table's,
    and else the default. With `output=None` no table is written, and the rows go to `on_row` as they finish or,
    without it, to `Summary.rows`.

    A bad item gets an error row. Anything that stops the run raises `MmtoolError`, and finished rows are kept.
    """
    table = None if output is None else layout_of(output)
    footer = None if keywords.get("overwrite") else resumed_footer(table, "captions")
    flags = caption_flags(keywords, footer)
    outputs = [table]
    if flags.save_features is not None:
        outputs.append(features := layout_of(flags.save_features))
        require(table is None or table.path != features.path, "--save-features must differ from the output.")
    _check_combinations(flags, has_table=table is not None)
    options = RunOptions.of(flags, outputs, on_row, on_progress)
    sidecars = None
    if flags.sidecar:
        wording, ledger = Wording(flags.prefix, flags.suffix), Ledger(str(table.path) if table else "")
        sidecars = Sidecars(
            flags.sidecar, wording, ledger, overwrite=flags.overwrite, overwrite_sidecars=flags.overwrite_sidecars
        )
    settings = CaptionSettings.of(flags, sidecars, adds_exif=adds_exif(flags, footer) and not flags.redo)
    report = None if flags.report is None else Report(flags.report, flags.overwrite)
    guard = OutputGuard([*outputs, flags.report])
    guard.check(schema_file(flags.schema), choices_file(flags.choices))
    guard.check(*(fs.matching(flags.kv_cache, "*") if flags.kv_cache else ()))
    named = list(named_sources(sources))
    takes_edits = isinstance(table, Layout) and not (flags.shard or flags.overwrite_sidecars)
    edits = take_sidecar_edits(output) if output and takes_edits and footer else 0
    if flags.redo and output is not None:
        redone = Redone(named, flags.null, output, settings, flags.where)
        summary = run(partial(RedoTask, redone, settings, report), settings.hardware, redone.listing(), options)
    else:
        listing = settings.open(named, guard, null=flags.null, lazily=bool(flags.shard or flags.ray))
        settings.extra_columns(listing.sources)  # a wrong --keep is refused before the output is touched
        summary = run(partial(CaptionTask, settings, report), settings.hardware, listing, options)
        has_new_rows = summary.processed or summary.reused
        edits += take_sidecar_edits(output) if output and takes_edits and has_new_rows else 0
    summary.counts.update([Tally.EDITS_TAKEN] * edits)
    return summary


def _check_combinations(flags: CaptionFlags, *, has_table: bool) -> None:
    require(flags.redo or flags.where is None, "--where needs --redo.")
    require(has_table or not flags.redo, "--redo replaces rows of a table. Name it with -o.")
    for name in ("overwrite", "shard", "ray", "save_features") if flags.redo else ():
        require(not getattr(flags, name), f"{flag_of(name)} does not apply with --redo.")
    require(not (flags.server and flags.ray), "--ray does not apply with --server.")
    needs_sidecar = flags.prefix or flags.suffix or flags.overwrite_sidecars
    require(flags.sidecar or not needs_sidecar, "--prefix, --suffix and the like need --sidecar.")

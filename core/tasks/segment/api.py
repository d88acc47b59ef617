"""`mmtool.core.segment`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mmtool.core.errors import UsageError, require
from mmtool.core.flags.segment import SegmentFlags
from mmtool.core.run.executors import run
from mmtool.core.run.options import RunOptions
from mmtool.core.run.summary import Summary
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.listing import Listing
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url
from mmtool.core.table.layout import Output, layout_of
from mmtool.core.table.snapshot import kind_of, peek
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.report import Report
from mmtool.core.tasks.segment.settings import SegmentSettings
from mmtool.core.tasks.segment.task import SegmentTask
from mmtool.core.tasks.segment.zones import table_beside


@SegmentFlags.keywords_of
def segment(
    sources: AnyPath | Iterable[AnyPath],
    output: AnyPath | None = "segments.parquet",
    *,
    on_row: Callable[[dict[str, Any]], None] | None = None,
    on_progress: Callable[[Summary], None] | None = None,
    **keywords: Any,
) -> Summary:
    """Write a mask for each scene and a GeoParquet table of areas, or finish an earlier run into the same output.

    Each keyword is the `mmtool segment` flag of the same name, and `cloud_mask=False` is `--no-cloud-mask`.
    Settings that are left out, rows, errors and `output=None` are as in `caption`.
    """
    table = None if output is None else layout_of(output)
    flags = _flags(keywords, None if keywords.get("overwrite") else table)
    settings, is_shard = SegmentSettings.of(flags), flags.shard is not None
    outputs = _layouts(table, flags.polygons if settings.polygons else None, flags.zones is not None, is_shard)
    options = RunOptions.of(flags, outputs, on_row, on_progress)
    report = None if flags.report is None else Report(flags.report, flags.overwrite)
    dry_table = table_beside(table, "before", in_parts=is_shard) if table and flags.before else None
    files = [file.path for file in (settings.polygon_file, settings.combining.summary) if file]
    _check_distinct([*files, *(layout.path for layout in [*outputs, dry_table] if layout)])
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    guard = OutputGuard([*outputs, dry_table, flags.masks, flags.report, *files])
    listing, map_before = settings.listing(named, flags.null, guard), None
    if flags.before:
        dry_options = replace(options, outputs=[dry_table], on_row=lambda _: None)
        map_before = partial(_map_before, settings, settings.listing(flags.before, flags.null, guard), dry_options)
    gathers = report or settings.combining.asked_by or (files and table is None)
    folders = (
        []
        if flags.limit
        else [name for name in map(os.path.expanduser, named) if not is_url(name) and fs.is_folder(name)]
    )
    whole_job: dict[str, Any] = {"gathered": [] if gathers else None, "map_before": map_before, "folders": folders}
    task = partial(SegmentTask, settings, report=report, table=table, **whole_job)
    return run(task, settings.hardware, listing, options)


def _map_before(settings: SegmentSettings, listing: Listing, options: RunOptions, summary: Summary) -> list[Row]:
    """The rows are those of the scenes that `--before` names now, whichever others its table holds."""
    rows: list[Row] = []
    dry = run(partial(SegmentTask, settings.for_masks_alone(), gathered=rows), settings.hardware, listing, options)
    summary.add(dry)
    return rows


def _flags(keywords: dict[str, Any], table: Output | None) -> SegmentFlags:
    """Settings that are left out are the table's. Its rows show where its masks are, and which files go with each."""
    footer, rows = peek(table, ["mask_path", "probabilities_path", "preview_path"]) or ({}, [])
    if not footer or kind_of(footer) != "segments":
        return SegmentFlags.from_keywords(keywords)
    usual: dict[str, Any] = {}
    if row := next((row for row in rows if row["mask_path"]), None):
        usual = {"probabilities": bool(row["probabilities_path"]), "preview": bool(row["preview_path"])}
        folder = os.path.dirname(row["mask_path"])
        usual |= {"masks": folder} if "://" in folder or fs.is_folder(folder) else {}
    return SegmentFlags.from_keywords(usual | keywords, footer)


def _layouts(main: Output | None, polygons: AnyPath | None, has_zones: bool, is_shard: bool) -> list[Output | None]:
    layouts = [main]
    if polygons is not None:
        is_table = os.fspath(polygons).lower().endswith((".parquet", os.sep)) or fs.is_folder(polygons)
        require(
            is_table, f"--polygons must end in .parquet, .gpkg or .geojson, or in / for a folder, unlike {polygons}."
        )
        layouts.append(layout_of(polygons))
    if has_zones:
        if main is None:
            raise UsageError("--zones writes a table beside the output. Name one, as in -o floods.parquet.")
        layouts.append(table_beside(main, "zones", in_parts=is_shard))
    return layouts


def _check_distinct(paths: Sequence[object]) -> None:
    require(
        len(set(paths)) == len(paths),
        "--polygons and --summary must differ from each other, from the output, and from the tables beside it.",
    )

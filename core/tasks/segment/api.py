"""`mmtool.core.segment`."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import UsageError, require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.defaults import DEFAULT_SEGMENT_MODEL, DEFAULT_TILE
from mmtool.core.run.executors import run
from mmtool.core.run.options import RunOptions
from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table import parquet
from mmtool.core.table.layout import Output, layout_of
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.labels import Labels
from mmtool.core.tasks.segment.listing import OUTSIDE
from mmtool.core.tasks.segment.options import SegmentOptions, band_list
from mmtool.core.tasks.segment.outputs import Outputs
from mmtool.core.tasks.segment.polygon_file import PolygonFile, is_polygon_file
from mmtool.core.tasks.segment.refinements import Refinements
from mmtool.core.tasks.segment.report import Report
from mmtool.core.tasks.segment.settings import SegmentSettings
from mmtool.core.tasks.segment.task import SegmentTask
from mmtool.core.tasks.segment.zones import Zones, zones_output

log = logging.getLogger(__name__)


def segment(
    sources: AnyPath | Iterable[AnyPath],
    output: AnyPath | None = "segments.parquet",
    *,
    model: AnyPath = DEFAULT_SEGMENT_MODEL,
    revision: str | None = None,
    config: AnyPath | None = None,
    terratorch_version: str | None = None,
    trust_remote_code: bool = False,
    masks: AnyPath = "masks",
    bands: str | Iterable[str | int] | None = None,
    scale: float | None = None,
    offset: float | None = None,
    tile: int = DEFAULT_TILE,
    overlap: int | None = None,
    coords: bool | None = None,
    cloud_mask: AnyPath | bool | None = None,
    aoi: AnyPath | Sequence[float] | None = None,
    baseline: AnyPath | Sequence[AnyPath] | None = None,
    threshold: str | float | None = None,
    min_area: float | None = None,
    allow_remote_vrt: bool = False,
    allow_private_urls: bool = False,
    zones: AnyPath | None = None,
    report: AnyPath | None = None,
    probabilities: bool = False,
    polygons: AnyPath | None = None,
    preview: bool = False,
    labels: AnyPath | None = None,
    shard: str | None = None,
    ray: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | str = "auto",
    memory: int | str | None = None,
    null: bool = False,
    limit: int | None = None,
    overwrite: bool = False,
    on_row: Callable[[dict[str, Any]], None] | None = None,
    on_progress: Callable[[Summary], None] | None = None,
) -> Summary:
    """Write a mask for each scene and a GeoParquet table of areas, or finish an earlier run into the same output.

    Each keyword is the `mmtool segment` flag of the same name, and `cloud_mask=False` is `--no-cloud-mask`.
    Rows, errors and `output=None` are as in `caption`.
    """
    export = PolygonFile(polygons, overwrite) if polygons is not None and is_polygon_file(polygons) else None
    require(not (report and shard), "--report covers a whole job. Add it to a last run without --shard.")
    require(not (export and shard), f"{polygons} covers a whole job. Add it to a last run without --shard.")
    outputs = _layouts(output, None if export else polygons, zones is not None, shard is not None)
    options = RunOptions(outputs, limit, overwrite, on_row, on_progress, Shard.parse(shard), ray)
    settings = SegmentSettings(
        model=ModelChoice(model, revision, trust_remote_code, config),
        hardware=Hardware.parse(device, precision, batch_size, memory),
        options=SegmentOptions(band_list(bands), scale, offset, tile, overlap, coords, terratorch_version),
        outputs=Outputs.at(os.path.expanduser(masks), probabilities, preview or report is not None),
        refinements=Refinements.parse(cloud_mask, aoi, baseline, threshold, min_area, allow_remote_vrt),
        labels=None if labels is None else Labels(os.path.expanduser(labels)),
        polygons=polygons is not None and not export,
        exports_polygons=export is not None,
        zones=None if zones is None else Zones(zones),
        allow_private_urls=allow_private_urls,
    )
    page = None if report is None else Report(report, overwrite)
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    listing = settings.listing(named, null, OutputGuard([*outputs, masks, report, polygons if export else None]))
    streamed: list[Row] = []
    if export and on_row and outputs[0] is None:
        options = replace(options, on_row=partial(_keep_and_pass, streamed, on_row))
    summary = run(partial(SegmentTask, settings, report=page), settings.hardware, listing, options)
    if summary.skipped[OUTSIDE] and not summary.settled:
        log.warning("No scene touches --aoi. Its numbers are west,south,east,north: longitude comes first.")
    if export and not summary.counts[Tally.OLD_TABLE_KEPT]:
        export.write(partial(_scene_rows, outputs[0], streamed or summary.rows), settings.outputs)
    if page:
        page.write(summary.succeeded, summary.failed)
    return summary


def _layouts(output: AnyPath | None, polygons: AnyPath | None, has_zones: bool, is_shard: bool) -> list[Output | None]:
    layouts = [main := None if output is None else layout_of(output)]
    if polygons is not None:
        is_table = os.fspath(polygons).lower().endswith((".parquet", os.sep)) or fs.is_folder(polygons)
        require(
            is_table, f"--polygons must end in .parquet, .gpkg or .geojson, or in / for a folder, unlike {polygons}."
        )
        layouts.append(layout_of(polygons))
    if has_zones:
        if main is None:
            raise UsageError("--zones writes a table beside the output. Name one, as in -o floods.parquet.")
        layouts.append(zones_output(main, in_parts=is_shard))
    paths = [layout.path for layout in layouts if layout]
    require(len(set(paths)) == len(paths), "--polygons must differ from the output, and from its table of zones.")
    return layouts


def _keep_and_pass(kept: list[Row], on_row: Callable[[Row], None], row: Row) -> None:
    kept.append(dict(row))
    on_row(row)


def _scene_rows(table: Output | None, streamed: list[Row]) -> Iterator[Row]:
    yield from streamed
    for path in table.files() if table else ():
        for group in parquet.row_groups(path, ["path", "mask_path", "classes"]):
            yield from group.to_pylist()

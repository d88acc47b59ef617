"""`mmtool.core.segment`."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.defaults import DEFAULT_SEGMENT_MODEL, DEFAULT_TILE
from mmtool.core.run.loop import RunOptions, run
from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import Summary
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import layout_of
from mmtool.core.tasks.segment.labels import Labels
from mmtool.core.tasks.segment.options import SegmentOptions, band_list
from mmtool.core.tasks.segment.outputs import Outputs
from mmtool.core.tasks.segment.settings import SegmentSettings
from mmtool.core.tasks.segment.task import SegmentTask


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

    Each keyword is the `mmtool segment` flag of the same name. Rows, errors and `output=None` are as in `caption`.
    """
    outputs = [None if output is None else layout_of(output)]
    if polygons is not None:
        outputs.append(shapes := layout_of(polygons))
        require(outputs[0] is None or outputs[0].path != shapes.path, "--polygons must differ from the output.")
    options = RunOptions(outputs, limit, overwrite, on_row, on_progress, Shard.parse(shard), ray)
    settings = SegmentSettings(
        model=ModelChoice(model, revision, trust_remote_code, config),
        hardware=Hardware.parse(device, precision, batch_size, memory),
        options=SegmentOptions(band_list(bands), scale, offset, tile, overlap, coords, terratorch_version),
        outputs=Outputs(os.path.expanduser(masks), probabilities, preview),
        labels=None if labels is None else Labels(os.path.expanduser(labels)),
        polygons=polygons is not None,
    )
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    listing = settings.listing(named, null, OutputGuard([*outputs, masks]))
    return run(partial(SegmentTask, settings), settings.hardware, listing, options)

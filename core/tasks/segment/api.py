"""`mmtool.core.segment`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from types import SimpleNamespace
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.run.loop import RunOptions, run
from mmtool.core.run.shard import Shard
from mmtool.core.run.summary import Summary
from mmtool.core.sources.deliveries import grouped
from mmtool.core.sources.listing import Listing
from mmtool.core.storage.kinds import RASTERS
from mmtool.core.table.layout import layout_of
from mmtool.core.tasks.segment.labels import Labels
from mmtool.core.tasks.segment.outputs import Outputs
from mmtool.core.tasks.segment.settings import DEFAULT_MODEL, DEFAULT_TILE, SegmentOptions, band_list
from mmtool.core.tasks.segment.task import SegmentTask

AnyPath = str | os.PathLike[str]


def segment(
    sources: AnyPath | Iterable[AnyPath],
    output: AnyPath | None = "segments.parquet",
    *,
    model: AnyPath = DEFAULT_MODEL,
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
    arguments = dict(locals())
    outputs = [None if output is None else layout_of(output)]
    if polygons is not None:
        outputs.append(shapes := layout_of(polygons))
        require(outputs[0] is None or outputs[0].path != shapes.path, "--polygons must differ from the output.")
    options = RunOptions(outputs, limit, overwrite, on_row, on_progress, Shard.parse(shard), ray)
    task, listing = segment_job([sources] if isinstance(sources, str | os.PathLike) else list(sources), arguments)
    assert listing
    return run(task, listing, options)


def segment_job(sources: Sequence[AnyPath] | None, arguments: Mapping[str, Any]) -> tuple[SegmentTask, Listing | None]:
    """From the arguments of `segment`, by name. With no sources the task can only be profiled."""
    given = SimpleNamespace(**arguments)
    shaping = {field.name: arguments[field.name] for field in fields(SegmentOptions)}
    shaping["bands"] = band_list(given.bands)
    task = SegmentTask(
        ModelChoice(given.model, given.revision, given.trust_remote_code, given.config),
        SegmentOptions(**shaping),
        Hardware.parse(given.device, given.precision, given.batch_size, given.memory),
        Outputs(os.path.expanduser(given.masks), given.probabilities, given.preview),
        None if given.labels is None else Labels(os.path.expanduser(given.labels)),
        given.polygons is not None,
    )
    regroup = partial(grouped, skip_reason=task.skip_reason)
    return task, None if sources is None else Listing(sources, RASTERS, null=given.null, regroup=regroup)

"""Segmentation as a task of the run loop."""

import copy
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from mmtool.core.compute.hardware import Hardware
from mmtool.core.compute.memory import Budget
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice, model_settings
from mmtool.core.rasters.geometry import GEO_FOOTER
from mmtool.core.rasters.reflectance import LARGEST_REFLECTANCE
from mmtool.core.rasters.scene import read_through
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Results, Task, Worker
from mmtool.core.sources.items import Item, digest
from mmtool.core.table.spec import Footer, Row, TableSpec
from mmtool.core.tasks.segment.columns import POLYGONS, SEGMENTS
from mmtool.core.tasks.segment.labels import Labels
from mmtool.core.tasks.segment.memory import REMEDY, most_tiles, segment_memory
from mmtool.core.tasks.segment.outputs import Outputs, is_own_output
from mmtool.core.tasks.segment.reading import plan_scene
from mmtool.core.tasks.segment.results import SceneResults, error_rows
from mmtool.core.tasks.segment.settings import NODATA, SegmentOptions
from mmtool.core.tasks.segment.worker import SegmentWorker

log = logging.getLogger(__name__)

_SHOWN_WARNINGS = 10


def segment_family(checkpoint: Checkpoint, options: SegmentOptions) -> SegmentFamily:
    """Not yet loaded, and checked against the options."""
    family = registry.family_for(checkpoint, SegmentFamily)(checkpoint, options.trained_with)  # type: ignore[type-abstract]
    family.tile = options.tile
    require(len(family.class_names) <= NODATA, f"A mask holds at most {NODATA} classes.")
    require(family.takes_coords or not options.coords, f"--coords: {checkpoint.name} takes no time or location.")
    if family.raw_scale is None:
        require((options.scale or 1) <= 100, "--scale multiplies the values. For 0..10000, write --scale 0.0001.")
        require(
            (options.offset or 0) <= LARGEST_REFLECTANCE,
            "--offset is added to the values. To remove Sentinel-2's offset, write --offset -1000 or -0.1.",
        )
    if options.bands and options.bands[0].isdecimal():
        require(
            len(options.bands) in (len(family.bands), len(family.bands) * family.frames),
            f"--bands has {len(options.bands)} numbers, and the model needs {', '.join(family.bands)}.",
        )
    return family


@dataclass
class SegmentTask(Task):
    model: ModelChoice
    options: SegmentOptions
    hardware: Hardware
    outputs: Outputs
    labels: Labels | None = None
    polygons: bool = False
    checkpoint: Checkpoint = field(init=False)
    precision: str = field(init=False)

    decodes_while_running = True

    def skip_reason(self, path: str) -> str | None:
        return "mask" if is_own_output(path) else "label" if self.labels and self.labels.includes(path) else None

    @cached_property
    def family(self) -> SegmentFamily:
        return segment_family(self.checkpoint, self.options)

    def tables(self, stored: Footer | None) -> list[TableSpec]:
        self.checkpoint = registry.find(self.model, SegmentFamily, stored)  # type: ignore[type-abstract]
        earlier = (stored or {}).get("precision")
        self.precision = self.hardware.settle_precision(earlier, self.checkpoint.name, lambda: type(self.family))
        if self.family.per_pixel:
            self.precision = "float32"
        model = model_settings(self.checkpoint, stored)
        settings = {"command": "segment", **model, "precision": self.precision, **self.options.settings()}
        self._settings = digest(json.dumps(settings | {"model": None}))
        specs = [TableSpec(SEGMENTS, settings, GEO_FOOTER)]
        return [*specs, TableSpec(POLYGONS, settings | {"table": "polygons"}, GEO_FOOTER)] if self.polygons else specs

    def work(self, item: Item, content: str) -> str:
        return self._work(item, content, item.path)

    def _work(self, item: Item, content: str, path: str) -> str:
        # The path counts because each scene gets a mask of its own, and because a name can say what the bands are.
        return digest(content, path, self.labels.stamp(item) if self.labels else "")

    def check(self, item: Item) -> None:
        plan_scene(item, self.family, self.options)

    @property
    def decoder(self) -> Callable[[Item], object]:
        return read_through

    def portable(self) -> Self:
        light = copy.copy(self)
        vars(light).pop("family", None)
        return light

    def shared_paths(self) -> list[str]:
        self.outputs.create_folder()
        return [os.path.abspath(self.outputs.folder), *([self.checkpoint.name] if self.checkpoint.is_local else [])]

    def start(self) -> Worker:
        runtime, family = self.hardware.runtime(self.precision), self.family
        budget, weights = Budget.of(self.hardware, runtime.device), family.weight_bytes(runtime)
        budget.check_weights(weights, "a smaller model or a lower --precision")
        model = segment_memory(family, runtime, budget.used + weights.resident)
        batch = budget.batch(model, self.hardware.batch_size, most_tiles(runtime), REMEDY)
        self.outputs.create_folder()
        if not family.per_pixel:
            log.info("Loading %s (%s on %s).", self.checkpoint.name, runtime.precision, runtime.device)
        family.load(runtime)
        results = SceneResults(family, self.outputs, self._settings, self.options.bands, self.labels, self.polygons)
        return SegmentWorker(family, self.options, results, batch)

    def failure(self, job: Job, message: str) -> Results:
        return error_rows(message, self.polygons)

    def finish(self, job: Job, results: Results, summary: Summary) -> Results:
        row = results[0][0]
        for warning in row.get("warnings") or []:
            summary.counts["warnings"] += 1
            if summary.counts["warnings"] <= _SHOWN_WARNINGS:
                log.warning("%s: %s.", job.item.path.replace("\n", "\\n"), warning)
        return [[row | {"sha256": job.content}], *results[1:]]

    @property
    def revisits(self) -> bool:
        return True

    def can_reuse(self, rows: list[Row]) -> bool:
        return self.outputs.are_there(rows[0])

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        if not rows or not self.can_reuse(rows):
            return False
        row = rows[0]
        return not self.labels or bool(row["work_id"] == self._work(item, row["sha256"], row["path"]))

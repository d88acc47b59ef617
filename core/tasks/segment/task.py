"""Segmentation as a task of the run loop."""

import json
import logging
import os
from dataclasses import replace

from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import model_aliases, model_settings
from mmtool.core.rasters.geometry import GEO_FOOTER
from mmtool.core.registry.resolving import find_checkpoint, resolve_model
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Job, Results, Task
from mmtool.core.sources.items import Item
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Evolution, Footer, Row, TableSpec
from mmtool.core.tasks.segment.columns import POLYGONS, SEGMENTS
from mmtool.core.tasks.segment.decoding import read_whole
from mmtool.core.tasks.segment.loader import SegmentLoader, segment_family
from mmtool.core.tasks.segment.reading import plan_scene
from mmtool.core.tasks.segment.results import error_rows
from mmtool.core.tasks.segment.settings import SegmentSettings

log = logging.getLogger(__name__)

_SHOWN_WARNINGS = 10


class SegmentTask(Task):
    decodes_while_running = True

    def __init__(self, settings: SegmentSettings, hardware: Hardware, stored: Footer | None) -> None:
        self.settings = settings
        checkpoint = find_checkpoint(settings.model, SegmentFamily, stored)  # type: ignore[type-abstract]
        self.family = segment_family(checkpoint, settings.options)
        """Not loaded."""
        model = resolve_model(checkpoint, SegmentFamily, hardware, stored)  # type: ignore[type-abstract]
        self.model = replace(model, precision="float32") if self.family.per_pixel else model
        footer = {"command": "segment", **model_settings(checkpoint, stored), "precision": self.model.precision}
        footer |= settings.options.settings()
        evolution = Evolution(aliases=model_aliases(checkpoint))
        self.tables = [TableSpec(SEGMENTS, footer, GEO_FOOTER, evolution)]
        if settings.polygons:
            self.tables.append(TableSpec(POLYGONS, footer | {"table": "polygons"}, GEO_FOOTER, evolution))
        self.start_worker = SegmentLoader(settings, self.model, hardware, digest(json.dumps(footer | {"model": None})))
        self.decoder = read_whole

    def work(self, item: Item, content: str) -> str:
        return self._work(item, content, item.path)

    def _work(self, item: Item, content: str, path: str) -> str:
        # The path counts because each scene gets a mask of its own, and because a name can say what the bands are.
        return digest(content, path, self.settings.labels.stamp(item) if self.settings.labels else "")

    def check(self, item: Item) -> None:
        plan_scene(item, self.family, self.settings.options)

    def shared_paths(self) -> list[str]:
        self.settings.outputs.create_folder()
        checkpoint = self.model.checkpoint
        return [os.path.abspath(self.settings.outputs.folder), *([checkpoint.name] if checkpoint.is_local else [])]

    def failure(self, job: Job, message: str) -> Results:
        return error_rows(message, self.settings.polygons)

    def finish(self, job: Job, results: Results, summary: Summary) -> Results:
        row = results[0][0]
        for warning in row.get("warnings") or []:
            summary.counts[Tally.WARNINGS] += 1
            if summary.counts[Tally.WARNINGS] <= _SHOWN_WARNINGS:
                log.warning("%s: %s.", job.item.path.replace("\n", "\\n"), warning)
        return [[row | {"sha256": job.content}], *results[1:]]

    @property
    def revisits(self) -> bool:
        return True

    def can_reuse(self, rows: list[Row]) -> bool:
        return self.settings.outputs.are_there(rows[0])

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        if not rows or not self.can_reuse(rows):
            return False
        row = rows[0]
        return not self.settings.labels or bool(row["work_id"] == self._work(item, row["sha256"], row["path"]))

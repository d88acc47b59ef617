"""Segmentation as a task of the run loop."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import model_aliases, model_settings
from mmtool.core.rasters.geometry import GEO_FOOTER
from mmtool.core.rasters.side_files import fingerprint
from mmtool.core.registry.resolving import find_checkpoint, resolve_model
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Job, Results, Task
from mmtool.core.sources.items import Item
from mmtool.core.storage.names import digest
from mmtool.core.table.identity import Stamp
from mmtool.core.table.spec import Evolution, Footer, Row, TableSpec
from mmtool.core.tasks.segment.columns import POLYGONS, SEGMENTS
from mmtool.core.tasks.segment.decoding import read_whole
from mmtool.core.tasks.segment.loader import SegmentLoader, segment_family
from mmtool.core.tasks.segment.outputs import side_files_of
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
        self._mask_settings = digest(json.dumps(footer | {"model": None}))
        self.start_worker = SegmentLoader(settings, self.model, hardware, self._mask_settings)
        self.decoder = read_whole

    def work(self, item: Item, content: str) -> str:
        return self._work(item, content, item.path, fingerprint(side_files_of(item)))

    def _work(self, item: Item, content: str, path: str, beside: str) -> str:
        # The path counts because each scene gets a mask of its own, and because a name can say what the bands are.
        labels = self.settings.labels.stamp(item) if self.settings.labels else ""
        return digest(content, path, labels, *filter(None, [beside]))

    def check(self, item: Item) -> None:
        plan_scene(item, self.family, self.settings.options)

    def shared_paths(self) -> list[str]:
        self.settings.outputs.create_folder()
        checkpoint = self.model.checkpoint
        return [os.path.abspath(self.settings.outputs.folder), *([checkpoint.name] if checkpoint.is_local else [])]

    def failure(self, job: Job, message: str) -> Results:
        return error_rows(message, self.settings.polygons)

    def finish(self, job: Job, results: Results, summary: Summary, earlier: Callable[[], list[Row]]) -> Results:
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
        row, beside = rows[0], side_files_of(item)
        stamp, work = Stamp.parse(row["item_stamp"]), partial(self._work, item, row["sha256"], row["path"])
        if row["work_id"] == work(fingerprint(beside)):
            return True
        if not stamp.origin:  # the first release did not record side files
            same_labels = not self.settings.labels or row["work_id"] == work("")
            return same_labels and self.settings.outputs.is_newer_than(row, beside)
        # A run without --labels leaves the scores of an earlier one as they are.
        return not self.settings.labels and self._names_own_mask(item, row)

    def _names_own_mask(self, item: Item, row: Row) -> bool:
        path = self.settings.outputs.paths(item, row["sha256"], self._mask_settings)["mask_path"]
        return os.path.basename(path) == os.path.basename(str(row["mask_path"]))

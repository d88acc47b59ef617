"""Segmentation as a task of the run loop."""

import json
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import ItemError
from mmtool.core.flags.segment import SegmentFlags
from mmtool.core.loading.checkpoint import model_aliases, model_settings
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.geometry import GEO_FOOTER
from mmtool.core.registry.precision import ResolvedModel, resolve_model
from mmtool.core.registry.registry import find_checkpoint
from mmtool.core.registry.segment_family import Segmenter, SegmentFamily
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Job, Results, StoredRows, Task
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.sources.listing import Listing
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import IMAGES, SCENES
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_url
from mmtool.core.table.identity import Stamp
from mmtool.core.table.layout import Output
from mmtool.core.table.migrations import FIRST_RELEASE
from mmtool.core.table.snapshot import snapshot
from mmtool.core.table.spec import INT8_KL, Evolution, Footer, Row, TableSpec
from mmtool.core.tasks.segment.columns import ADDED_COLUMNS, POLYGONS, SEGMENTS
from mmtool.core.tasks.segment.combiner import Combiner
from mmtool.core.tasks.segment.extras import Extras, acquired, read_photo
from mmtool.core.tasks.segment.listing import OUTSIDE, SceneLister, photos
from mmtool.core.tasks.segment.loader import SegmentLoader, segment_family
from mmtool.core.tasks.segment.mask import progress_folder, read_suspect
from mmtool.core.tasks.segment.outputs import beside_scene, is_photo, side_files_of
from mmtool.core.tasks.segment.planning import plan_scene
from mmtool.core.tasks.segment.polygons import write_scenes_polygons
from mmtool.core.tasks.segment.report import Report
from mmtool.core.tasks.segment.settings import SegmentSettings

log = logging.getLogger(__name__)

HASHED_FIRST_BYTES = 32 << 20
"""A larger scene that is new is hashed after its tiles, so that the first starts at once."""
_FOR_ALL_SCENES = ("path", "mask_path", "classes", "geometry", "acquired")
_SHOWN_WARNINGS = 10
_SURELY_SAVED_SECONDS = 30
_MAPPING_RULES = 2
"""Goes up when the same scene and settings give another mask, so that no older table's mask is replaced."""
_WITHOUT_CLOUDS = (
    "This table was begun before mmtool masked clouds, so its rows without a cloud_layer may count them as water. "
    "New scenes are masked. To map all again, add --overwrite."
)


class SegmentTask(Task):
    def __init__(
        self,
        settings: SegmentSettings,
        hardware: Hardware,
        stored: Footer | None,
        listing: Listing | None,
        report: Report | None = None,
        table: Output | None = None,
        gathered: list[Row] | None = None,
        map_before: Callable[[Summary], list[Row]] | None = None,
        folders: Sequence[str] = (),
    ) -> None:
        """It narrows the `listing` to scenes or to photos.

        What covers all scenes is made from the rows of `table`, or else from those that the run puts in `gathered`.
        `map_before` maps the dry scenes, counts them in the summary, and returns their rows. `folders` are those
        among the sources that the run reads to their end.
        """
        checkpoint = find_checkpoint(settings.model, Segmenter, stored)  # type: ignore[type-abstract]
        self.family = segment_family(checkpoint, settings)
        """Not loaded."""
        self.streams_input = on_scenes = isinstance(self.family, SegmentFamily)
        if self.family.per_pixel:
            self.model = ResolvedModel[Segmenter](Segmenter, checkpoint, "float32")  # type: ignore[type-abstract]
        else:
            self.model = resolve_model(checkpoint, Segmenter, hardware, stored)  # type: ignore[type-abstract]
        footer: dict[str, Any] = {"command": "segment", **model_settings(checkpoint, stored), **self.model.settings()}
        refinements, added = settings.refinements, settings.refinements.settings(stored) if on_scenes else {}
        if on_scenes and added["cloud_mask"] is None and refinements.uses_own_layers:
            log.warning(_WITHOUT_CLOUDS)
        footer |= settings.options.footer()
        footer["terratorch_version"] = settings.options.terratorch_version or self.family.assumed_version
        rules = {"model": None, "rules": _MAPPING_RULES, **refinements.settings(None)}
        deciding = {name: value for name, value in footer.items() if name != INT8_KL}
        self._mask_key = digest(json.dumps(deciding | (rules if on_scenes else {"model": None})))
        self.settings = settings
        evolution = Evolution(ADDED_COLUMNS, SegmentFlags.recorded_defaults(), model_aliases(checkpoint))
        self.tables = _tables(settings, footer | added, evolution)
        self.load = SegmentLoader(settings, self.model, hardware, self._mask_key)
        self.decoder = partial(read_suspect, settings.outputs.folder, self._mask_key) if on_scenes else read_photo
        self._stored, self._extras = StoredWork(settings, self._mask_key), Extras(settings, self.family)
        self._report, self._table, self._gathered, self._map_before = report, table, gathered, map_before
        self._folders = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
        self._combines = on_scenes and bool(settings.combining.asked_by or report)
        self._checkpoints: deque[tuple[float, Path]] = deque()
        """Those of finished scenes. Each is removed once its row is surely on disk."""
        self.has_report = report is not None or gathered is not None
        if report:
            report.model = checkpoint.name
        if listing and isinstance(self.family, SegmentFamily):
            named = {source.location for source in listing.sources if source.location}
            tracks_clouds = added["cloud_mask"] is not None and refinements.uses_own_layers
            listing.narrow(SCENES, SceneLister(settings, self.family, named, tracks_clouds))
        elif listing:
            listing.narrow(IMAGES, partial(photos, settings))

    def __getstate__(self) -> dict[str, object]:
        """What `finalize` needs stays with the driver."""
        return vars(self) | dict.fromkeys(["_report", "_gathered", "_map_before"])

    def admit(self, job: Job, earlier: StoredRows) -> bool:
        job.content = remote_content(job.item) or _local_content(job.item, earlier)
        return True

    def work(self, item: Item, content: str) -> str:
        return self._stored.work_id(item, content)

    def check(self, item: Item) -> None:
        if isinstance(self.family, SegmentFamily):
            plan_scene(item, self.family, self.settings.options, self.settings.refinements)
        else:
            read_photo(item)

    def shared_paths(self) -> list[str]:
        self.settings.outputs.create_folder()
        checkpoint, rasters = (
            self.model.checkpoint,
            [*self.settings.refinements.baseline, self.settings.refinements.cloud_mask],
        )
        spills = self.settings.polygons or self.settings.zones  # rows that come back to a driver point into the folder
        paths = [self.settings.outputs.folder] if spills or not self.settings.outputs.url else []
        paths += [raster.path for raster in rasters if raster]
        return [*map(os.path.abspath, paths), *([checkpoint.name] if checkpoint.is_local else [])]

    def failure(self, job: Job, message: str) -> Results:
        return self._extras.failure(message)

    def finish(self, job: Job, results: Results, summary: Summary, earlier: StoredRows) -> Results:
        row = results[0][0]
        for warning in row.get("warnings") or []:
            summary.counts[Tally.WARNINGS] += 1
            if summary.counts[Tally.WARNINGS] <= _SHOWN_WARNINGS:
                log.warning("%s: %s.", job.item.path.replace("\n", "\\n"), warning)
        self._note(job.item, row)
        if row.get("mask_path") and fs.exists(folder := self._progress_folder(job.item)):
            self._checkpoints.append((time.monotonic(), folder))
        self._remove_checkpoints(time.monotonic() - _SURELY_SAVED_SECONDS)
        return [[row | {"sha256": None if remote_content(job.item) else job.content}], *results[1:]]

    def published(self) -> None:
        self._remove_checkpoints(time.monotonic())

    def finalize(self, summary: Summary) -> None:
        if summary.skipped[OUTSIDE] and not summary.settled:
            log.warning("No scene touches --aoi. Its numbers are west,south,east,north: longitude comes first.")
        settings, footer, overview = self.settings, self.tables[0].settings, ""
        counts = summary.succeeded, summary.failed  # without the dry scenes, which have no cards
        is_current = not summary.counts[Tally.OLD_TABLE_KEPT]
        dry_rows = self._map_before(summary) if self._map_before and is_current else []
        if is_current and self._combines:
            rows, notes = self._without_gone(self._mapped_rows())
            overview = Combiner(settings, footer, bool(self._report), notes).run(rows, dry_rows, summary)
        if is_current and settings.polygon_file and not settings.combining.asked_by:
            write_scenes_polygons(settings.polygon_file, self._mapped_rows(), settings.outputs, footer)
        if self._report:
            self._report.write(*counts, overview)

    @property
    def revisits(self) -> bool:
        return True

    def reuse(self, job: Job, earlier: StoredRows, same_work: Callable[[], Results]) -> Results | None:
        """If the scene's mask is still valid, derive the other outputs from it."""
        for row in earlier():
            if stored_content(row) == job.content and self._stored.has_mask(job.item, row):
                with gdal_settings():
                    return self._extras.added_to(row | {"error": None}, job.item)
        return None

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        row = rows[0] if rows else None
        if not row or self.settings.outputs.lacks_preview(row):
            return False
        if not (self._stored.has_mask(item, row) and self._stored.has_scores(item, row)):
            return False
        if self.settings.combining.asked_by and not row.get("acquired") and _has_date(item):
            return False  # the row is older than that column
        self._note(item, row)
        fs.remove_tree(self._progress_folder(item))  # a run may have been killed between the row and this
        return True

    def _note(self, item: Item, row: Row) -> None:
        if self._report:
            self._report.add(item.path, row, self.settings.outputs)
        if self._gathered is not None and row.get("mask_path"):
            self._gathered.append({name: row.get(name) for name in _FOR_ALL_SCENES} | {"path": item.path})

    def _mapped_rows(self) -> list[Row]:
        if self._table is None:
            return self._gathered or []
        if not self._table.files():
            return []
        with snapshot(self._table.shown) as stored:
            groups = stored.row_groups([name for name in _FOR_ALL_SCENES if name in stored.schema.names])
            return [row for group in groups for row in group.to_pylist() if row["mask_path"]]

    def _without_gone(self, rows: list[Row]) -> tuple[list[Row], list[str]]:
        """A scene that has left one of this run's folders does not count. Also gives a note on those from elsewhere."""
        listed = {os.path.basename(row["mask_path"]) for row in self._gathered or ()}
        others = [row["path"] for row in rows if os.path.basename(row["mask_path"]) not in listed]
        gone = {path for path in others if os.path.abspath(path).startswith(self._folders)}
        if gone:
            log.warning(
                "%d of the table's scenes are gone, such as %s. The totals leave them out.", len(gone), min(gone)
            )
        notes = []
        if earlier := len(set(others) - gone):
            notes.append(f"The totals include {earlier:,} of the table's scenes from other sources.")
            log.info("%s", notes[0])
        return [row for row in rows if row["path"] not in gone], notes

    def _progress_folder(self, item: Item) -> Path:
        return progress_folder(self.settings.outputs.folder, self._mask_key, item)

    def _remove_checkpoints(self, until: float) -> None:
        while self._checkpoints and self._checkpoints[0][0] <= until:
            fs.remove_tree(self._checkpoints.popleft()[1])


def _has_date(item: Item) -> bool:
    with suppress(ItemError):
        return acquired(item) is not None
    return False


def _local_content(item: Item, earlier: StoredRows) -> str | None:
    """The stored hash if the files are untouched. None for a large, new scene, which is hashed after its tiles."""
    rows = [row for row in earlier() if row["mask_path"]]
    for row in rows:
        if row["item_id"] == item.key and Stamp.parse(row["item_stamp"]).content == item.stamp:
            return str(row["sha256"])
    is_large = not is_photo(item) and sum(part.size for part in item.parts) > HASHED_FIRST_BYTES
    return None if is_large and not rows else content_hash(item)


def _tables(settings: SegmentSettings, footer: Footer, evolution: Evolution) -> list[TableSpec]:
    tables = [TableSpec({**SEGMENTS, **ADDED_COLUMNS}, footer, GEO_FOOTER, evolution)]
    if settings.polygons:
        tables.append(TableSpec(POLYGONS, {**footer, "table": "polygons"}, GEO_FOOTER, evolution))
    if zones := settings.zones:
        zones_footer = {**footer, "table": "zones", "zones": zones.setting}
        tables.append(TableSpec(zones.columns, zones_footer, GEO_FOOTER, evolution, is_derived=True))
    return tables


def remote_content(item: Item) -> str | None:
    """A remote scene is never read whole, so its files' versions stand in for its hash."""
    return item.stamp if not is_photo(item) and any(is_url(part.path) for part in item.parts) else None


def stored_content(row: Row) -> str:
    return str(row["sha256"] or Stamp.parse(row["item_stamp"]).content)


@dataclass(frozen=True)
class StoredWork:
    settings: SegmentSettings
    mask_key: str

    def work_id(self, item: Item, content: str) -> str:
        """`MASK` or `MASK+LABELS`."""
        mask = _digest(content, item.path, "", beside_scene(item))
        return "+".join(filter(None, [mask, self._labels(item)]))

    def has_mask(self, item: Item, row: Row) -> bool:
        """Whether the row's mask is still valid. The row must be for the item's current content."""
        outputs, beside, content = self.settings.outputs, side_files_of(item), stored_content(row)
        if not outputs.has_mask(row):
            return False
        works = (_digest(content, row["path"], labels, beside_scene(item)) for labels in ("", self._labels(item)))
        if row["work_id"].partition("+")[0] in works:
            return True
        if Stamp.parse(row["item_stamp"]).origin == FIRST_RELEASE:
            return outputs.is_newer_than(row, beside)
        expected = outputs.paths(item, content, self.mask_key)["mask_path"]
        return os.path.basename(expected) == os.path.basename(str(row["mask_path"]))

    def has_scores(self, item: Item, row: Row) -> bool:
        """A run without --labels leaves the scores of an earlier one as they are."""
        if not self.settings.labels:
            return True
        labels = self._labels(item)
        return bool(row["work_id"].partition("+")[2] == labels and (labels or row["warnings"]))

    def _labels(self, item: Item) -> str:
        return self.settings.labels.stamp(item) if self.settings.labels else ""


def _digest(content: str, path: str, labels: str, beside: str) -> str:
    """The path counts because each scene gets a mask of its own, and because a name can say what the bands are.

    Only older rows include their labels in the digest.
    """
    return digest(content, path, labels, *filter(None, [beside]))

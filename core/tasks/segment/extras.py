"""What is made from a finished mask, and needs no model: the preview, the scores, the polygons and the zones."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa
from PIL import Image

from mmtool.core.errors import ItemError, WriteFailure, describe
from mmtool.core.media.images import read_picture
from mmtool.core.rasters.dates import acquired_at
from mmtool.core.rasters.gdal import gdal_reason, gdal_settings
from mmtool.core.registry.segment_family import Segmenter, SegmentFamily
from mmtool.core.run.task import Results
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.storage.atomic import hidden_beside
from mmtool.core.storage.content import open_content
from mmtool.core.storage.names import printable
from mmtool.core.table.journal import spilled
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment import scoring
from mmtool.core.tasks.segment.columns import POLYGONS, class_names_of
from mmtool.core.tasks.segment.outputs import is_photo, preview_beside
from mmtool.core.tasks.segment.planning import ScenePlan, plan_scene
from mmtool.core.tasks.segment.polygons import polygon_rows
from mmtool.core.tasks.segment.preview import photo_preview, scene_preview, write_png
from mmtool.core.tasks.segment.settings import SegmentSettings


@dataclass(frozen=True)
class Extras:
    settings: SegmentSettings
    family: Segmenter

    def added_to(self, row: Row, item: Item, plan: ScenePlan | None = None) -> Results:
        """Add the extras. If one fails, the row gets an error but keeps its mask, so the model need not run again."""
        settings, mask, names = self.settings, self.settings.outputs.here(row["mask_path"]), class_names_of(row)
        try:
            row = row | {"acquired": acquired(item)}
            if settings.outputs.lacks_preview(row):
                row = row | {"preview_path": self._preview(item, plan, mask, names)}
            if settings.labels:
                row = row | self._scores(item, row, mask)
            zones = (
                [_kept(settings.zones.rows(mask, names), settings.zones.columns, mask, "zones")]
                if settings.zones
                else []
            )
            polygons = [_kept(polygon_rows(mask, names), POLYGONS, mask, "polygons")] if settings.polygons else []
        except (ItemError, OSError) as error:
            message = printable(
                str(error) if isinstance(error, ItemError) else f"cannot read {mask}: {gdal_reason(error)}"
            )
            return [[settings.outputs.uploaded(row) | {"error": message}], *self.failure(message)[1:]]
        return [[settings.outputs.uploaded(row)], *polygons, *zones]

    def failure(self, message: str) -> Results:
        return [[{"error": message}]] * self.settings.table_count

    def _preview(self, item: Item, plan: ScenePlan | None, mask: str, names: list[str]) -> str:
        if isinstance(self.family, SegmentFamily):
            options = self.settings.options
            plan = plan or plan_scene(item, self.family, options, self.settings.refinements)
            image = scene_preview(plan, self.family, options.bands, mask, names)
        else:
            image = photo_preview(read_photo(item), mask, names)
        write_png(image, path := preview_beside(mask))
        return path

    def _scores(self, item: Item, row: Row, mask: str) -> Row:
        label = self.settings.labels and self.settings.labels.of(item)
        unmatched: tuple[Row, list[str]] = ({}, ["not scored: no one file in --labels has its name"])
        columns, warnings = scoring.scores(mask, label, self.family.class_names) if label else unmatched
        others = [text for text in row["warnings"] if not text.startswith(scoring.WARNINGS)]
        return {**dict.fromkeys(scoring.COLUMNS), **columns, "warnings": [*others, *warnings]}


def acquired(item: Item) -> datetime | None:
    """A series has the date of its last scene."""
    with gdal_settings():
        return None if is_photo(item) else acquired_at(acquisitions_of(item)[-1], item.name)


def _kept(rows: Iterable[Row], columns: Mapping[str, pa.DataType], mask: str, name: str) -> list[Row]:
    """A scene with no rows gets one empty row, which marks it as done."""
    path = hidden_beside(Path(mask), name)
    try:
        return spilled(rows, columns, path) or [{}]
    except OSError as error:
        if error.errno is None:  # GDAL's, from reading the mask
            raise
        raise WriteFailure(f"Cannot write {path}: {describe(error)}. The masks are saved.") from error


def read_photo(item: Item) -> Image.Image:
    try:
        with open_content(item.parts[0]) as file:
            return read_picture(file).image
    except OSError as error:
        raise ItemError(f"cannot read the file: {describe(error)}") from error

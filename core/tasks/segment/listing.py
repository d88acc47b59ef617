"""From listed files to what a model is run on: scenes, series of dates or photos, within the area."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from mmtool.core.errors import ItemError
from mmtool.core.rasters.dates import dates_of
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.scene import Scene
from mmtool.core.registry.segment_family import SceneReader
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import SceneFinder, acquisitions_of
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest
from mmtool.core.tasks.segment.outputs import is_own_output
from mmtool.core.tasks.segment.planning import area_on, bands_of, needs_of
from mmtool.core.tasks.segment.settings import SegmentSettings

OUTSIDE = "outside --aoi"

Date = tuple[int, int]


def skip_reason(settings: SegmentSettings, path: str) -> str | None:
    """Why a file among the sources is not an input, or None if it is one."""
    if is_own_output(path):
        return "mask"
    if settings.labels and settings.labels.includes(path):
        return "label"
    if settings.combining.mosaics and settings.combining.mosaics.includes(path):
        return "mosaic"
    given = [*settings.refinements.files, *(exposure.path for exposure in settings.combining.exposures)]
    return "baseline, cloud mask, area or exposure" if given and fs.file_id(path) in map(fs.file_id, given) else None


def photos(settings: SegmentSettings, items: Iterator[Item], skipped: Counter[str]) -> Iterator[Item]:
    for item in items:
        if reason := item.name and skip_reason(settings, item.name):
            skipped[reason] += 1
        else:
            yield item


@dataclass(frozen=True)
class SceneLister:
    settings: SegmentSettings
    family: SceneReader
    named: Collection[str]
    tracks_clouds: bool = True

    def __call__(self, items: Iterator[Item], skipped: Counter[str]) -> Iterator[Item]:
        refinements = self.settings.refinements
        finder = SceneFinder(self._skip_reason, self.tracks_clouds, refinements.allow_remote, self.named)
        scenes = finder.scenes(items, skipped)
        for item in self._as_series(scenes) if self.family.frames > 1 else scenes:
            if refinements.aoi and not item.problem and self._misses_area(item):
                skipped[OUTSIDE] += 1
            else:
                yield item

    def _skip_reason(self, path: str) -> str | None:
        return skip_reason(self.settings, path)

    def _misses_area(self, item: Item) -> bool:
        """A scene that cannot be read goes on to its error row."""
        with suppress(ItemError), gdal_settings(), closing(Scene(acquisitions_of(item)[:1])) as scene:
            scene.choose([0])
            return area_on(scene.grid, self.settings.refinements) is None
        return False

    def _as_series(self, items: Iterator[Item]) -> Iterator[Item]:
        """Scenes of one date each are joined by their footprint. That is known only when the listing has ended."""
        by_place: dict[object, dict[str, tuple[Date | None, Item]]] = defaultdict(dict)
        for item in items:
            if not item.problem and (place_date := self._place_and_date(item)):
                by_place[place_date[0]][item.key] = place_date[1], item
            else:
                yield item
        for dated in by_place.values():
            yield self._series(sorted(dated.values(), key=lambda pair: (pair[0] or (0, 0), pair[1].path)))

    def _place_and_date(self, item: Item) -> tuple[object, Date | None] | None:
        """The scene's footprint and date. None if it holds all the dates itself, or less than one date's bands."""
        (acquisition,), needs, given = acquisitions_of(item), needs_of(self.family), self.settings.options.bands
        with suppress(ItemError), gdal_settings(), closing(Scene([acquisition])) as scene:
            with suppress(ItemError):
                bands_of(scene, acquisition.name, needs, given)
                is_one_date = given and len(scene.bands) < len(needs.names) * needs.frames
                if not is_one_date:
                    return None
            scene.choose(bands_of(scene, acquisition.name, replace(needs, frames=1), given).indexes)
            grid, dates = scene.grid, dates_of(scene, acquisition.name, 1)
            corners = [
                f"{side:.7g}" for corner in [(0, 0), (grid.width, grid.height)] for side in grid.transform @ corner
            ]
            place = (str(grid.crs), *corners) if grid.is_placed else (os.path.dirname(item.name), grid.shape)
            return place, dates[0] if dates else None
        return None

    def _series(self, dated: list[tuple[Date | None, Item]]) -> Item:
        items, dates, frames = [item for _, item in dated], [date for date, _ in dated], self.family.frames
        problem = None
        if len(items) != frames:
            problem = (
                f"the model takes {frames} dates, and this footprint has {len(items)}. Name one scene for each date"
            )
        elif None in dates or len(set(dates)) < frames:
            problem = "the order of the dates is not known. Put each one's own in its name, as in field_20240131.tif"
        return Item(
            "|".join(item.path for item in items[: 2 * frames]),
            digest(*(item.key for item in items)) if items[1:] else items[0].key,
            digest(*(item.stamp for item in items)),
            tuple(part for item in items for part in item.parts),
            items[-1].name,
            fields={
                "acquisitions": tuple(acquisitions_of(item)[0] for item in items),
                "catalogued": "".join(item.fields.get("catalogued", "") for item in items),
            },
            problem=problem,
            source=os.path.dirname(items[0].parts[0].path) if problem else "",  # so that the row goes once it is mended
        )

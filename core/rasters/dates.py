"""When a scene was taken."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from itertools import chain

from mmtool.core.rasters.gdal import open_raster
from mmtool.core.rasters.scene import Acquisition, Scene
from mmtool.core.rasters.side_files import landsat_metadata, metadata_text, sentinel_metadata
from mmtool.core.storage.urls import is_url, without_query

_MOMENT = re.compile(
    r"(?<!\d)((?:19|20)\d\d)(?:([-:_.]?)(\d\d)\2(\d\d)|(\d\d\d))(?!\d)"
    r"(?:[Tt ]([012]\d:?[0-5]\d:?[0-5]\d)(?:\.\d+)?([+-]\d\d:\d\d)?)?"
)
_TAGS = (
    *("SENSING_TIME", "PRODUCT_START_TIME", "ZERO_DOPPLER_START_TIME"),
    *("DATE_ACQUIRED", "ACQUISITION_DATE", "DATETIME"),
)
_IN_METADATA = re.compile(
    r'<PRODUCT_START_TIME>([^<]+)|DATE_ACQUIRED = (\S+)(?:\s+SCENE_CENTER_TIME = "?([\d:]+))?',
)


def dates_of(scene: Scene, path: str, frames: int) -> list[tuple[int, int]] | None:
    """(year, day of the year from 1) for each frame: from the bands' descriptions, the tags or the path."""
    first_bands = scene.chosen[:: len(scene.chosen) // frames]
    descriptions = " ".join(band.description for band in first_bands)
    for text in [descriptions, *_tagged(scene.chosen[0].tags()), *_names(path)]:
        if len(moments := list(_moments_in(text))) >= frames:
            return [(moment.year, moment.timetuple().tm_yday) for moment in moments[:frames]]
    return None


def acquired_at(acquisition: Acquisition, listed_as: str) -> datetime | None:
    """From the catalogue, the tags, the product's metadata or a name. Midnight in UTC stands for a date alone."""
    with open_raster(acquisition.rasters[0], allow_remote=acquisition.allow_remote) as dataset:
        tags = dataset.tags() | {name: text for band in acquisition.catalogued[:1] for name, text in band.tags}
    return first_moment(chain(_tagged(tags), _stated(acquisition.name), _names(acquisition.name), _names(listed_as)))


def first_moment(texts: Iterable[str]) -> datetime | None:
    """A number that reads as a day still to come is no date."""
    tomorrow = datetime.now(UTC) + timedelta(1)
    return next((moment for text in texts for moment in _moments_in(text) if moment < tomorrow), None)


def solar_day(moment: datetime, longitude: float) -> date:
    moment = moment.astimezone(UTC)
    return (moment if moment.time() == time() else moment + timedelta(hours=longitude / 15)).date()


def _tagged(tags: Mapping[str, str]) -> list[str]:
    upper = {name.upper(): text for name, text in tags.items()}
    return [upper.get(name, "") for name in _TAGS]


def _names(path: str) -> list[str]:
    folder, name = os.path.split(without_query(path))
    return [name, os.path.basename(folder.removesuffix("/measurement"))]  # where Sentinel-1 keeps its rasters


def _stated(path: str) -> Iterator[str]:
    for file in () if is_url(path) else (landsat_metadata(path), *sentinel_metadata(path)):
        if found := _IN_METADATA.search(metadata_text(file)):
            yield "T".join(filter(None, found.groups()))


def _moments_in(text: str) -> Iterator[datetime]:
    for year, _, month, day, ordinal, clock, zone in _MOMENT.findall(text):
        with suppress(ValueError):
            when = datetime.strptime(year + (ordinal or month + day), "%Y%j" if ordinal else "%Y%m%d")
            yield datetime.fromisoformat(f"{when.date()}T{clock or '00:00'}{zone or 'Z'}")

"""When a scene was taken."""

import os
import re
from contextlib import suppress
from datetime import date, timedelta

from mmtool.core.rasters.scene import Scene

_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)(?:([-:]?)(\d\d)\2(\d\d)|(\d\d\d))(?!\d)")
_TAGS = ("SENSING_TIME", "PRODUCT_START_TIME", "DATE_ACQUIRED", "ACQUISITION_DATE", "DATETIME")


def dates_of(scene: Scene, path: str, frames: int) -> list[tuple[int, int]] | None:
    """(year, day of the year from 1) for each frame: from the bands' descriptions, the tags or the path."""
    tags = {name.upper(): value for name, value in scene.chosen[0].tags().items()}
    first_bands = scene.chosen[:: len(scene.chosen) // frames]
    folder, name = os.path.split(path)
    texts = [" ".join(band.description for band in first_bands), *(tags.get(tag, "") for tag in _TAGS)]
    for text in [*texts, name, os.path.basename(folder)]:
        if len(dates := _dates_in(text)) >= frames:
            return [(day.year, day.timetuple().tm_yday) for day in dates[:frames]]
    return None


def _dates_in(text: str) -> list[date]:
    dates = []
    for year, _, month, day, ordinal in _DATE.findall(text):
        with suppress(ValueError):
            if not ordinal:
                dates.append(date(int(year), int(month), int(day)))
            elif 1 <= int(ordinal) <= 366:
                dates.append(date(int(year), 1, 1) + timedelta(int(ordinal) - 1))
    return dates

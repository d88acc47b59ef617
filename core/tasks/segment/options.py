"""What the user asks of a segmentation model."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from mmtool.core.errors import require
from mmtool.core.flags.segment import ReadingFlags

MAX_TILE = 8192
NODATA = 255


def band_list(bands: str | Iterable[str | int] | None) -> tuple[str, ...]:
    return tuple(str(band).strip() for band in (bands.split(",") if isinstance(bands, str) else bands or ()))


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(ReadingFlags):
    """The flags, checked, with `bands` as a tuple of words."""

    def __post_init__(self) -> None:
        numbers = [word for word in self.bands if re.fullmatch(r"-?\d+", word)]
        require(all(self.bands), "--bands is a list with commas, such as 2,3,4,9,12,13.")
        require(all(int(word) > 0 for word in numbers), "--bands counts from 1, as GDAL and QGIS do.")
        require(len(numbers) in (0, len(self.bands)), "--bands takes numbers or names, not both.")
        require(self.scale is None or 0 < self.scale < math.inf, "--scale must be above 0, such as 0.0001.")
        require(self.offset is None or math.isfinite(self.offset), "--offset must be a number, such as -0.1.")
        require(1 <= self.tile <= MAX_TILE, f"--tile must be from 1 to {MAX_TILE}.")
        require(0 <= (self.overlap or 0) < self.tile, "--overlap must be 0 or more, and less than --tile.")
        require(
            re.fullmatch(r"\d+(\.\d+){1,2}", self.terratorch_version or "0.0"),
            "--terratorch-version must be a version such as 1.2.11.",
        )

    @property
    def trained_with(self) -> tuple[int, ...] | None:
        return (*map(int, self.terratorch_version.split(".")), 0)[:3] if self.terratorch_version else None

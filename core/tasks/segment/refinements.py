"""The flags that decide a mask besides the model: clouds, the area, the threshold, specks and the baseline."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError, UsageError, require
from mmtool.core.flags.segment import MappingFlags
from mmtool.core.loading.fingerprint import fingerprint
from mmtool.core.rasters import vrt
from mmtool.core.rasters.gdal import gdal_settings, open_raster
from mmtool.core.rasters.placing import Placer
from mmtool.core.rasters.side_files import fingerprint as side_fingerprint
from mmtool.core.rasters.side_files import side_files
from mmtool.core.rasters.tiling import Floats
from mmtool.core.rasters.vectors import Features, box_features, read_features, vector_file
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Footer

OTSU = "otsu"
_BINS = 2000
_LEAST_SEPARATION = 0.7
"""The least ratio of between-class to total variance. A single bell curve, cut in two, gives 0.64."""

_AUTO, _NONE = "auto", "none"


@dataclass(frozen=True)
class Threshold:
    level: float | None
    """None means that Otsu's method picks the level for each scene."""
    class_name: str = ""

    @classmethod
    def parse(cls, value: str | float) -> "Threshold":
        name, _, text = str(value).rpartition("=")
        try:
            level = None if text.strip().lower() == OTSU else float(text)
        except ValueError:
            raise UsageError(f"--threshold takes a number, otsu, or CLASS=NUMBER, and not {value!r}.") from None
        require(level is None or level < 1, "--threshold must be below 1.")
        return cls(level, name.strip())

    @property
    def setting(self) -> str | float:
        level = OTSU if self.level is None else self.level
        return f"{self.class_name}={level}" if self.class_name else level

    def bound(self, class_names: Sequence[str], is_index: bool) -> "Cut":
        numbers = {name.casefold(): n for n, class_name in enumerate(class_names) for name in (str(n), class_name)}
        number = numbers.get(self.class_name.casefold() or ("1" if len(class_names) == 2 else ""))
        if number is None or (is_index and number != 1):
            listed = ", ".join(class_names[is_index:][:20])
            raise UsageError(f"--threshold needs one of the classes {listed}, as in '{class_names[-1]}=0.3'.")
        least, kind = (-1, "an index") if is_index else (0, "a probability")
        require(self.level is None or self.level > least, f"--threshold is {kind}: above {least}, and below 1.")
        return Cut(number, self.level, is_index)


@dataclass(frozen=True)
class Cut:
    """A pixel is of class `number` where its value is above the level, and else of the likeliest other class."""

    number: int
    level: float | None
    is_index: bool

    def split(self, scores: Floats) -> tuple[Floats, NDArray[np.uint8]]:
        """Each pixel's value to compare with the level, and its likeliest class other than `number`."""
        others = scores.copy()
        others[self.number] = -np.inf
        return (scores[1] if self.is_index else softmax(scores)[self.number]), first_largest(others)

    def by_otsu(self, batches: Iterable[Floats]) -> tuple[float, list[str]]:
        """Otsu's threshold for these values. If they form only one group, the default level and a warning."""
        lowest, default_level = (-1.0, 0.0) if self.is_index else (0.0, 0.5)
        unimodal_warning = [f"the ground is of one kind, so the threshold is {default_level:g} and not Otsu's"]
        counts = sum(
            (np.histogram(values.clip(lowest, 1), _BINS, (lowest, 1))[0] for values in batches), np.zeros(_BINS)
        )
        edges = np.linspace(lowest, 1, _BINS + 1)
        if np.count_nonzero(counts) < 2:
            return default_level, unimodal_warning if counts.any() else []
        shares, centres = counts / counts.sum(), (edges[:-1] + edges[1:]) / 2
        mean, below, moment = shares @ centres, shares.cumsum()[:-1], (shares * centres).cumsum()[:-1]
        is_split = (counts.cumsum()[:-1] > 0) & (counts.cumsum()[:-1] < counts.sum())
        between = np.divide((mean * below - moment) ** 2, below * (1 - below), np.zeros(_BINS - 1), where=is_split)
        best = np.flatnonzero(np.isclose(between, between.max(), rtol=1e-12, atol=0))
        best_bin = int(best[len(best) // 2])  # the middle of a gap between the groups
        level = round(float(edges[best_bin + 1]), 6)
        lower, upper = moment[best_bin] / below[best_bin], (mean - moment[best_bin]) / (1 - below[best_bin])
        is_one_group = between[best_bin] < _LEAST_SEPARATION * (shares @ (centres - mean) ** 2)
        return (default_level, unimodal_warning) if is_one_group or not lower < default_level < upper else (level, [])


def softmax(scores: Floats) -> Floats:
    odds = np.exp(scores - scores.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))


def first_largest(scores: Floats) -> NDArray[np.uint8]:
    """argmax over the first axis, where numpy's own is several times slower."""
    best, classes = scores[0], np.zeros(scores.shape[1:], np.uint8)
    for number in range(1, len(scores)):
        np.putmask(classes, scores[number] > best, number)
        best = np.maximum(best, scores[number])
    return classes


@dataclass(frozen=True)
class GivenRaster:
    path: str
    setting: str
    """It stands for the content, so the file may move."""

    @classmethod
    def open(cls, named: AnyPath, flag: str, allow_remote: bool) -> "GivenRaster":
        path = os.path.expanduser(named)
        require(fs.is_file(path), f"No such file for {flag}: {path}.")
        try:
            with gdal_settings():
                open_raster(path, allow_remote=allow_remote).close()
            files = [path, *(vrt.local_sources(path, allow_remote=allow_remote) if vrt.is_vrt(path) else [])]
        except ItemError as error:
            raise UsageError(f"Cannot use {path} for {flag}: {error}.") from error
        hashes = [*(fingerprint(Path(file)) for file in files), side_fingerprint(side_files([path], ""))]
        return cls(path, f"file {digest(*hashes)[:12]}")


@dataclass(frozen=True)
class Area:
    placer: Placer
    setting: str | list[float]
    path: str | None = None

    @property
    def features(self) -> Features:
        return self.placer.features

    @classmethod
    def parse(cls, given: AnyPath | Sequence[float]) -> "Area":
        words = os.fspath(given).split(",") if isinstance(given, str | os.PathLike) else list(given)
        with suppress(ValueError):
            bounds = [float(word) for word in words]
            require(len(bounds) == 4, "--aoi takes a file, or four numbers: west,south,east,north.")
            return cls(Placer(box_features(bounds)), bounds)
        named = ",".join(map(str, words))
        features = read_features(named, "--aoi")
        return cls(Placer(features), f"file {features.fingerprint[:12]}", vector_file(named)[0])


@dataclass(frozen=True)
class Refinements:
    uses_own_layers: bool = True
    """Whether clouds are masked by the product's own layer."""
    cloud_mask: GivenRaster | None = None
    aoi: Area | None = None
    baseline: tuple[GivenRaster, ...] = ()
    threshold: Threshold | None = None
    min_area: float | None = None
    allow_remote: bool = False

    @classmethod
    def parse(cls, flags: MappingFlags) -> "Refinements":
        cloud_mask, min_area, allow_remote = flags.cloud_mask, flags.min_area, flags.allow_remote_vrt
        require(min_area is None or 0 <= min_area < math.inf, "--min-area is in square metres, such as 1000.")
        is_switch = cloud_mask is None or isinstance(cloud_mask, bool)
        return cls(
            cloud_mask in (None, True),
            None if is_switch else GivenRaster.open(str(cloud_mask), "--cloud-mask", allow_remote),
            None if flags.aoi is None else Area.parse(flags.aoi),
            tuple(GivenRaster.open(path, "--baseline", allow_remote) for path in flags.baseline),
            None if flags.threshold is None else Threshold.parse(flags.threshold),
            float(min_area) if min_area else None,
            allow_remote,
        )

    @property
    def files(self) -> list[str]:
        return [file.path for file in (self.cloud_mask, self.aoi, *self.baseline) if file and file.path]

    def settings(self, stored: Footer | None) -> dict[str, Any]:
        clouds: str | None = self.cloud_mask.setting if self.cloud_mask else _AUTO if self.uses_own_layers else _NONE
        if stored and stored.get("cloud_mask") is None and not self.cloud_mask:
            clouds = None  # a table from before clouds were masked takes new scenes with a mask or without
        return {
            "cloud_mask": clouds,
            "aoi": self.aoi and self.aoi.setting,
            "baseline": ", ".join(sorted({mask.setting for mask in self.baseline})) or None,
            "threshold": self.threshold and self.threshold.setting,
            "min_area": self.min_area,
        }

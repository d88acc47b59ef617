"""The flags that decide a mask besides the model: clouds, the area, the threshold, specks and the baseline."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmtool.core.errors import ItemError, UsageError, require
from mmtool.core.flags.segment import MappingFlags
from mmtool.core.loading.fingerprint import fingerprint
from mmtool.core.rasters import vrt
from mmtool.core.rasters.gdal import gdal_settings, open_raster
from mmtool.core.rasters.placing import Placer
from mmtool.core.rasters.side_files import fingerprint as side_fingerprint
from mmtool.core.rasters.side_files import side_files
from mmtool.core.rasters.vectors import box_features, read_features, vector_file
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Footer
from mmtool.core.tasks.segment.threshold import Threshold

_AUTO, _NONE = "auto", "none"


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

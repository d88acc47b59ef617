"""Open water in Sentinel-1: calm water mirrors the pulse away, so it is darker than land in both polarisations.

The steps are those of the operational services (Martinis et al. 2009 and 2015): one level for the scene, from the
tiles that show both water and land, and then a shore that grows into pixels up to a decibel brighter.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy import ndimage

from mmtool.core.rasters.tiling import Floats
from mmtool.core.registry.segment_family import PixelRule, SceneFilter

FIXED_LEVEL = -22.0
"""For the mean of VV and VH in decibels. It is cautious, since it is for scenes that may have no water at all."""
_SPECKLE_WINDOW = 5
_GROWTH_DECIBELS, _GROWTH_PIXELS = 1.0, 5
_LEAST_SEPARATION = 0.75
"""The ratio of between-class to total variance. One bell curve gives 0.64, and an even slope 0.75."""
_LEAST_SHARE, _LEAST_COVER, _LEAST_PIXELS = 0.1, 0.8, 1000
"""Of a tile: its smaller group, its pixels with data, and its size."""
_BRIGHTEST_WATER, _DARKEST_LAND = -21.0, -19.0
"""For a group's mean. Bare fields beside a forest are two groups too, and so are calm and rough water."""


class RadarWater(PixelRule):
    presets: ClassVar[Mapping[str, str | Mapping[str, Any]]] = {"sar": {"model_type": "radar_water"}}
    class_names = ("no water", "water")
    bands = layout = ("VV", "VH")
    reads_decibels = True

    @classmethod
    def accepts(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "radar_water"

    def filter_for(self, tiles: Iterable[Floats], level: float | None) -> SceneFilter:
        warnings = []
        if level is None:
            smooth = (tile for tile in map(_despeckled, tiles) if np.isfinite(tile).mean() >= _LEAST_COVER)
            values = (tile[np.isfinite(tile)] for tile in smooth if tile.size >= _LEAST_PIXELS)
            if bimodal := list(filter(_shows_water_and_land, values)):
                level = round(_otsu(np.concatenate(bimodal)), 2)
            else:
                level = FIXED_LEVEL
                warnings.append(f"no tile shows both water and land, so the threshold is the fixed {level:g} dB")
        return SceneFilter(_SPECKLE_WINDOW // 2 + _GROWTH_PIXELS, partial(_above_water, level), level, warnings)

    def logits(self, bands: Floats) -> Floats:
        return np.stack([np.zeros_like(bands[0]), -bands[0]])


def _despeckled(decibels: Floats) -> Floats:
    """The mean over both bands and a window. Pixels without data stay out of it."""
    has_data = np.isfinite(mean := decibels.mean(axis=0))
    sums = np.stack([np.where(has_data, mean, 0), has_data.astype(np.float32)])
    for axis in (1, 2):
        sums = ndimage.correlate1d(sums, np.ones(_SPECKLE_WINDOW), axis, mode="constant")
    smooth: Floats = np.divide(sums[0], sums[1], np.full_like(mean, np.nan), where=has_data)
    return smooth


def _above_water(level: float, decibels: Floats) -> Floats:
    """By how many decibels each pixel is too bright for water."""
    excess = _despeckled(decibels) - np.float32(level)
    shore = ndimage.binary_dilation(excess < 0, iterations=_GROWTH_PIXELS, mask=excess < _GROWTH_DECIBELS)
    excess[shore] -= _GROWTH_DECIBELS
    return np.nan_to_num(excess[None], copy=False)


def _otsu(values: Floats) -> float:
    """Halfway between the means of the two groups that lie furthest apart."""
    ordered = np.sort(values).astype(float)
    counts, sums = np.arange(1, len(ordered)), ordered.cumsum()
    dark, bright = sums[:-1] / counts, (sums[-1] - sums[:-1]) / counts[::-1]
    best = (counts * counts[::-1] * (bright - dark) ** 2).argmax()
    return float(dark[best] + bright[best]) / 2


def _shows_water_and_land(values: Floats) -> bool:
    is_dark = values < _otsu(values)
    if not _LEAST_SHARE <= (share := is_dark.mean()) <= 1 - _LEAST_SHARE:
        return False
    dark, bright = values[is_dark].mean(), values[~is_dark].mean()
    is_split = share * (1 - share) * (bright - dark) ** 2 > _LEAST_SEPARATION * values.var()
    return bool(is_split and dark < _BRIGHTEST_WATER and bright > _DARKEST_LAND)

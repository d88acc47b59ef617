"""Deciding, once for a radar scene, how its numbers become decibels."""

import os
import re

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.clouds import Clouds, Cover
from mmtool.core.rasters.grid import Box
from mmtool.core.rasters.reflectance import Evidence, Scaling, from_tags
from mmtool.core.rasters.scene import Scene

_RAW_NAME = re.compile(r"s1[a-d]-(iw|ew|s\d)\d?-(grd|slc)-")
_WHERE_TO_GET = (
    "Get it terrain-corrected (RTC): OPERA RTC-S1 or HyP3 at search.asf.alaska.edu, or sentinel-1-rtc on the "
    "Planetary Computer"
)
_NOISE_FLOOR = -35.0
"""In decibels. Removing thermal noise leaves values near 0 on calm water, whose logarithm would outweigh all others."""
_LEAST_POLARISATION_GAP = 4.5
"""In decibels, VH on bright ground is 5 to 10 below VV. Amplitude that is read as power shows half that gap."""


def refuse_raw(path: str) -> None:
    if _RAW_NAME.match(os.path.basename(path)):
        raise ItemError(f"the scene is raw Sentinel-1, neither calibrated nor laid on the terrain. {_WHERE_TO_GET}")


def to_decibels(evidence: Evidence, scale: float | None, offset: float | None) -> Scaling:
    """`scale` and `offset` are the user's."""
    if evidence.scene.grid.gcps:
        raise ItemError(f"the scene is still in the radar's geometry, so its water would be misplaced. {_WHERE_TO_GET}")
    count = len(evidence.scene.chosen)
    scaling = from_tags(evidence.scene) or Scaling([1.0] * count, [0.0] * count, "")
    if scale is not None or offset is not None:
        scaling = Scaling([scale or 1.0] * count, [offset or 0.0] * count, "--scale")
    if not evidence.sample.size:
        return Scaling(scaling.scale, scaling.offset, "no data")
    typical = np.median(scaling.apply(evidence.sample), axis=1)
    scaling.is_power = bool(typical.max() > 0)
    if not -50 < typical.min() <= typical.max() <= 2 or (scaling.is_power and typical.min() < -1):
        raise ItemError(
            f"the values are around {typical.mean():.4g}, which is neither decibels nor linear power. If they are "
            f"scaled, give --scale, such as 0.01. If they are raw counts: {_WHERE_TO_GET}"
        )
    cross, like = np.sort(np.median(scaling.apply(evidence.sample), axis=1))[[0, -1]]
    if scaling.is_power and scale is None and cross > -15 and like - cross < _LEAST_POLARISATION_GAP:
        raise ItemError("the values look like amplitude. Square them; or, if they are linear power, add --scale 1")
    scaling.how = "; ".join(filter(None, [scaling.how, "linear power" if scaling.is_power else "decibels"]))
    return scaling


def read_decibels(scene: Scene, masks: Clouds, scaling: Scaling, box: Box) -> NDArray[np.float32]:
    """(bands, height, width). NaN where there is no data, layover or shadow, and beyond the scene's edges."""
    inside = box.within(scene.grid.box)
    pixels = scene.read(*inside)
    values = np.maximum(scaling.apply(pixels.values), np.float32(_NOISE_FLOOR))
    values[:, ~pixels.valid().all(axis=0) | (masks.read(inside) != Cover.NONE)] = np.nan
    whole = np.full((len(values), box.height, box.width), np.nan, np.float32)
    whole[:, *inside.slices_in(box)] = values
    return whole

"""Whether Sentinel-2 values hold the 1000 that processing baseline 04.00 and later add to each."""

import os
import re

import numpy as np

from mmtool.core.rasters.band_names import is_sentinel_2
from mmtool.core.rasters.evidence import Evidence
from mmtool.core.rasters.scene import Scene
from mmtool.core.rasters.side_files import metadata_text, sentinel_metadata, tile_baseline

_BLACK = (950, 1250)
"""The range of the cirrus band, and of water in the infrared, when the offset is present."""
_NOISE, _PROOF = 0.005, 0.02
"""Fractions of values too low to include the offset: bad pixels explain up to _NOISE, and over _PROOF rules it out."""


def sentinel_offset(evidence: Evidence, *, is_tagged: bool) -> tuple[bool | None, str]:
    """Whether the values include the offset (None if undecided), and the source of that answer, if worth reporting.

    `is_tagged` means that the bands' scale and offset tags state the offset. The date is no evidence: older scenes have
    been reprocessed with the offset, and newer ones are redistributed without it.
    """
    scene, path = evidence.scene, evidence.path
    if not is_tagged and re.search(r"HLS\.?[SL]30|\(Raw\)", os.path.basename(path)):  # whatever their tags say
        return False, ""
    source, is_stated = ("its tags", True) if is_tagged else _stated(scene, path) or ("", False)
    if source and not is_stated:
        return False, ""
    # Reflectance is never much below 0. Over dark water, atmospheric correction can take the infrared to -0.04.
    too_low = (evidence.sample < np.where(evidence.is_visible, 800, 500)[:, None]).mean()
    cirrus = evidence.cirrus()
    black = float(np.percentile(cirrus, 5)) if cirrus is not None and cirrus.size else None
    if black is not None and _BLACK[0] <= black <= _BLACK[1]:
        return True, source or "the cirrus band"
    if (black is not None and black < 800) or too_low > (_PROOF if is_stated else _NOISE):
        return False, source
    if is_stated:
        return True if too_low <= _NOISE else None, source
    is_sentinel = is_sentinel_2([band.description for band in scene.bands], path)
    if _has_lifted_water(evidence):
        return (True, "its water") if is_sentinel else (None, "")
    return None if is_sentinel else False, ""


def _has_lifted_water(evidence: Evidence) -> bool:
    """Whether water, which is black in the infrared, reads about 1000 there.

    Water is detected by being darker in the infrared than in visible light. Of dry ground, only snow is too.
    """
    visible, infrared = evidence.sample[evidence.is_visible], evidence.sample[~evidence.is_visible]
    if not visible.size or not infrared.size:
        return False
    is_water = (visible.max(axis=0) > infrared.max(axis=0)) & (visible.min(axis=0) < 3500)
    darkest = infrared.min(axis=0)[is_water]
    return bool(is_water.mean() > _NOISE and _BLACK[0] <= np.percentile(darkest, 5) <= _BLACK[1])


def _stated(scene: Scene, path: str) -> tuple[str, bool] | None:
    """The tag, file or name that states whether there is an offset, and what it states."""
    band = scene.chosen[0]
    tags = {name.upper(): value for name, value in (band.tags() | band.dataset.tags(band.index)).items()}
    for name, value in tags.items():
        if "OFFSET_APPLIED" in name and value.lower() == "true":
            return f"the tag {name}", False
    for name, value in tags.items():
        if re.search(r"(BOA|RADIO)_ADD_OFFSET", name):
            return f"the tag {name}", "1000" in value
    for name, value in tags.items():
        if name.endswith("PROCESSING_BASELINE") and (number := re.search(r"\d\d?(?=\.?\d\d)", value)):
            return f"the tag {name}", int(number[0]) >= 4
    for metadata in sentinel_metadata(path):
        if text := metadata_text(metadata):
            return os.path.basename(metadata), re.search(r"_ADD_OFFSET[^>]*>-1000<", text) is not None
    if tile := tile_baseline(path):
        return os.path.basename(tile[0]), tile[1] >= 4
    baseline = re.search(r"MSIL(?:1C|2A)_\d{8}T\d{6}_N(\d\d)\d\d", os.path.abspath(path))
    return ("the product's name", int(baseline[1]) >= 4) if baseline else None

"""Whether Sentinel-2 values hold the 1000 that processing baseline 04.00 and later add to each."""

import os
import re

import numpy as np

from mmtool.core.rasters.band_names import SENTINEL_2, label_of, sensor_of
from mmtool.core.rasters.dates import dates_of
from mmtool.core.rasters.evidence import Evidence
from mmtool.core.rasters.scene import Scene
from mmtool.core.rasters.side_files import metadata_text, sentinel_metadata, tile_baseline

_FIRST_DAY = (2022, 25)
"""Of baseline 04.00. Older dates have since been processed again, and may have the offset too."""
_BLACK = (950, 1250)
"""What clear water in the infrared, and the cirrus band, read with the offset."""


TOO_LOW = "shows an offset of 1000, but the values seem too low to still hold it; if they do, add --offset -1000"


def could_hold_offset(evidence: Evidence) -> bool:
    """Reflectance is never much below 0. Over dark water, a correction for the air can take the infrared to -0.04."""
    floors, cirrus = np.where(evidence.is_visible, 800, 500)[:, None], evidence.cirrus
    has_dark_cirrus = cirrus is not None and cirrus.size and np.median(cirrus) < 800
    return not has_dark_cirrus and (evidence.sample < floors).mean() <= 0.005


def sentinel_offset(evidence: Evidence) -> tuple[str | None, str | None]:
    """What shows that the offset is to be removed, and a warning."""
    scene, path, cirrus = evidence.scene, evidence.path, evidence.cirrus
    if re.search(r"HLS\.?[SL]30|\(Raw\)", os.path.basename(path)):  # harmonised, though the tags may say otherwise
        return None, None
    source, has_offset = _stated(scene, path) or ("", False)
    if not could_hold_offset(evidence):
        return None, f"{source} {TOO_LOW}" if has_offset else None
    if cirrus is not None and cirrus.size and _BLACK[0] <= np.percentile(cirrus, 5) <= _BLACK[1]:
        return source if has_offset else "the cirrus band", None
    if source or not _is_sentinel(scene, path):
        return source if has_offset else None, None
    if (dates := dates_of(scene, path, 1)) and dates[0] >= _FIRST_DAY:
        return "its date", "by its date and values it has the offset of 1000, which is removed; if not, add --offset 0"
    infrared = evidence.sample[~evidence.is_visible]
    if infrared.size and _BLACK[0] <= np.percentile(infrared, 1, axis=1).min() <= _BLACK[1]:
        return None, "no value is far below 1000; if they hold Sentinel-2's offset, add --offset -1000"
    return None, None


def _is_sentinel(scene: Scene, path: str) -> bool:
    labels = {label_of(band.description) for band in scene.bands}
    return sensor_of(path) is SENTINEL_2 or bool(labels & {"B8A", "B11", "B12"}) or len(scene.bands) in (12, 13)


def _stated(scene: Scene, path: str) -> tuple[str, bool] | None:
    """Where it is said, and whether there is an offset."""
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

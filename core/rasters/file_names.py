"""Parsing the file names of a scene that has one file for each band."""

import os
import re
from typing import NamedTuple

from mmtool.core.storage.urls import without_query

_NUMBERED = r"(?:SR_)?B(?:0?[1-9]|1[0-2]|8A)"
_WORDED = r"coastal|blue|green|red|rededge[1-3]|nir|nir0[89]|swir[12]|swir16|swir22"
_CLOUDS = r"Fmask4?|SCL|QA_PIXEL|udm2|QA60|MSK_CLASSI(?:_B00)?"
_OTHERS = (
    r"[SV][AZ]A|TCI|AOT|WVP|PVI|visual|QA_[A-Z]+|ATMOS_OPACITY|CLOUD_QA|VCID_[12]|ST_[A-Z0-9]+|MSK_[A-Z]{6}(?:_B..)?"
    r"|(?:True|False)_colou?r|Scene_classification_map|udm"
)
_RESOLUTION_FOLDER = re.compile(r"R\d+m")


class Layer(NamedTuple):
    """`T33UUP_B03_10m_clip.tif` has the prefix `T33UUP_`, the name `B03` and the suffix `_clip`."""

    prefix: str
    name: str
    metres: int
    suffix: str
    kind: str
    """band, clouds or other."""


def _pattern(names: str, *, has_suffix: bool) -> re.Pattern[str]:
    prefix, suffix = (r"(?:.*[._-])??", r"[._ (-].*") if has_suffix else (r"(?:.*?[._-])??", "")
    whole = rf"(?P<prefix>{prefix})(?P<name>{names})(?:_(?P<metres>\d+)m)?(?P<suffix>{suffix})\.(?:tiff?|jp2)"
    return re.compile(whole, re.IGNORECASE | re.DOTALL)


_PATTERNS = [
    (kind, _pattern(names, has_suffix=has_suffix))
    for has_suffix in (False, True)
    for kind, names in [("clouds", _CLOUDS), ("other", _OTHERS), ("band", _NUMBERED), ("band", _WORDED)]
]


def layer_of(path: str) -> Layer | None:
    for kind, pattern in _PATTERNS:
        if match := pattern.fullmatch(os.path.basename(without_query(path))):
            prefix, name = match["prefix"], match["name"]
            if kind == "band" and prefix.upper().endswith("SR_") and name[0] in "Bb" and name[1].isdecimal():
                prefix, name = prefix[:-3], prefix[-3:] + name
            return Layer(prefix, name, int(match["metres"] or 0), match["suffix"], kind)
    return None


def is_resolution_folder(name: str) -> bool:
    """Sentinel-2 L2A keeps one scene in R10m, R20m and R60m."""
    return _RESOLUTION_FOLDER.fullmatch(name) is not None


def scene_folder(path: str) -> str:
    folder = os.path.dirname(path)
    return os.path.dirname(folder) if is_resolution_folder(os.path.basename(folder)) else folder

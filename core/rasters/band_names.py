"""What satellites, catalogues and people call their bands and band files. The common names here are TerraTorch's."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from mmtool.core.storage.urls import without_query

_NUMBERED = r"(?:SR_)?B(?:0?[1-9]|1[0-2]|8A)"
_WORDED = r"coastal|blue|green|red|rededge[1-3]|nir|nir0[89]|swir[12]|swir16|swir22|VV|VH"
_CLOUDS = r"Fmask4?|SCL|QA_PIXEL|udm2|QA60|MSK_CLASSI(?:_B00)?|ls_map|layover_shadow_mask|(?<=_v\d\.\d_)mask"
_OTHERS = (
    r"[SV][AZ]A|TCI|AOT|WVP|PVI|visual|QA_[A-Z]+|ATMOS_OPACITY|CLOUD_QA|VCID_[12]|ST_[A-Z0-9]+|MSK_[A-Z]{6}(?:_B..)?"
    r"|(?:True|False)_colou?r|Scene_classification_map|udm"
    r"|(?<=_G_[a-z]{6}_[0-9A-F]{4}_)(?:dem|inc_map|area|rgb)|(?:local_)?incidence_angle"  # beside radar
)
_RESOLUTION_FOLDER = re.compile(r"R\d+m")


def _numbered(text: str) -> dict[str, str]:
    return {f"B{number}": name for number, name in (pair.split("=") for pair in text.split())}


SENTINEL_2 = _numbered(
    "1=COASTAL_AEROSOL 2=BLUE 3=GREEN 4=RED 5=RED_EDGE_1 6=RED_EDGE_2 7=RED_EDGE_3 8=NIR_BROAD 8A=NIR_NARROW "
    "9=WATER_VAPOR 10=CIRRUS 11=SWIR_1 12=SWIR_2"
)
LANDSAT_8 = _numbered(
    "1=COASTAL_AEROSOL 2=BLUE 3=GREEN 4=RED 5=NIR_NARROW 6=SWIR_1 7=SWIR_2 8=PAN 9=CIRRUS "
    "10=THERMAL_INFRARED_1 11=THERMAL_INFRARED_2"
)
LANDSAT_7 = _numbered("1=BLUE 2=GREEN 3=RED 4=NIR_BROAD 5=SWIR_1 6=THERMAL_INFRARED_1 7=SWIR_2 8=PAN")
OPTICAL = frozenset([*SENTINEL_2.values(), "PAN"])
SIX_BANDS = ("BLUE", "GREEN", "RED", "NIR_NARROW", "SWIR_1", "SWIR_2")
VISIBLE = ("BLUE", "GREEN", "RED")
STAND_INS = {"NIR_NARROW": "NIR_BROAD", "NIR_BROAD": "NIR_NARROW"}
LEAST_LANDSAT_COUNT = 6000
"""Black is 7273 in Level-2, and 5000 in Level-1. On a scale of 0..10000, no cloud is this bright in every band."""
PLANET = {
    4: ("BLUE", "GREEN", "RED", "NIR_BROAD"),
    5: ("BLUE", "GREEN", "RED", "RED_EDGE_1", "NIR_BROAD"),
    8: ("COASTAL_AEROSOL", "BLUE", "GREEN_1", "GREEN", "YELLOW", "RED", "RED_EDGE_1", "NIR_BROAD"),
}
"""The band order of Planet's analytic products, keyed by band count."""

_WORDS = {name.replace("_", "").lower(): name for name in [*SENTINEL_2.values(), *LANDSAT_8.values()]} | {
    "coastal": "COASTAL_AEROSOL",
    "coastalblue": "COASTAL_AEROSOL",
    "greeni": "GREEN_1",
    "greenii": "GREEN",
    "nir": "NIR_BROAD",
    "nearinfrared": "NIR_BROAD",
    "nir08": "NIR_NARROW",
    "narrownir": "NIR_NARROW",
    "nir09": "WATER_VAPOR",
    "swir16": "SWIR_1",
    "swir22": "SWIR_2",
    "rededge": "RED_EDGE_1",
    "rededge4": "NIR_NARROW",
}
_SENSORS = [
    (re.compile(rf"(?<![A-Z0-9])(?:{pattern})", re.IGNORECASE), sensor)
    for pattern, sensor in [
        (r"L[CO]0[89]_|HLS\.?L30\.|L0[89]\.\d{3}_|Landsat[_ -]?[89]", LANDSAT_8),
        (r"L[ET]0[457]_|L0[457]\.\d{3}_|Landsat[_ -]?[457]", LANDSAT_7),
        (r"S2[A-D]_|HLS\.?S30\.|T\d\d[A-Z]{3}_|Sentinel[_ -]?2", SENTINEL_2),
    ]
]
_RADAR = re.compile(r"(?<![A-Za-z0-9])(?:(?i:VV|VH|HH|HV|sigma0|gamma0)(?![A-Za-z0-9])|S1[A-D]_(?:IW|EW|S[1-6]))")


def label_of(text: str) -> str | None:
    """A common name such as SWIR_1, or a number such as B8A, from any spelling or longer description."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    for word in words:
        if number := re.fullmatch(r"b0?([1-9]|1[0-2]|8a)", word):
            return f"B{number[1].upper()}"
    for length in (3, 2, 1):  # "red edge 1" before "red"
        for start in range(len(words)):
            if name := _WORDS.get("".join(words[start : start + length])):
                return name
    return None


def polarisation_of(text: str) -> str | None:
    """VV or VH, from a description such as Gamma0_VV_db."""
    found = set(re.findall(r"[A-Z]+", text.upper())) & {"VV", "VH"}
    return found.pop() if len(found) == 1 else None


def sensor_of(file_name: str) -> dict[str, str] | None:
    """The band table of the satellite named in the path. The file name takes precedence over the folder names."""
    texts = os.path.basename(file_name), file_name
    return next((sensor for text in texts for pattern, sensor in _SENSORS if pattern.search(text)), None)


def common_names(descriptions: Sequence[str], file_name: str) -> list[str | None]:
    """Raises ValueError where the same numbers would mean other bands on another satellite."""
    labels = [label_of(text) for text in descriptions]
    numbers = set(labels) & set(SENTINEL_2)
    if labels.count("GREEN") == 2 and len(labels) == len(PLANET[8]) and labels[2:4] == ["GREEN"] * 2:
        labels[2] = "GREEN_1"  # Planet's two green bands, in a spelling that _WORDS lacks
    sensor = sensor_of(file_name)
    if numbers & {"B8A", "B12"}:
        sensor = SENTINEL_2
    elif sensor is None and any(re.match(r"SR_B\d", text, re.IGNORECASE) for text in descriptions):
        sensor = LANDSAT_7 if {"B1", "B5", "B7"} <= numbers and "B6" not in numbers else LANDSAT_8
    elif sensor is None and {"B5", "B7"} <= numbers:
        raise ValueError("these band numbers could be Landsat's or Sentinel-2's")
    return [(sensor or SENTINEL_2).get(label, label) if label else None for label in labels]


def is_radar(text: str) -> bool:
    """Whether a band description or a file name indicates radar data."""
    return _RADAR.search(text) is not None


def is_sentinel_2(descriptions: Sequence[str], file_name: str) -> bool:
    """Whether the values are Sentinel-2 counts as ESA delivers them. HLS and the Copernicus Browser convert them."""
    if re.search(r"HLS\.?[SL]30|\(Raw\)", os.path.basename(file_name)):
        return False
    if sensor := sensor_of(file_name):
        return sensor is SENTINEL_2
    return bool({*map(label_of, descriptions)} & {"B8A", "B11", "B12"}) or len(descriptions) in (12, 13)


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

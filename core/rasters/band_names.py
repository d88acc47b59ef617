"""What satellites, catalogues and people call their bands. The common names here are TerraTorch's."""

import re
from collections.abc import Sequence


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
STAND_INS = {"NIR_NARROW": "NIR_BROAD", "NIR_BROAD": "NIR_NARROW"}
LAYOUTS = {
    13: ("13-band Sentinel-2 L1C", tuple(SENTINEL_2.values())),
    12: ("12-band Sentinel-2 L2A", tuple(name for name in SENTINEL_2.values() if name != "CIRRUS")),
}

_WORDS = {name.replace("_", "").lower(): name for name in [*SENTINEL_2.values(), *LANDSAT_8.values()]} | {
    "coastal": "COASTAL_AEROSOL",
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
    (re.compile(r"(?<![A-Z0-9])(L[CO]0[89]_|HLS\.L30\.)", re.IGNORECASE), LANDSAT_8),
    (re.compile(r"(?<![A-Z0-9])L[ET]0[457]_", re.IGNORECASE), LANDSAT_7),
    (re.compile(r"(?<![A-Z0-9])(S2[A-D]_|HLS\.S30\.|T\d\d[A-Z]{3}_)", re.IGNORECASE), SENTINEL_2),
]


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


def common_names(descriptions: Sequence[str], file_name: str) -> list[str | None]:
    """Raises ValueError where the same numbers would mean other bands on another satellite."""
    labels = [label_of(text) for text in descriptions]
    numbers = set(labels) & set(SENTINEL_2)
    sensor = next((sensor for pattern, sensor in _SENSORS if pattern.search(file_name)), None)
    if numbers & {"B8A", "B12"}:
        sensor = SENTINEL_2
    elif sensor is None and any(re.match(r"SR_B\d", text, re.IGNORECASE) for text in descriptions):
        sensor = LANDSAT_7 if {"B1", "B5", "B7"} <= numbers and "B6" not in numbers else LANDSAT_8
    elif sensor is None and {"B5", "B7"} <= numbers:
        raise ValueError("these band numbers could be Landsat's or Sentinel-2's")
    return [(sensor or SENTINEL_2).get(label, label) if label else None for label in labels]

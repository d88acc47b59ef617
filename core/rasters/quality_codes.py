"""What the values of each product's quality layer say of a pixel."""

import re
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Verdicts = NDArray[np.uint8]


class Cover(IntEnum):
    """What lies over the ground. Where layers disagree, the highest counts."""

    NONE = 0
    SNOW = 1
    CLOUD = 2
    FILL = 3


def _classes(count: int, *, snow: Collection[int], cloud: Collection[int], fill: Collection[int]) -> Verdicts:
    verdicts = np.zeros(count, np.uint8)
    for codes, cover in (snow, Cover.SNOW), (cloud, Cover.CLOUD), (fill, Cover.FILL):
        verdicts[list(codes)] = cover
    return verdicts


def _bits(count: int, *, snow: int, cloud: int, fill: Collection[int]) -> Verdicts:
    codes = np.arange(count)
    return _classes(count, snow=codes[codes & snow > 0], cloud=codes[codes & cloud > 0], fill=fill)


class QualityCodes(NamedTuple):
    bands: tuple[Verdicts | None, ...]
    """For each band of the file, the `Cover` of each value. None for a band that is not read."""
    knows_snow: bool = True


_IS_CLOUD = _bits(1 << 16, snow=0, cloud=0xFFFF, fill=[])
_IS_SNOW = _bits(1 << 16, snow=0xFFFF, cloud=0, fill=[])
_OPAQUE_OR_FILL = _classes(256, snow=[], cloud=[1], fill=range(2, 256))

BINARY, FMASK_PROGRAM = "binary", "Fmask classes"
KINDS = {
    # 3 is shadow, 8 and 9 are cloud, and 10 is thin cirrus. 0 is no data, and 1 a defective pixel.
    "SCL": QualityCodes((_classes(12, snow=[11], cloud=[3, 8, 9, 10], fill=[0, 1]),)),
    # For HLS and Landsat, both the cloud bit and the shadow bit count as cloud.
    "Fmask": QualityCodes((_bits(256, snow=1 << 4, cloud=1 << 1 | 1 << 3, fill=[255]),)),
    "QA_PIXEL": QualityCodes((_bits(1 << 16, snow=1 << 5, cloud=1 << 3 | 1 << 4, fill=[1]),)),
    # Clear, snow, shadow, light haze, heavy haze and cloud.
    "udm2": QualityCodes((None, _IS_SNOW, _IS_CLOUD, None, _IS_CLOUD, _IS_CLOUD)),
    # Earth Engine gives each of MSK_CLASSI's bands a name.
    "MSK_CLASSI_OPAQUE": QualityCodes((_IS_CLOUD,), knows_snow=False),
    "MSK_CLASSI_CIRRUS": QualityCodes((_IS_CLOUD,), knows_snow=False),
    "MSK_CLASSI_SNOW_ICE": QualityCodes((_IS_SNOW,), knows_snow=False),
    "MSK_CLASSI": QualityCodes((_OPAQUE_OR_FILL, _IS_CLOUD, _IS_SNOW)),
    "QA60": QualityCodes((_bits(1 << 12, snow=0, cloud=1 << 10 | 1 << 11, fill=[]),), knows_snow=False),
    FMASK_PROGRAM: QualityCodes((_classes(256, snow=[3], cloud=[2, 4], fill=[255]),)),
    BINARY: QualityCodes((_IS_CLOUD,)),
}
"""The codes of each kind of quality layer. A product's best layer comes first."""
WITH_SHADOWS = ("SCL", "Fmask", "QA_PIXEL", "udm2")


def kind_named(text: str) -> str | None:
    kinds = (kind for kind in KINDS if kind not in (BINARY, FMASK_PROGRAM))
    return next((kind for kind in kinds if re.search(rf"(?<![a-z]){kind}(?![a-z])", text, re.IGNORECASE)), None)

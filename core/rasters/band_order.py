"""Telling the order of unnamed bands from their values.

Each order that such a stack may have is scored against what holds for nearly all ground: neighbouring wavelengths
reflect alike, SWIR 2 is no brighter than SWIR 1, and the cirrus band sees no ground at all. The score is a chi-square.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.band_names import SENTINEL_2, SIX_BANDS

Floats = NDArray[np.float32]

_DARK = 0.02
"""Added to reflectance before a ratio is taken, so that noise over water counts for little."""
_OUTLIER = 25
"""The most that one rule adds for one pixel."""
_DECISIVE = 3
_DOUBTFUL = 2
_IMPLAUSIBLE = 20
_FEWEST_PIXELS = 64
_NEIGHBOURS = [
    ("BLUE", "COASTAL_AEROSOL", 0.0, 0.3),
    ("GREEN", "BLUE", 0.1, 0.3),
    ("RED_EDGE_3", "RED_EDGE_2", 0.08, 0.12),
    ("NIR_NARROW", "RED_EDGE_3", 0.04, 0.1),
]
"""Two bands, with the mean and the deviation of the logarithm of their ratio."""


class Reading(NamedTuple):
    title: str
    names: tuple[str, ...]
    is_rare: bool = False
    """A rare order is considered only if it fits the values clearly better than the usual ones."""


class Doubt(Exception):
    """Two band orders fit the values about equally well."""

    def __init__(self, first: Reading, second: Reading) -> None:
        self.readings = first, second


class NoFit(Exception):
    """No known band order fits the values."""


def _sentinel(title: str, without: str = "") -> list[Reading]:
    numbers = [number for number in SENTINEL_2 if number != without]
    orders = [
        (title, numbers, False),
        (f"{title} in file-name order (B8A last)", sorted(numbers, key=lambda number: number == "B8A"), False),
        (f"{title} in alphabetical order (B11 before B2)", sorted(numbers), True),
    ]
    return [Reading(name, tuple(SENTINEL_2[number] for number in order), is_rare) for name, order, is_rare in orders]


READINGS = {
    13: _sentinel("13-band Sentinel-2 L1C"),
    12: [*_sentinel("12-band Sentinel-2 L2A", "B10"), *_sentinel("12-band Sentinel-2 without B8A", "B8A")[::2]],
    6: [
        Reading("6-band", SIX_BANDS),
        Reading("6-band file-name order (B8A last)", (*SIX_BANDS[:3], *SIX_BANDS[4:], SIX_BANDS[3]), True),
    ],
}
"""The candidate band orders, keyed by band count. The usual order comes first."""


def likeliest(readings: Sequence[Reading], sample: NDArray[Any], needed: Sequence[str]) -> Reading:
    """The band order that best fits `sample`, which is (bands, pixels) of raw values.

    A tie is no error if both orders put the `needed` bands in the same places.
    """
    if sample.shape[1] < (_FEWEST_PIXELS if len(sample) == len(SIX_BANDS) else 1):
        return readings[0]
    forms = _as_reflectance(sample)
    costs = {reading: min(_cost(dict(zip(reading.names, form, strict=True))) for form in forms) for reading in readings}
    usual = min((reading for reading in readings if not reading.is_rare), key=costs.__getitem__)
    plausible = [reading for reading in readings if costs[reading] < min(_IMPLAUSIBLE, costs[usual] - _DOUBTFUL)]
    best, *others = sorted(
        [*(reading for reading in readings if not reading.is_rare), *plausible], key=costs.__getitem__
    )
    if costs[best] > _IMPLAUSIBLE or (best.names == SIX_BANDS and _is_shifted(forms[0])):
        raise NoFit
    for alternative in others:
        if costs[alternative] - costs[best] < _DECISIVE and _places(alternative, needed) != _places(best, needed):
            raise Doubt(*sorted([best, alternative], key=readings.index))
    return best


def _is_shifted(bands: Floats) -> bool:
    """Whether the last two of six bands are the near infrared and SWIR 1, as in Landsat's B1 to B6.

    SWIR 1 and SWIR 2 rise and fall together more than the near infrared does with either of its neighbours.
    """
    with np.errstate(invalid="ignore", divide="ignore"):  # a band of one value
        red_nir, nir_swir, swirs = np.diagonal(np.corrcoef(bands[2:]), 1)
    return bool(max(red_nir, nir_swir) > max(0.9, swirs + 0.05))


def _places(reading: Reading, needed: Sequence[str]) -> list[int | None]:
    return [reading.names.index(name) if name in reading.names else None for name in needed]


def _as_reflectance(sample: NDArray[Any]) -> list[Floats]:
    """Approximate reflectance, without and, if plausible, with Sentinel-2's offset, which is not yet known."""
    values = sample[:, :: max(1, sample.shape[1] // 20_000)].astype(np.float32)
    values /= 255 if sample.itemsize == 1 else 1 if np.median(values, axis=1).max() <= 2 else 10000
    return [values, values - np.float32(0.1)] if np.percentile(values, 1) > 0.08 else [values]


def _cost(bands: Mapping[str, Floats]) -> float:
    level = {name: np.log(values.clip(0) + _DARK) for name, values in bands.items()}
    deviations = [np.maximum(0, level["SWIR_2"] - level["SWIR_1"] + 0.15) / 0.1]
    if "WATER_VAPOR" in level:
        # Without B8A, B8 stands in. It is as close to B7, so both readings are scored by as many rules.
        level.setdefault("NIR_NARROW", level["NIR_BROAD"])
        deviations += [(level[upper] - level[lower] - mean) / spread for upper, lower, mean, spread in _NEIGHBOURS]
        deviations.append(np.maximum(0, level["WATER_VAPOR"] - level["NIR_BROAD"] - 0.05) / 0.15)
        # Ground that is bright in the near infrared is not black in SWIR 2. A quality layer mistaken for SWIR 2 is.
        deviations.append(_OUTLIER * ((bands["SWIR_2"] < 0.002) & (bands["NIR_BROAD"] > 0.08)))
    if "CIRRUS" in level:
        deviations.append((level["CIRRUS"] - np.log(_DARK)) / 0.3)
        deviations.append(np.maximum(0, level["CIRRUS"] - level["SWIR_2"]) / 0.05)
    return float(sum(np.minimum(np.square(deviation), _OUTLIER).mean() for deviation in deviations))

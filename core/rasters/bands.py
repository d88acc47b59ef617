"""Finding a model's bands among a scene's. A guess would give a plausible, wrong map, so doubt is an error.

For unnamed bands, each possible order is scored against what holds for nearly all ground: neighbouring wavelengths
reflect alike, SWIR 2 is no brighter than SWIR 1, and the cirrus band sees no ground at all. The score is a chi-square.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.band_names import (
    OPTICAL,
    PLANET,
    SENTINEL_2,
    SIX_BANDS,
    STAND_INS,
    common_names,
    is_radar,
    label_of,
    polarisation_of,
)
from mmtool.core.rasters.scene import ALPHA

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

Sampler = Callable[[Sequence[int]], NDArray[Any]]
"""Gives (bands, pixels) of the bands with these indexes."""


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


@dataclass(frozen=True)
class BandNeeds:
    names: tuple[str, ...]
    frames: int = 1
    """How many dates."""
    layout: tuple[str, ...] = SIX_BANDS
    """The band order of the model's training files. It is assumed for a scene with as many unnamed bands."""
    band_major: bool = False
    """Whether the model's files hold all dates of one band, then all dates of the next."""


@dataclass(frozen=True)
class BandMatch:
    indexes: list[int]
    """Band indexes from 0: the model's bands for the first date, then for the next."""
    how: str
    names: Sequence[str | None] = ()
    """The common name of each of the scene's bands, where they are known."""


def match_bands(
    descriptions: Sequence[str],
    file_name: str,
    needs: BandNeeds,
    band_option: Sequence[str] = (),
    sample: Sampler | None = None,
) -> BandMatch:
    """With `sample`, the order of unnamed bands is checked against their values."""
    count = len(descriptions)
    if descriptions[-1] == ALPHA and str(count) not in band_option and len(band_option) != count:
        descriptions = descriptions[:-1]
    if band_option:
        match = _as_given(descriptions, file_name, needs, band_option)
        _refuse_radar([descriptions[index] for index in match.indexes], file_name, needs)
        return match
    _refuse_radar([text for text in descriptions if label_of(text)] or descriptions, file_name, needs)
    try:
        names = _names(descriptions, file_name, needs)
    except ValueError as doubt:
        raise _stop(str(doubt), needs) from None
    if len(descriptions) == 3 < count and tuple(needs.names) == ("GREEN", "NIR_BROAD"):
        raise ItemError("the fourth band is marked as alpha. If it is an aerial photo's near infrared, add --bands 2,4")
    if any(names):
        return _by_name(names, descriptions, needs, "descriptions")
    per_date, rest = divmod(len(descriptions), needs.frames)
    if rest or not (readings := _readings(per_date, file_name, needs)):
        if len(descriptions) == 2 and set(needs.names) <= OPTICAL:
            raise ItemError(
                "the scene has 2 unnamed bands, as radar does (VV and VH). For radar, use -m sar. "
                f"Only if the bands are the optical {', '.join(needs.names)}, give their numbers with --bands"
            )
        raise _stop(f"the scene has {len(descriptions)} unnamed band{'s' * (len(descriptions) != 1)}", needs)
    first_date = range(0, len(descriptions), needs.frames) if needs.band_major else range(per_date)
    try:
        reading = likeliest(readings, sample(first_date), needs.names) if sample and readings[1:] else readings[0]
    except NoFit:
        raise _stop(f"the values of the {per_date} unnamed bands fit no order that is known", needs) from None
    except Doubt as doubt:
        both = " or as ".join(f"{candidate.title}{_flag_for(candidate, needs)}" for candidate in doubt.readings)
        raise ItemError(f"the values do not show whether the unnamed bands are ordered as {both}. Say which") from None
    return _in_order(reading, needs)


def _refuse_radar(descriptions: Sequence[str], file_name: str, needs: BandNeeds) -> None:
    if set(needs.names) == {"VV", "VH"} and all(map(label_of, descriptions)):
        raise ItemError("the scene is optical, and the model needs radar's VV and VH, for the scenes of --before too")
    texts = descriptions if any(descriptions) else [os.path.basename(file_name)]
    if set(needs.names) <= OPTICAL and any(map(is_radar, texts)):
        raise ItemError(
            f"the scene is radar, and the model needs the optical bands {', '.join(needs.names)}. Use -m sar"
        )


def _readings(count: int, file_name: str, needs: BandNeeds) -> list[Reading]:
    if "analytic" in os.path.basename(file_name).lower() and count in PLANET:
        return [Reading(f"{count}-band Planet", PLANET[count])]
    if count == len(needs.layout) and needs.layout not in [
        candidate.names for candidate in READINGS.get(count, [])[:1]
    ]:
        return [Reading(f"{count}-band", needs.layout)]
    return READINGS.get(count, [])


def _in_order(reading: Reading, needs: BandNeeds) -> BandMatch:
    layout = reading.names
    ordered = [name for name in layout for _ in range(needs.frames)] if needs.band_major else [*layout] * needs.frames
    return _by_name(ordered, ordered, needs, f"the {reading.title} layout")


def _flag_for(reading: Reading, needs: BandNeeds) -> str:
    try:
        return f" (--bands {','.join(str(index + 1) for index in _in_order(reading, needs).indexes)})"
    except ItemError:
        return ", which lacks a band that the model needs"


def _names(descriptions: Sequence[str], file_name: str, needs: BandNeeds) -> list[str | None]:
    """Each band's common name. A description equal to one of the model's band names, such as VV, also matches."""
    model_names = {name.casefold(): name for name in needs.names}
    common = common_names(descriptions, file_name)
    if "VV" in needs.names:
        common = [polarisation_of(text) or name for text, name in zip(descriptions, common, strict=True)]
    return [model_names.get(text.strip().casefold(), name) for text, name in zip(descriptions, common, strict=True)]


def _by_name(names: Sequence[str | None], shown: Sequence[str], needs: BandNeeds, how: str) -> BandMatch:
    columns = []
    for wanted in needs.names:
        used = wanted if wanted in names else STAND_INS.get(wanted, wanted)
        indexes = [index for index, name in enumerate(names) if name == used]
        if (
            not indexes
            and tuple(needs.names) == ("GREEN", "SWIR_1")
            and "GREEN" in names
            and set(names) & set(STAND_INS)
        ):
            raise ItemError(
                "the scene's bands lack SWIR_1. Use -m ndwi, which needs none, or give its number with --bands"
            )
        if not indexes:
            raise _stop(f"the scene's bands ({', '.join(text or '?' for text in shown)[:200]}) lack {wanted}", needs)
        if len(indexes) != needs.frames:
            raise _stop(f"the scene has {len(indexes)} of the band {wanted}", needs)
        columns.append(indexes)
    picked = [band_indexes[date] for date in range(needs.frames) for band_indexes in columns]
    if "NIR_NARROW" in needs.names and "NIR_NARROW" not in names and how != "--bands":
        raise ItemError(
            "the model was trained on the narrow near infrared (B8A), and the scene has only the broad one (B8). "
            f"To use that in its place, add --bands {','.join(str(index + 1) for index in picked)}"
        )
    return BandMatch(picked, how, names)


def _as_given(descriptions: Sequence[str], file_name: str, needs: BandNeeds, band_option: Sequence[str]) -> BandMatch:
    """Numbers or descriptions pick bands in the model's order. Other names say what each of the file's bands is."""
    count, wanted = len(descriptions), len(needs.names)
    folded = [text.strip().casefold() for text in descriptions]
    if all(word.isdecimal() for word in band_option):
        picked = [int(word) - 1 for word in band_option]
        if max(picked) >= count:
            raise ItemError(f"--bands names band {max(picked) + 1}, and the scene has {count}")
    elif len(band_option) == wanted * needs.frames and all(folded.count(word.casefold()) == 1 for word in band_option):
        picked = [folded.index(word.casefold()) for word in band_option]
    elif len(band_option) in (count, count / needs.frames):
        labels = list(band_option) * (count // len(band_option))
        try:
            return _by_name(_names(labels, file_name, needs), labels, needs, "--bands")
        except ValueError as doubt:
            raise _stop(str(doubt), needs) from None
    else:
        raise _stop(f"--bands has {len(band_option)} names, and the scene has {count} bands", needs)
    if len(picked) == wanted and count % needs.frames == 0 and max(picked) < count // needs.frames:
        picked = [index + date * count // needs.frames for date in range(needs.frames) for index in picked]
    if len(picked) != wanted * needs.frames:
        raise _stop(f"--bands has {len(picked)} numbers", needs)
    return BandMatch(picked, "--bands")


def _stop(problem: str, needs: BandNeeds) -> ItemError:
    dates = f" for each of {needs.frames} dates" if needs.frames > 1 else ""
    return ItemError(
        f"{problem}; the model needs {', '.join(needs.names)}{dates}. "
        "Give their numbers in that order with --bands, counting from 1"
    )

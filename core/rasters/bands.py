"""Finding a model's bands among a scene's. A guess would give a plausible, wrong map, so doubt is an error."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.band_names import OPTICAL, PLANET, SIX_BANDS, STAND_INS, common_names, is_radar, label_of
from mmtool.core.rasters.band_order import READINGS, Doubt, NoFit, Reading, likeliest
from mmtool.core.rasters.scene import ALPHA

Sampler = Callable[[Sequence[int]], NDArray[Any]]
"""Gives (bands, pixels) of the bands with these indexes."""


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
    warnings: list[str]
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
    if any(names):
        return _by_name(names, descriptions, needs, "descriptions")
    per_date, rest = divmod(len(descriptions), needs.frames)
    if rest or not (readings := _readings(per_date, file_name, needs)):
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
    texts = descriptions if any(descriptions) else [os.path.basename(file_name)]
    if set(needs.names) <= OPTICAL and any(map(is_radar, texts)):
        raise ItemError(
            f"the scene is radar, and the model needs the optical bands {', '.join(needs.names)}. "
            "Name a model for radar with -m"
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
    return [model_names.get(text.strip().casefold(), name) for text, name in zip(descriptions, common, strict=True)]


def _by_name(names: Sequence[str | None], shown: Sequence[str], needs: BandNeeds, how: str) -> BandMatch:
    columns, warnings = [], []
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
        if used == "NIR_BROAD" != wanted:
            warnings.append("the broad near-infrared band stands in for the narrow one (B8A)")
        columns.append(indexes)
    return BandMatch(
        [band_indexes[date] for date in range(needs.frames) for band_indexes in columns], how, warnings, names
    )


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
    return BandMatch(picked, "--bands", [])


def _stop(problem: str, needs: BandNeeds) -> ItemError:
    dates = f" for each of {needs.frames} dates" if needs.frames > 1 else ""
    return ItemError(
        f"{problem}; the model needs {', '.join(needs.names)}{dates}. "
        "Give their numbers in that order with --bands, counting from 1"
    )

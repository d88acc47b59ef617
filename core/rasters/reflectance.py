"""Deciding, once for a scene, how its numbers become reflectance: value x scale + offset.

Tags and file names often stay the same after the values are converted, so they are trusted only if the values agree.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.band_names import LEAST_LANDSAT_COUNT, VISIBLE, is_sentinel_2
from mmtool.core.rasters.scene import Scene
from mmtool.core.rasters.side_files import (
    LANDSAT_PRODUCT,
    landsat_metadata,
    metadata_text,
    sentinel_metadata,
    tile_baseline,
)

LARGEST_REFLECTANCE = 2.0
UNKNOWN_SCALE = "counts as they are"
_LANDSAT_ARD = re.compile(r"L[COET]0[4-9]_(?:CU|AK|HI)_\d{6}_\d{8}_\d{8}_02")
_BROWSER_EXPORT = re.compile(r"_(?:Sentinel-2|Landsat).*_\(Raw\)")

_BLACK = (950, 1250)
"""The range of the cirrus band, and of water in the infrared, when the offset is present."""
_NOISE, _PROOF = 0.005, 0.02
"""Fractions of values too low to include the offset: bad pixels explain up to _NOISE, and over _PROOF rules it out."""


@dataclass(frozen=True)
class Evidence:
    scene: Scene
    """The scene, with the model's bands already chosen."""
    path: str
    names: Sequence[str]
    """The common names of the chosen bands."""
    sample: NDArray[Any]
    """Raw values, as (chosen bands, pixels)."""
    cirrus: Callable[[], NDArray[Any] | None]
    """Reads a sample of the cirrus band, or returns None if the scene has none."""

    @property
    def is_visible(self) -> NDArray[np.bool_]:
        return np.isin(self.names, VISIBLE)


@dataclass
class Scaling:
    scale: list[float]
    offset: list[float]
    """One of each for every band that is read."""
    how: str
    scale_doubt: str | None = None
    offset_doubt: str | None = None
    """Why the scale or offset is uncertain, and which flag sets it. It becomes an error if it changes the map."""
    is_power: bool = False
    """Whether the scaled values are a radar's linear power, which goes on into decibels."""

    def apply(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """The bands are the first axis."""
        shape = (-1, *[1] * (values.ndim - 1))
        with np.errstate(over="ignore", invalid="ignore"):  # fill values
            scaled = values.astype(np.float32) * np.array(self.scale, np.float32).reshape(shape)
            scaled += np.array(self.offset, np.float32).reshape(shape)
            return 10 * np.log10(np.maximum(scaled, np.float32(1e-9))) if self.is_power else scaled


def to_reflectance(evidence: Evidence, scale: float | None, offset: float | None, *, ratios_only: bool) -> Scaling:
    """`scale` and `offset` are the user's. With `ratios_only`, counts on an unknown scale will do."""
    scene, sample, count = evidence.scene, evidence.sample, len(evidence.scene.chosen)
    scaling = _stated(evidence)
    if scale is not None:
        offsets = scaling.offset if scaling and np.allclose(scaling.scale, scale) else [0.0] * count
        scaling = Scaling([scale] * count, offsets, "--scale")
    elif sample.size == 0:
        scaling = scaling or Scaling([1.0] * count, [0.0] * count, "no data")
    else:
        scaling = _from_values(scene, sample, scaling, ratios_only)
    if offset is not None:
        in_counts = abs(offset) > LARGEST_REFLECTANCE
        scaling.offset = [offset * band_scale if in_counts else offset for band_scale in scaling.scale]
        scaling.how += "; --offset"
        scaling.offset_doubt = None
    elif sample.size and not scaling.offset_doubt:
        _settle_sentinel_offset(scaling, evidence)
    if sample.size and (typical := np.median(scaling.apply(sample), axis=1).max()) < -0.5:
        raise ItemError(
            f"the values are around {typical:.3g}, as radar's decibels are, and the model needs reflectance. "
            "Use -m sar, or mend --scale and --offset"
        )
    return scaling


def _stated(evidence: Evidence) -> Scaling | None:
    """The scaling that the tags or the file name state, unless the values show that it is already applied."""
    scene, sample = evidence.scene, evidence.sample
    named = from_tags(scene) or _from_landsat_name(scene, evidence.path) or _from_browser_name(evidence)
    stated = named or _from_landsat_bands(scene)
    if stated is None or sample.size == 0:
        return stated
    are_fractions = scene.dtype.kind == "f" and np.median(sample, axis=1).max() <= LARGEST_REFLECTANCE
    is_too_low = max(stated.scale) < 5e-5 and min(stated.offset) < 0 and (stated.apply(sample) < -0.05).mean() > 0.2
    return None if is_too_low or (are_fractions and max(stated.scale) <= 0.01) else stated


def from_tags(scene: Scene) -> Scaling | None:
    scales, offsets = ([float(band.own(name)) for band in scene.chosen] for name in ("scales", "offsets"))
    how = "the file's tags" if all(band.catalogued.scale is None for band in scene.chosen) else "the STAC item"
    return Scaling(scales, offsets, how) if set(scales) != {1} or any(offsets) else None


def _from_landsat_name(scene: Scene, path: str) -> Scaling | None:
    product, count = LANDSAT_PRODUCT.search(os.path.basename(path)), len(scene.chosen)
    if scene.dtype.itemsize == 1:
        return None
    if product is None:
        return _landsat_level_2(count, "Landsat ARD") if _LANDSAT_ARD.search(os.path.basename(path)) else None
    if product[2] == "2":
        return _landsat_level_2(count, "Landsat Collection 2 Level-2")
    scaling = Scaling([2e-5] * count, [-0.1] * count, "Landsat Collection 2 Level-1")
    elevation = re.search(r"SUN_ELEVATION = ([\d.]+)", metadata_text(landsat_metadata(path)))
    if elevation and (sun := math.sin(math.radians(float(elevation[1])))) > 0:
        return Scaling([2e-5 / sun] * count, [-0.1 / sun] * count, scaling.how)
    scaling.scale_doubt = (
        "the reflectance depends on the sun's elevation, and the MTL file that gives it is missing. "
        "Put that beside the bands, or go without it with --scale 0.00002"
    )
    return scaling


def _from_landsat_bands(scene: Scene) -> Scaling | None:
    is_named = all(re.match(r"SR_B\d", band.description, re.IGNORECASE) for band in scene.chosen)
    return (
        _landsat_level_2(len(scene.chosen), "Landsat's SR_B bands") if is_named and scene.dtype.itemsize > 1 else None
    )


def _landsat_level_2(count: int, how: str) -> Scaling:
    return Scaling([2.75e-5] * count, [-0.2] * count, how)


def _from_browser_name(evidence: Evidence) -> Scaling | None:
    """The Copernicus Browser stretches reflectance of 0..1 over all of a 16-bit number."""
    count, sample = len(evidence.scene.chosen), evidence.sample
    if evidence.scene.dtype != np.uint16 or not _BROWSER_EXPORT.search(os.path.basename(evidence.path)):
        return None
    scaling = Scaling([1 / 65535] * count, [0.0] * count, "the Copernicus Browser's 16 bits")
    if sample.size and np.percentile(sample, 99) < 4000:
        scaling.scale_doubt = (
            "the values are low for the Copernicus Browser's 16 bits. "
            "Add --scale 0.0001 if they are 0..10000, and else --scale 0.00001526"
        )
    return scaling


def _from_values(scene: Scene, sample: NDArray[Any], stated: Scaling | None, ratios_only: bool) -> Scaling:
    count = len(scene.chosen)
    if stated is None and np.percentile(sample, 1, axis=1).min() > LEAST_LANDSAT_COUNT:
        doubt = (
            "every band is brighter than ground on a scale of 0..10000. For Landsat's Level-2 counts, add "
            "--scale 0.0000275 --offset -0.2, and else the --scale that gives reflectance"
        )
        return replace(_landsat_level_2(count, "values like Landsat's counts"), scale_doubt=doubt, offset_doubt=doubt)
    scaling = stated or Scaling([1.0] * count, [0.0] * count, "")
    medians = np.median(scaling.apply(sample), axis=1)
    typical, is_unscaled = float(medians.max()), np.equal(scaling.scale, 1)
    if min(scaling.scale) <= 0.01 and (medians[is_unscaled] > LARGEST_REFLECTANCE).any():
        raise ItemError("only some of the bands state a scale. Give the one for all with --scale, and any --offset")
    whole_numbers = stated is None and scene.dtype.kind != "f"
    if stated and min(stated.offset) < -LARGEST_REFLECTANCE:  # an offset in counts, which may have been applied
        typical = float(np.median(sample, axis=1).max()) * max(stated.scale)
    if typical <= LARGEST_REFLECTANCE and not whole_numbers and (typical > -0.5 or ratios_only):
        return replace(scaling, how=scaling.how or "values of 0..1")
    # Dark water stays under 255 on a 0..10000 scale too, so only the type or clipping proves 8-bit counts.
    is_8_bit = scene.dtype.itemsize == 1 or sample.max() == 255
    if (stated is None and is_8_bit) or not 0 <= typical <= LARGEST_REFLECTANCE * 10000:
        if ratios_only:
            return Scaling(scaling.scale, scaling.offset, scaling.how or UNKNOWN_SCALE)
        held = "8-bit counts" if is_8_bit else f"values around {typical:.4g}"
        raise ItemError(
            f"the scene holds {held}{f' by {stated.how}' if stated else ''}, which are not reflectance of 0..1 or "
            "0..10000. Give --scale and --offset so that value x scale + offset is reflectance"
        )
    scales, offsets = ([value / 10000 for value in values] for values in (scaling.scale, scaling.offset))
    return Scaling(scales, offsets, "; ".join(filter(None, [scaling.how, "values of 0..10000"])))


def _settle_sentinel_offset(scaling: Scaling, evidence: Evidence) -> None:
    is_tagged = bool(np.allclose(scaling.offset, -0.1))
    if not np.allclose(scaling.scale, 1e-4) or (any(scaling.offset) and not is_tagged):
        return
    has_offset, source = sentinel_offset(evidence, is_tagged=is_tagged)
    if has_offset is None:
        reason = f"the scene's values are low for the offset of 1000 that {source} shows"
        scaling.offset_doubt = (
            f"{reason if source else 'nothing shows whether Sentinel-2 has added 1000 to these values'}. Add "
            "--offset -1000 if they hold it, as ESA's products do from baseline 04.00 on, and else --offset 0"
        )
        return
    scaling.offset = [-0.1 if has_offset else 0.0] * len(scaling.offset)
    if source and not has_offset:
        scaling.how += f"; the values show that the offset in {source} has been applied"
    elif source and not is_tagged:
        scaling.how += f"; Sentinel-2's offset, by {source}"


def sentinel_offset(evidence: Evidence, *, is_tagged: bool) -> tuple[bool | None, str]:
    """Whether the values include the offset (None if undecided), and the source of that answer, if worth reporting.

    `is_tagged` means that the bands' scale and offset tags state the offset. The date is no evidence: older scenes have
    been reprocessed with the offset, and newer ones are redistributed without it.
    """
    scene, path = evidence.scene, evidence.path
    if not is_tagged and re.search(r"HLS\.?[SL]30|\(Raw\)", os.path.basename(path)):  # whatever their tags say
        return False, ""
    source, is_stated = ("its tags", True) if is_tagged else _stated_offset(scene, path) or ("", False)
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


def _stated_offset(scene: Scene, path: str) -> tuple[str, bool] | None:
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

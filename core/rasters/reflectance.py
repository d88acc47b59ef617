"""Deciding, once for a scene, how its numbers become reflectance: value x scale + offset."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.scene import Scene
from mmtool.core.rasters.side_files import LANDSAT_PRODUCT, landsat_metadata, sentinel_metadata
from mmtool.core.storage import fs
from mmtool.core.storage.text import decode_text

LARGEST_REFLECTANCE = 2.0
_SAMPLE_SIDE = 96
_SAMPLES_A_SIDE = 6


@dataclass
class Scaling:
    scale: list[float]
    offset: list[float]
    """One of each for every band that is read."""
    how: str
    warnings: list[str] = field(default_factory=list)

    def apply(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """The bands are the first axis."""
        shape = (-1, *[1] * (values.ndim - 1))
        with np.errstate(over="ignore", invalid="ignore"):  # fill values
            scaled = values.astype(np.float32) * np.array(self.scale, np.float32).reshape(shape)
            return scaled + np.array(self.offset, np.float32).reshape(shape)


def sample_of(scene: Scene) -> NDArray[Any]:
    """(bands, pixels) of valid values from all over the scene. It is empty only if the scene is."""
    height, width = scene.grid.height, scene.grid.width
    tall, wide = min(height, _SAMPLE_SIDE), min(width, _SAMPLE_SIDE)
    tops, lefts = (
        np.linspace(0, size - side, min(_SAMPLES_A_SIDE, -(-size // side))).astype(int).tolist()
        for size, side in ((height, tall), (width, wide))
    )
    found = np.concatenate([_valid_values(scene, top, left, tall, wide) for top in tops for left in lefts], axis=1)
    rows = max(1, (4 << 20) // width)
    for top in range(0, height, rows):  # a sliver of data may lie between the samples
        if found.size:
            break
        found = _valid_values(scene, top, 0, min(rows, height - top), width)
    return found


def _valid_values(scene: Scene, *window: int) -> NDArray[Any]:
    pixels = scene.read(*window)
    return pixels.values[:, pixels.valid().all(axis=0)]


def to_reflectance(
    scene: Scene, sample: NDArray[Any], path: str, scale: float | None, offset: float | None, *, ratios_only: bool
) -> Scaling:
    """`scale` and `offset` are the user's. With `ratios_only`, counts on an unknown scale will do."""
    count = len(scene.chosen)
    scaling = _from_tags(scene) or _from_landsat(scene, path)
    if scale is not None:
        known = scaling.offset if scaling and np.allclose(scaling.scale, scale) else [0.0] * count
        scaling = Scaling([scale] * count, known, "--scale")
    elif sample.size == 0:
        scaling = scaling or Scaling([1.0] * count, [0.0] * count, "no data")
    else:
        scaling = _from_values(scene, sample, scaling, ratios_only)
    if offset is not None:
        in_counts = abs(offset) > LARGEST_REFLECTANCE
        scaling.offset = [offset * own if in_counts else offset for own in scaling.scale]
        scaling.how += "; --offset"
    elif sample.size and not any(scaling.offset) and np.allclose(scaling.scale, 1e-4):
        _remove_sentinel_offset(scaling, scene, sample, path)
    return scaling


def _from_tags(scene: Scene) -> Scaling | None:
    scales, offsets = ([float(band.own(name)) for band in scene.chosen] for name in ("scales", "offsets"))
    return Scaling(scales, offsets, "the file's tags") if set(scales) != {1} or any(offsets) else None


def _from_landsat(scene: Scene, path: str) -> Scaling | None:
    product, count = LANDSAT_PRODUCT.search(os.path.basename(path)), len(scene.chosen)
    if product is None or scene.dtype != np.uint16:
        return None
    if product[2] == "2":
        return Scaling([2.75e-5] * count, [-0.2] * count, "Landsat Collection 2 Level-2")
    scaling = Scaling([2e-5] * count, [-0.1] * count, "Landsat Collection 2 Level-1")
    elevation = re.search(r"SUN_ELEVATION = ([\d.]+)", _text(landsat_metadata(path)))
    if elevation and (sun := math.sin(math.radians(float(elevation[1])))) > 0:
        return Scaling([2e-5 / sun] * count, [-0.1 / sun] * count, scaling.how)
    scaling.warnings.append("with no MTL file beside it, the reflectance is not corrected for the sun's elevation")
    return scaling


def _from_values(scene: Scene, sample: NDArray[Any], stated: Scaling | None, ratios_only: bool) -> Scaling:
    count = len(scene.chosen)
    scaling = stated or Scaling([1.0] * count, [0.0] * count, "")
    typical = float(np.median(scaling.apply(sample), axis=1).max())
    whole_numbers = stated is None and scene.dtype.kind != "f"
    if typical <= LARGEST_REFLECTANCE and not whole_numbers and (typical > -0.5 or ratios_only):
        return Scaling(scaling.scale, scaling.offset, scaling.how or "values of 0..1", scaling.warnings)
    # Dark water stays under 255 on a 0..10000 scale too, so only the type proves 8-bit counts.
    if (stated is None and scene.dtype.itemsize == 1) or not 0 <= typical <= LARGEST_REFLECTANCE * 10000:
        if ratios_only:
            return Scaling(scaling.scale, scaling.offset, scaling.how or "counts as they are")
        held = "8-bit counts" if scene.dtype.itemsize == 1 else f"values around {typical:.4g}"
        raise ItemError(
            f"the scene holds {held}{f' by {stated.how}' if stated else ''}, which are not reflectance of 0..1 or "
            "0..10000. Give --scale and --offset so that value x scale + offset is reflectance"
        )
    scales, offsets = ([value / 10000 for value in values] for values in (scaling.scale, scaling.offset))
    return Scaling(scales, offsets, "; ".join(filter(None, [scaling.how, "values of 0..10000"])))


def _remove_sentinel_offset(scaling: Scaling, scene: Scene, sample: NDArray[Any], path: str) -> None:
    """Products of processing baseline 04.00 and later add 1000 to every value."""
    if (evidence := _offset_evidence(scene, path)) is None:
        return
    if (sample < 800).mean() > 0.01:  # reflectance is never that far below 0
        scaling.warnings.append(f"{evidence} shows an offset of 1000, but the values are too low to still hold it")
    else:
        scaling.offset = [-0.1] * len(scaling.offset)
        scaling.how += f"; Sentinel-2's offset, by {evidence}"


def _offset_evidence(scene: Scene, path: str) -> str | None:
    band = scene.chosen[0]
    tags = {name.upper(): value for name, value in (band.dataset.tags() | band.dataset.tags(band.index)).items()}
    if os.path.basename(path).startswith("HLS."):  # its tags describe the product that it was made from
        return None
    for name, value in tags.items():
        if "OFFSET_APPLIED" in name and value.lower() == "true":
            return None
    for name, value in tags.items():
        if re.search(r"(BOA|RADIO)_ADD_OFFSET", name):
            return f"the tag {name}" if "1000" in value else None
    for name, value in tags.items():
        if name.endswith("PROCESSING_BASELINE") and (number := re.search(r"\d\d?(?=\.?\d\d)", value)):
            return f"the tag {name}" if int(number[0]) >= 4 else None
    for metadata in sentinel_metadata(path):
        if text := _text(metadata):
            return metadata.name if re.search(r"_ADD_OFFSET[^>]*>-1000<", text) else None
    baseline = re.search(r"MSIL(?:1C|2A)_\d{8}T\d{6}_N(\d\d)\d\d", os.path.abspath(path))
    return "the product's name" if baseline and int(baseline[1]) >= 4 else None


def _text(path: Path | None) -> str:
    with suppress(OSError):
        return decode_text(fs.read_bytes(path, 1 << 20)) if path else ""
    return ""

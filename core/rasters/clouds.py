"""Cloud, shadow and snow, from a product's quality layer."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.overlay import Overlay
from mmtool.core.rasters.scene import Acquisition, Scene
from mmtool.core.storage.urls import without_query

Verdicts = NDArray[np.uint8]

_ROLE = "the quality layer"
_REMEDY = "Name another with --cloud-mask, or add --no-cloud-mask"
_LEAST_COVER = 0.95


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
    # Radar's layover and shadow hide the ground as cloud does. HyP3's bit 0 says only that a pixel was tested.
    "ls_map": QualityCodes((_bits(256, snow=0, cloud=0b11110, fill=[0]),)),
    "layover_shadow_mask": QualityCodes((_classes(256, snow=[], cloud=[1, 2, 3], fill=[255]),)),
    FMASK_PROGRAM: QualityCodes((_classes(256, snow=[3], cloud=[2, 4], fill=[255]),)),
    BINARY: QualityCodes((_IS_CLOUD,)),
}
"""The codes of each kind of quality layer. A product's best layer comes first."""
WITH_SHADOWS = ("SCL", "Fmask", "QA_PIXEL", "udm2")
OF_RADAR = ("ls_map", "layover_shadow_mask")


def kind_named(text: str) -> str | None:
    text = re.sub(r"_v\d\.\d_mask", "_layover_shadow_mask", text)  # OPERA's name for it
    kinds = (kind for kind in KINDS if kind not in (BINARY, FMASK_PROGRAM))
    return next((kind for kind in kinds if re.search(rf"(?<![a-z]){kind}(?![a-z])", text, re.IGNORECASE)), None)


@dataclass(frozen=True)
class CloudLayer:
    path: str
    kind: str
    band: int = 1
    """The layer's first band in the file, counted from 1."""
    allow_remote: bool = False

    @property
    def name(self) -> str:
        return os.path.basename(self.path) if self.kind == BINARY else self.kind


def own_layers(acquisition: Acquisition, scene: Scene, grid: Grid, band_option: Sequence[str]) -> list[CloudLayer]:
    """The scene's quality layers: bands of the stack, as Earth Engine exports them, or else a separate file.

    `band_option` is the value of `--bands`.
    """
    path, allow_remote = acquisition.rasters[0], acquisition.allow_remote
    bands = scene.bands if len(acquisition.rasters) == 1 else []
    labels = band_option if len(band_option) == len(bands) else [""] * len(bands)
    kinds = [kind_named(label) or kind_named(band.description) for band, label in zip(bands, labels, strict=True)]
    named = [(kind, band.index) for kind, band in zip(kinds, bands, strict=True) if kind]
    if stacked := [(kind, index) for kind, index in named if kind in WITH_SHADOWS][:1] or named:
        return [_stated_layer(CloudLayer(path, kind, index, allow_remote), grid) for kind, index in stacked]
    if acquisition.clouds and acquisition.clouds_kind:
        return [_stated_layer(CloudLayer(acquisition.clouds, acquisition.clouds_kind), grid)]
    return [layer_in(acquisition.clouds, grid, allow_remote)] if acquisition.clouds else []


def layer_in(path: str, grid: Grid, allow_remote: bool) -> CloudLayer:
    """Identify the quality layer in a file, whatever its name. The file may also be a mask of 0 and 1."""
    with closing(Overlay(path, grid, _ROLE, allow_remote=allow_remote)) as overlay:
        name, count = os.path.basename(without_query(path)), overlay.dataset.count
        kind = kind_named(name) or kind_named(overlay.dataset.descriptions[0] or "")
        if kind == "MSK_CLASSI" and count == 1:
            kind = "MSK_CLASSI_OPAQUE"
        needed = len(KINDS[kind or BINARY].bands)
        if count < needed or count > needed == 1:
            raise overlay.failure(f"it has {count} bands, and {kind or 'a mask'} has {needed}. {_REMEDY}")
        if kind is None or (count == 1 and "MSK_CLASSI" not in kind and kind not in OF_RADAR and not _is_hls(path)):
            kind = _kind_by_values(overlay, kind)
        return CloudLayer(path, kind, 1, allow_remote)


def _stated_layer(layer: CloudLayer, grid: Grid) -> CloudLayer:
    """Trust the kind that a band description or catalogue states: sampling could read much of a large file."""
    if layer.kind != "Fmask" or _is_hls(layer.path):
        return layer
    with closing(Overlay(layer.path, grid, _ROLE, band=layer.band, allow_remote=layer.allow_remote)) as overlay:
        return replace(layer, kind=_kind_by_values(overlay, layer.kind))


def _is_hls(path: str) -> bool:
    return os.path.basename(path).upper().startswith("HLS")


def _kind_by_values(overlay: Overlay, named_kind: str | None) -> str:
    """Tell the kind from the values: a binary mask may keep its source's name, and two encodings are called Fmask."""
    values = overlay.values - {overlay.nodata}
    if named_kind == "Fmask" and values <= {*range(5), 255}:
        if values - {0, 255} == {1}:
            raise overlay.failure(
                "it holds only 0 and 1, and to the Fmask program 1 is water. If so, the scene is clear: add "
                "--no-cloud-mask. If 1 is cloud, give it a name without Fmask, and name it with --cloud-mask"
            )
        return FMASK_PROGRAM
    if values <= {0, 1, 255} and (values - {0} or not named_kind):
        return BINARY
    if named_kind:
        return named_kind
    if values <= {0, 1024, 2048, 3072}:
        return "QA60"
    if values <= set(range(12)) and max(values) > 4:
        return "SCL"
    if overlay.dataset.dtypes[0] == "uint16" and all(int(v) & 0xFF00 and int(v) & 0xFF for v in values - {0, 1}):
        return "QA_PIXEL"
    raise overlay.failure(
        f"it holds values from {min(values):g} to {max(values):g}. "
        "Give a mask of 0 for clear and 1 for cloud, or put SCL, Fmask or QA_PIXEL in its name"
    )


class Clouds:
    """Reads the quality layers together. With several dates, a pixel is hidden if it is hidden on any date."""

    def __init__(self, layers: Sequence[CloudLayer], grid: Grid) -> None:
        self._bands: list[tuple[str, Verdicts, Overlay]] = []
        with ExitStack() as stack:
            for layer in layers:
                for band, verdicts in enumerate(KINDS[layer.kind].bands, layer.band):
                    if verdicts is not None:
                        overlay = Overlay(layer.path, grid, _ROLE, band=band, allow_remote=layer.allow_remote)
                        self._bands.append((layer.kind, verdicts, stack.enter_context(closing(overlay))))
            self._open = stack.pop_all()

    def read(self, box: Box) -> NDArray[np.uint8]:
        """Each pixel's `Cover`."""
        cover = np.zeros((box.height, box.width), np.uint8)
        for strip in box.strips() if self._bands else ():
            strip_cover = cover[strip.top - box.top :][: strip.height]
            for kind, verdicts, overlay in self._bands:
                np.maximum(strip_cover, _cover(kind, verdicts, overlay, strip), out=strip_cover)
        return cover

    def check_cover(self, box: Box) -> None:
        """Fail if a layer covers too little of the box, since clouds outside the layer would go undetected."""
        for _, _, overlay in self._bands:
            if (share := overlay.covered_share(box)) < _LEAST_COVER:
                reason = f"it covers only {share:.0%} of the scene" if share else "it lies elsewhere"
                raise overlay.failure(f"{reason}. {_REMEDY}")

    def close(self) -> None:
        self._open.close()


def _cover(kind: str, verdicts: Verdicts, overlay: Overlay, box: Box) -> NDArray[np.uint8]:
    values = overlay.read(box)
    is_missing = overlay.is_nodata(values)
    if kind == BINARY and not overlay.marks_with_255:
        is_missing |= values == 255
    # In a kind of layer that has a fill code, the file's nodata value can mean fill too. In the other kinds, nodata
    # means that the cover is unknown.
    is_fill = is_missing & (values == 0 if kind == "SCL" else values > 0) & bool((verdicts == Cover.FILL).any())
    values[is_missing] = 0
    codes = values.clip(0, len(verdicts) - 1).astype(np.uint16)
    if (wrong := values[codes != values]).size:
        raise overlay.failure(
            f"it holds {wrong[0]:g}, which is no code of {kind}; it may have been scaled with the bands. {_REMEDY}"
        )
    cover = verdicts[codes]
    cover[is_missing] = Cover.NONE
    cover[is_fill] = Cover.FILL
    return cover

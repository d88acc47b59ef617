"""A PNG of the mask over true colour. Clouds are hatched, snow is pale, and no data is transparent."""

import io
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtool.core.errors import ItemError, WriteFailure, describe
from mmtool.core.rasters.clouds import Clouds, Cover
from mmtool.core.rasters.gdal import open_raster
from mmtool.core.rasters.grid import Box
from mmtool.core.rasters.placing import box_around, pixels_in
from mmtool.core.rasters.scene import Scene
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.tasks.segment.columns import CLOUD, SNOW, class_colours, has_background
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.planning import ScenePlan, bands_of, needs_of
from mmtool.core.tasks.segment.reading import open_scene

LONGEST_SIDE = 1600
_OPACITY = 0.55
_RGB = ("RED", "GREEN", "BLUE")
_HATCH = (150, 150, 150)

Bytes = NDArray[np.uint8]


def scene_preview(
    plan: ScenePlan, family: SegmentFamily, band_option: Sequence[str], mask_path: str, class_names: Sequence[str]
) -> Image.Image:
    """The scene's preview, cropped to the area of interest if there is one."""
    box = (plan.area and box_around(plan.area, plan.grid)) or plan.grid.box
    with open_raster(mask_path) as file:
        if file.shape != plan.grid.shape:
            raise ItemError("the stored mask has another size than the scene; remove it to have it made again")
        mask = _thinned(lambda strip: file.read(1, window=strip.window), box)
    with closing(open_scene(plan)) as scene, closing(Clouds(plan.clouds, plan.grid)) as layers:
        scene.choose(_colour_bands(scene, plan, family, band_option))
        values = _thinned(lambda strip: scene.read(*strip).values, box)
        cover = _thinned(layers.read, box) * ((mask == NODATA) & values.any(axis=0))
    if plan.area is not None:
        cover *= _thinned(lambda strip: pixels_in(plan.area, strip), box)
    image = np.dstack([_painted(_stretched(values, mask), mask, class_names), np.uint8(255) * (mask != NODATA)])
    image[cover == Cover.SNOW] = (*SNOW, 255)
    rows, columns = np.nonzero(cover == Cover.CLOUD)
    image[rows, columns] = np.where(((rows + columns) % 8 < 2)[:, None], (*_HATCH, 255), (*CLOUD, 255))
    transform = plan.grid.transform
    is_south_up, is_mirrored = transform.e > 0 and not transform.is_identity, transform.a < 0
    return Image.fromarray(image[:: -1 if is_south_up else 1, :: -1 if is_mirrored else 1])


def photo_preview(photo: Image.Image, mask_path: str, class_names: Sequence[str]) -> Image.Image:
    photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    with fs.open_file(mask_path) as file:
        mask = np.asarray(Image.open(file, formats=["PNG"]).resize(photo.size, Image.Resampling.NEAREST))
    return Image.fromarray(_painted(np.asarray(photo), mask, class_names))


def write_png(image: Image.Image, path: str) -> None:
    image.save(data := io.BytesIO(), "PNG")
    try:
        write_atomically(Path(path), data.getvalue())
    except OSError as error:
        raise WriteFailure(f"Cannot write {path}: {describe(error)}.") from error


def _painted(ground: Bytes, mask: Bytes, class_names: Sequence[str]) -> Bytes:
    image = ground.copy()
    for number, colour in list(enumerate(class_colours(class_names)))[has_background(class_names) :]:
        inside = mask == number
        image[inside] = (ground[inside] * np.float32(1 - _OPACITY) + np.array(colour, np.float32) * _OPACITY).round()
    return image


def _colour_bands(scene: Scene, plan: ScenePlan, family: SegmentFamily, band_option: Sequence[str]) -> list[int]:
    """The last date's red, green and blue bands. If they are unknown, the model's first band is shown in grey."""
    last = plan.indexes[-len(family.bands) :]
    if set(_RGB) <= set(family.bands):
        return [last[family.bands.index(name)] for name in _RGB]
    with suppress(ItemError):
        needs, name = replace(needs_of(family), names=_RGB), acquisitions_of(plan.item)[0].name
        return bands_of(scene, name, needs, band_option, plan.tiling.box).indexes[-3:]
    return last[:1] * 3


def _thinned(read: Callable[[Box], NDArray[Any]], box: Box) -> NDArray[Any]:
    step = -(-max(box.width, box.height) // LONGEST_SIDE)
    return np.concatenate([read(strip)[..., ::step, ::step].copy() for strip in box.strips(step)], axis=-2)


def _stretched(values: NDArray[Any], mask: Bytes) -> Bytes:
    channels = []
    for band in values:
        with np.errstate(over="ignore"):
            band = np.nan_to_num(band.astype(np.float32)).clip(-1e6, 1e6)
        low, high = (
            np.percentile(valid_values, [1, 99]).tolist() if (valid_values := band[mask != NODATA]).size else (0, 1)
        )
        channels.append((255 * ((band - low) / max(high - low, 1e-9)).clip(0, 1) ** 0.8).astype(np.uint8))
    return np.dstack(channels)

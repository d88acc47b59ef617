"""A PNG of the mask over true colour."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtool.core.errors import ItemError, MmtoolError, describe
from mmtool.core.rasters.bands import BandNeeds, match_bands
from mmtool.core.rasters.scene import Scene
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.core.tasks.segment.colours import class_colours, has_background
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.reading import ScenePlan, open_scene

LONGEST_SIDE = 1600
_OPACITY = 0.55
_RGB = ("RED", "GREEN", "BLUE")


def write_preview(plan: ScenePlan, family: SegmentFamily, given: Sequence[str], mask_path: str, path: str) -> None:
    step = -(-max(plan.grid.width, plan.grid.height) // LONGEST_SIDE)
    with closing(Scene([mask_path])) as masks:
        masks.choose([0])
        mask = _thinned(masks, step)[0].astype(np.uint8)
    with closing(open_scene(plan.item)) as scene:
        scene.choose(_colour_bands(scene, plan, family, given))
        image = Image.fromarray(_stretched(_thinned(scene, step), scene.grid.shape == plan.grid.shape, mask))
    ground = np.asarray(image.resize(mask.shape[::-1]), np.float32)
    palette = np.zeros((256, 4), np.float32)
    for number, colour in list(enumerate(class_colours(family.class_names)))[has_background(family.class_names) :]:
        palette[number] = (*colour, _OPACITY)
    paint, share = palette[mask][..., :3], palette[mask][..., 3:]
    shown = np.dstack([ground * (1 - share) + paint * share, 255 * (mask != NODATA)]).round().astype(np.uint8)
    try:
        with replacing(Path(path)) as target, fs.open_file(target, "wb") as file:
            Image.fromarray(shown).save(file, "PNG")
    except OSError as error:
        raise MmtoolError(f"Cannot write {path}: {describe(error)}.") from error


def _colour_bands(scene: Scene, plan: ScenePlan, family: SegmentFamily, given: Sequence[str]) -> list[int]:
    """Grey, from the model's first band, where the scene does not say which are red, green and blue."""
    if set(_RGB) <= set(family.bands):
        return [plan.bands.indexes[family.bands.index(name)] for name in _RGB]
    with suppress(ItemError):
        needs = BandNeeds(_RGB, family.frames, family.layout, family.band_major)
        return match_bands([band.description for band in scene.bands], plan.item.name, needs, given).indexes[:3]
    return plan.bands.indexes[:1] * 3


def _thinned(scene: Scene, step: int) -> NDArray[np.float32]:
    height, width = scene.grid.shape
    rows = step * max(1, (4 << 20) // width // step)
    strips = (scene.read(top, 0, min(rows, height - top), width).values for top in range(0, height, rows))
    with np.errstate(over="ignore"):
        return np.concatenate([strip[:, ::step, ::step].astype(np.float32) for strip in strips], axis=1)


def _stretched(values: NDArray[np.float32], same_grid: bool, mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
    values = np.nan_to_num(values).clip(-1e6, 1e6)
    known = values[:, mask != NODATA] if same_grid else values.reshape(3, -1)
    low, high = np.percentile(known, [1, 99], axis=1)[..., None, None] if known.size else (0, 1)
    shares = ((values - low) / np.maximum(high - low, 1e-9)).clip(0, 1) ** 0.8
    return np.asarray(255 * shares, np.uint8).transpose(1, 2, 0).copy()

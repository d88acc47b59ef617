"""One scene's logits, tile by tile, into its mask and its class totals."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmtool.core.errors import ItemError
from mmtool.core.rasters.cog import CogWriter
from mmtool.core.rasters.geometry import footprint
from mmtool.core.rasters.tiling import Blender, Floats, Tile
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.colours import class_colours
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.reading import ScenePlan


class MaskWriter:
    def __init__(self, plan: ScenePlan, class_names: Sequence[str], paths: Mapping[str, str]) -> None:
        self.paths = paths
        self._grid = plan.grid
        self._names = class_names
        self._blender = Blender(plan.tiling, len(class_names))
        self._pixels, self._areas = np.zeros(256, np.int64), np.zeros(256)
        tags = {f"CLASS_{number}": name for number, name in enumerate(class_names)}
        tags["CLASS_NAMES"] = json.dumps(list(class_names), ensure_ascii=False)
        colours: dict[int, tuple[int, ...]] = {n: (*colour, 255) for n, colour in enumerate(class_colours(class_names))}
        self._writers = [CogWriter(Path(paths["mask_path"]), plan.grid, "uint8", NODATA, ["class"], tags, colours)]
        if path := paths.get("probabilities_path"):
            self._writers.append(CogWriter(Path(path), plan.grid, "float32", math.nan, class_names, tags))

    def add(self, tile: Tile, logits: Floats | None, valid: NDArray[np.bool_]) -> None:
        """A tile without data has no logits. None of its pixels is valid, so its share of the blend is never seen."""
        if logits is None:
            logits = np.zeros((len(self._names), *valid.shape), np.float32)
        elif not np.isfinite(logits).all():
            raise ItemError("the model's output is not finite; check --scale, or try --precision float32")
        scores = self._blender.add(tile, logits)
        _, height, width = scores.shape
        hidden = ~valid[:height, :width]
        classes = _first_largest(scores)
        classes[hidden] = NODATA
        self._writers[0].write(tile.top, tile.left, classes[None])
        self._pixels += np.bincount(classes.ravel(), minlength=256)
        if self._grid.is_placed:
            self._areas += np.bincount(
                classes.ravel(), self._grid.areas(tile.top, tile.left, height, width).ravel(), 256
            )
        if len(self._writers) > 1:
            odds = np.exp(scores - scores.max(axis=0))
            self._writers[1].write(tile.top, tile.left, np.where(hidden, np.float32("nan"), odds / odds.sum(axis=0)))

    def finish(self) -> Row:
        for writer in self._writers:
            writer.finish()
        grid = self._grid
        outline = footprint(grid) if grid.is_placed else None
        areas = self._areas.tolist() if grid.is_placed else [None] * 256
        return {
            "width": grid.width,
            "height": grid.height,
            "crs": grid.crs.to_string() if grid.crs else None,
            "geometry": outline and outline.wkb,
            "classes": [
                {"id": number, "name": name, "pixels": int(self._pixels[number]), "area_km2": areas[number]}
                for number, name in enumerate(self._names)
            ],
            "nodata_pixels": int(self._pixels[NODATA]),
        }

    def discard(self) -> None:
        for writer in self._writers:
            writer.discard()


def _first_largest(scores: Floats) -> NDArray[np.uint8]:
    """argmax over the first axis, where numpy's own is several times slower."""
    best, classes = scores[0], np.zeros(scores.shape[1:], np.uint8)
    for number in range(1, len(scores)):
        np.putmask(classes, scores[number] > best, number)
        best = np.maximum(best, scores[number])
    return classes

"""Finding a scene's reference mask, and scoring against it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from rasterio.vrt import WarpedVRT

from mmtool.core.errors import ItemError, require
from mmtool.core.rasters.gdal import gdal_reason, open_raster
from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.scene import band_count
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Files
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.kinds import RASTERS
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.outputs import is_own_output, scene_stem

_ROLE = re.compile(
    r"(s[12]|label)(hand|weak)|labels?|masks?|merged|images?|img|input|scene|gt|truth|target|ref(erence)?"
)


def _shared_name(stem: str) -> str:
    """Spain_1_S2Hand and Spain_1_LabelHand have the same one."""
    return " ".join(word for word in re.split(r"[\W_]+", stem.casefold()) if not _ROLE.fullmatch(word))


class Labels:
    """A single file serves every scene that it covers. Those of a folder or glob are matched by name."""

    def __init__(self, named: str) -> None:
        self._by_name: dict[str, list[Item]] = defaultdict(list)
        found = Files(named).items(Walker(RASTERS, Counter()))
        items = [item for item in found if item.parts and not is_own_output(item.name) and band_count(item.name) == 1]
        require(items, f"--labels found no one-band GeoTIFF in {named}.")
        self._only = items[0] if fs.is_file(named) else None
        self._files = {item.parts[0].path for item in items}
        for item in items:
            self._by_name[_shared_name(scene_stem(item))].append(item)

    def includes(self, path: str) -> bool:
        return fs.real_path(path) in self._files

    def of(self, scene: Item) -> Item | None:
        if self._only:
            return self._only
        own = scene.path.split(os.sep)[:-1]
        named = self._by_name.get(_shared_name(scene_stem(scene)), [])
        shared = [len(set(own) & set(label.path.split(os.sep))) for label in named]
        best = [label for label, count in zip(named, shared, strict=True) if count == max(shared)]
        return best[0] if len(best) == 1 else None

    def stamp(self, scene: Item) -> str:
        label = self.of(scene)
        return digest(label.path, label.stamp) if label else ""


def score(mask_path: str, label: File, class_names: Sequence[str]) -> list[Row] | None:
    """Each class's counts, IoU and F1. None if no pixel has both a class and a label."""
    count = len(class_names)
    confusion = np.zeros(count * count, np.int64)
    try:
        with ExitStack() as stack:
            mask, truth = (stack.enter_context(open_raster(path)) for path in (mask_path, label.path))
            grid, own = Grid.of(mask), Grid.of(truth)
            if not own.matches(grid) and grid.crs and own.crs and not grid.gcps:
                place = {"crs": grid.crs, "transform": grid.transform, "width": grid.width, "height": grid.height}
                truth = stack.enter_context(WarpedVRT(truth, dtype="float32", nodata=-1, **place))
            elif own.shape != grid.shape:
                raise ItemError("they have another size, and no coordinate system to line them up by")
            for _, window in mask.block_windows(1):
                found, wanted = mask.read(1, window=window), truth.read(1, window=window)
                known = (found != NODATA) & (wanted >= 0) & (wanted < count)
                if truth.nodata:  # a declared 0 is a class all the same
                    known &= wanted != truth.nodata
                confusion += np.bincount(wanted[known].astype(int) * count + found[known], minlength=count * count)
    except (OSError, ItemError) as error:
        raise ItemError(f"cannot use the labels in {label.path}: {gdal_reason(error)}") from error
    if not confusion.any():
        return None
    table = confusion.reshape(count, count)
    rows = []
    for number, name in enumerate(class_names):
        hits = int(table[number, number])
        extra, missed = int(table[:, number].sum()) - hits, int(table[number].sum()) - hits
        counts = {"true_positives": hits, "false_positives": extra, "false_negatives": missed}
        rows.append({"id": number, "name": name, **counts, **overlap(hits, extra + missed)})
    return rows


def overlap(hits: int, errors: int) -> dict[str, float | None]:
    if not hits + errors:
        return {"iou": None, "f1": None}
    return {"iou": hits / (hits + errors), "f1": 2 * hits / (2 * hits + errors)}

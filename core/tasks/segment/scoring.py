"""`--labels`: finding a scene's reference mask, and scoring against it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtool.core.errors import ItemError, describe, require
from mmtool.core.rasters.gdal import open_raster
from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.overlay import OUTSIDE, Overlay
from mmtool.core.rasters.scene import band_count
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Files
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import RASTERS, FileKind, extension_of, extensions
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.columns import has_background
from mmtool.core.tasks.segment.options import NODATA
from mmtool.core.tasks.segment.outputs import is_own_output, is_photo, scene_stem

_ROLE = re.compile(
    r"(s[12]|label)(hand|weak)|labels?|masks?|merged|images?|img|input|scene|gt|truth|target|ref(erence)?"
)
_KIND = RASTERS | FileKind("PNGs", extensions("png"))

COLUMNS = ("labels_path", "scores", "iou", "f1", "scored_share")
WARNINGS = ("not scored", "the labels")
"""The prefixes of the warnings about labels."""
_LARGE_SHARE = 0.05
"""Unscored pixels get a warning above this fraction of the scored labels that are not background."""

Pair = tuple[NDArray[np.uint8], NDArray[np.float32]]
"""Matching pieces of the mask and of its labels. The labels hold `OUTSIDE` where they do not cover the mask."""


def _shared_name(stem: str) -> str:
    """The stem without role words, so that Spain_1_S2Hand and Spain_1_LabelHand match."""
    return " ".join(word for word in re.split(r"[\W_]+", stem.casefold()) if not _ROLE.fullmatch(word))


class Labels:
    """The label files. A single file serves every scene it covers; files in a folder or glob are matched by name."""

    def __init__(self, source: str) -> None:
        self._by_name: dict[str, list[Item]] = defaultdict(list)
        candidates = Files(source).items(Walker(_KIND, Counter()))
        items = [
            item for item in candidates if item.parts and not is_own_output(item.name) and _has_one_band(item.name)
        ]
        require(items, f"--labels found no one-band GeoTIFF or PNG in {source}.")
        self._only = items[0] if fs.is_file(source) else None
        self._files = {item.parts[0].path for item in items}
        for item in items:
            self._by_name[_shared_name(scene_stem(item))].append(item)

    def includes(self, path: str) -> bool:
        return fs.real_path(path) in self._files

    def of(self, scene: Item) -> Item | None:
        if self._only:
            return self._only
        scene_folders = scene.path.split(os.sep)[:-1]
        candidates = self._by_name.get(_shared_name(scene_stem(scene)), [])
        candidates = [label for label in candidates if is_photo(scene) or extension_of(label.name) != ".png"]
        shared_folders = [len(set(scene_folders) & set(label.path.split(os.sep))) for label in candidates]
        best = [label for label, count in zip(candidates, shared_folders, strict=True) if count == max(shared_folders)]
        return best[0] if len(best) == 1 else None

    def stamp(self, scene: Item) -> str:
        label = self.of(scene)
        return digest(label.path, label.stamp) if label else ""


def _has_one_band(path: str) -> bool:
    if extension_of(path) != ".png":
        return band_count(path) == 1
    with suppress(OSError, Image.DecompressionBombError), fs.open_file(path) as file:
        return len(Image.open(file, formats=["PNG"]).getbands()) == 1
    return False


def scores(mask_path: str, label: Item, class_names: Sequence[str]) -> tuple[Row, list[str]]:
    """The score columns and any warnings. `class_names` are the model's, so new and usual water count as one class."""
    if mask_path.endswith(".png"):
        predicted, expected = _photo_pair(mask_path, label.parts[0].path)
        return _scored(
            [(predicted, expected)],
            label,
            class_names,
            255 in expected and bool(np.isin(expected, [0, 255]).all()),
            None,
        )
    with open_raster(mask_path) as mask, closing(Overlay(label.parts[0].path, Grid.of(mask), "the labels")) as truth:
        pairs = ((mask.read(1, window=strip.window), truth.read(strip)) for strip in Grid.of(mask).box.strips())
        return _scored(pairs, label, class_names, truth.marks_with_255, truth.nodata)


def overlap(hits: int, errors: int) -> dict[str, float | None]:
    if not hits + errors:
        return {"iou": None, "f1": None}
    return {"iou": hits / (hits + errors), "f1": 2 * hits / (2 * hits + errors)}


def _scored(
    pairs: Iterable[Pair], label: Item, names: Sequence[str], marks_with_255: bool, nodata: float | None
) -> tuple[Row, list[str]]:
    count, reads_255 = len(names), marks_with_255 and len(names) == 2
    confusion, stray_values = np.zeros(count * count, np.int64), Counter[str]()
    first, unseen = int(has_background(names)), 0
    for predicted, expected in pairs:
        predicted, expected = predicted[expected != OUTSIDE], expected[expected != OUTSIDE]
        expected = np.where(expected == 255, 1, expected) if reads_255 else expected
        is_class = (expected >= 0) & (expected < count) & (expected == np.floor(expected))
        if nodata:  # 0 is a class even if it is declared as nodata
            is_class &= expected != nodata
        is_seen = predicted != NODATA
        unseen += int(np.count_nonzero(is_class & ~is_seen & (expected >= first)))
        predicted, expected, is_class = np.minimum(predicted[is_seen], count - 1), expected[is_seen], is_class[is_seen]
        confusion += np.bincount(expected[is_class].astype(int) * count + predicted[is_class], minlength=count * count)
        values, counts = np.unique(expected[~is_class].round(1), return_counts=True)
        stray_values.update({f"{value:g}": n for value, n in zip(values.tolist(), counts.tolist(), strict=True)})
    matrix, left_out = confusion.reshape(count, count), stray_values.total()
    warnings = [f"the labels hold only 0 and 255, so 255 is read as {names[1]}"] if reads_255 else []
    scored = int(matrix[first:].sum())
    scored_share = scored / (scored + unseen) if scored + unseen else None
    if unseen > _LARGE_SHARE * scored:
        what = names[1] if len(names) == 2 else "classes"
        warnings.append(
            f"the labels have {unseen / (scored + unseen):.0%} of their {what} under cloud, snow or no data, "
            "where it is not scored"
        )
    if left_out > _LARGE_SHARE * scored:
        listed, share = (
            ", ".join(value for value, _ in stray_values.most_common(3)),
            left_out / (left_out + matrix.sum()),
        )
        warnings.append(
            f"the labels are outside the classes ({listed}) in {share:.1%} of the pixels, which are not scored"
        )
    if not matrix.any():
        return {}, [*warnings, f"not scored: no label in {label.path} falls on the scene"]
    rows = list(_class_rows(matrix, names))
    present = [row for row in rows[first:] if row["iou"] is not None]
    means = {name: fmean(row[name] for row in present) for name in ("iou", "f1") if present}
    return {"labels_path": label.path, "scores": rows, "scored_share": scored_share, **means}, warnings


def _class_rows(table: NDArray[np.int64], names: Sequence[str]) -> Iterator[Row]:
    for number, name in enumerate(names):
        hits = int(table[number, number])
        extra, missed = int(table[:, number].sum()) - hits, int(table[number].sum()) - hits
        counts = {"true_positives": hits, "false_positives": extra, "false_negatives": missed}
        yield {"id": number, "name": name, **counts, **overlap(hits, extra + missed)}


def _photo_pair(mask_path: str, label_path: str) -> Pair:
    try:
        with fs.open_file(mask_path) as mask, fs.open_file(label_path) as label:
            predicted = np.asarray(Image.open(mask, formats=["PNG"]))
            expected = np.asarray(Image.open(label, formats=["PNG", "TIFF"])).astype(np.float32)
    except OSError as error:
        raise ItemError(f"cannot use the labels {label_path}: {describe(error)}") from error
    if predicted.shape != expected.shape:
        raise ItemError(f"cannot use the labels {label_path}: they have another size than the upright photo")
    return predicted, expected

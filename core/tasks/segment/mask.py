"""Blending one scene's logits, tile by tile, into a draft of its mask."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mmtool.core.errors import ItemError, WriteFailure, describe
from mmtool.core.rasters.scratch import ScratchPlane
from mmtool.core.rasters.side_files import fingerprint
from mmtool.core.rasters.tiling import Blender, Floats, Tile
from mmtool.core.storage.names import digest
from mmtool.core.tasks.segment.outputs import side_files_of
from mmtool.core.tasks.segment.planning import ScenePlan
from mmtool.core.tasks.segment.progress import Progress
from mmtool.core.tasks.segment.reading import View, Views
from mmtool.core.tasks.segment.threshold import Cut, first_largest, softmax


class MaskWriter:
    """The draft has a plane of `View`s and one of classes. It may also have each pixel's value for the threshold, and
    each class's probability. They cover the tiling's box."""

    def __init__(
        self, plan: ScenePlan, class_count: int, cut: Cut | None, probabilities: bool, folder: Path, *, resumes: bool
    ) -> None:
        """With `resumes`, the draft is stored in `folder`, and an earlier run's checkpoint there is continued."""
        self.cut, self._class_count, self._folder = cut, class_count, folder
        self._blender, self._tile_count = Blender(plan.tiling, class_count), len(plan.tiling)
        with self._explained():
            self.progress = Progress(folder, _identity(plan, probabilities)) if resumes else None
            self._file = self.progress.planes if self.progress else tempfile.TemporaryFile(dir=folder.parent)  # noqa: SIM115
        self.tiles_done = self.progress.tiles_done if self.progress else 0
        if self.progress and self.tiles_done:
            self._blender.overlaps = self.progress.overlaps
        planes: list[ScratchPlane] = []
        for dtype in [np.uint8] * 2 + [np.float32] * (1 + class_count * probabilities):
            planes.append(ScratchPlane(self._file, planes[-1].end if planes else 0, plan.tiling.box, dtype))
        self.views, self.classes, self.values, *self.probabilities = planes

    def add(self, tile: Tile, logits: Floats | None, views: Views, ends_batch: bool = False) -> None:
        """`logits` is None for a tile in which no pixel gets a class. Zeros are blended in and never reach the mask."""
        if logits is None:
            logits = np.zeros((self._class_count, *views.shape), np.float32)
        elif not np.isfinite(logits).all():
            raise ItemError("the model's output is not finite; check --scale, or try --precision float32")
        scores = self._blender.add(tile, logits)
        views = views[: scores.shape[1], : scores.shape[2]]
        self.tiles_done += 1
        with self._explained():
            if views.any():
                self.views.write(tile.top, tile.left, views)
            if (views >= View.CLEAR).any():
                self._store(tile, scores)
            # The last bit of a logit can depend on its batch, so a resumed scene must form the same batches.
            if self.progress and ends_batch:
                self.progress.note(self.tiles_done, self._blender.overlaps, is_last=self.tiles_done == self._tile_count)

    def close(self) -> None:
        (self.progress or self._file).close()

    def _store(self, tile: Tile, scores: Floats) -> None:
        values, classes = self.cut.split(scores) if self.cut else (None, first_largest(scores))
        self.classes.write(tile.top, tile.left, classes)
        if values is not None:
            self.values.write(tile.top, tile.left, values)
        for plane, probabilities in zip(self.probabilities, softmax(scores) if self.probabilities else (), strict=True):
            plane.write(tile.top, tile.left, probabilities)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WriteFailure(
                f"Cannot write {self._folder.parent}: {describe(error)}.\n"
                "Finished work is kept. Put that right and run the same command to finish."
            ) from error


def _identity(plan: ScenePlan, probabilities: bool) -> str:
    decisions = json.dumps([plan.facts, plan.indexes, plan.dates, plan.tiling.box, probabilities])
    return digest(plan.item.stamp, fingerprint(side_files_of(plan.item)), decisions)

"""Blending one scene's logits, tile by tile, into a draft of its mask."""

import io
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile

import numpy as np

from mmtool.core.errors import ItemError, WriteFailure, describe
from mmtool.core.rasters.scene import read_through
from mmtool.core.rasters.scratch import ScratchPlane
from mmtool.core.rasters.side_files import fingerprint
from mmtool.core.rasters.tiling import Blender, Floats, Tile
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import locked, write_atomically
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.outputs import side_files_of
from mmtool.core.tasks.segment.planning import ScenePlan
from mmtool.core.tasks.segment.reading import View, Views
from mmtool.core.tasks.segment.refinements import Cut, first_largest, softmax

SAVE_SECONDS = 10.0
_PLANES, _STATE, _ROW, _ADVANCED, _LOCK = "planes", "state.npz", "row.json", "advanced", "lock"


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


def progress_folder(masks: str, mask_key: str, item: Item) -> Path:
    return Path(masks, f".{digest(item.key, mask_key)}.progress")


def read_suspect(masks: str, mask_key: str, item: Item) -> None:
    """Decode a scene for the crash guard.

    Skipped if the last run saved a checkpoint before it died, since it was then most likely killed from outside.
    """
    if not fs.exists(progress_folder(masks, mask_key, item) / _ADVANCED):
        for acquisition in acquisitions_of(item):
            read_through(acquisition)


class Progress:
    """`planes` holds the finished pixels. The state holds the count of their tiles, and the blender's overlaps."""

    def __init__(self, folder: Path, identity: str) -> None:
        """`identity` is a hash of all that determines the pixels. A checkpoint with another identity is dropped."""
        self._folder, self._identity, self._saved_at = folder, identity, time.monotonic()
        with ExitStack() as stack:
            fs.make_folder(folder)
            try:
                stack.enter_context(locked(folder / _LOCK))
            except BlockingIOError:
                raise ItemError("another run is making this scene's mask; run the command again after it") from None
            fs.remove(folder / _ADVANCED)
            self.tiles_done, self.overlaps = self._restored()
            if not self.tiles_done:
                fs.remove(folder / _ROW)
                fs.remove(folder / _STATE)
            self.planes: BinaryIO = stack.enter_context(
                fs.open_file(folder / _PLANES, "r+b" if self.tiles_done else "w+b")
            )
            self._open = stack.pop_all()

    def note(self, tiles_done: int, overlaps: list[Floats], *, is_last: bool) -> None:
        """Save a checkpoint every SAVE_SECONDS, and at the last tile of a scene that already has one."""
        if time.monotonic() - self._saved_at < SAVE_SECONDS and not (is_last and self.tiles_done):
            return
        fs.sync(self._folder / _PLANES)
        state = io.BytesIO()
        np.savez(state, *overlaps, identity=self._identity, tiles=tiles_done, size=fs.size(self._folder / _PLANES))
        write_atomically(self._folder / _STATE, state.getvalue())
        fs.write_bytes(self._folder / _ADVANCED, b"")
        self.tiles_done, self._saved_at = tiles_done, time.monotonic()

    def note_published(self, row: Row) -> None:
        """Record that the COGs are written, together with the scene's row."""
        if self.tiles_done:
            text = json.dumps(row | {"geometry": row["geometry"] and row["geometry"].hex()})
            write_atomically(self._folder / _ROW, text.encode())

    def published(self) -> Row | None:
        with suppress(OSError, ValueError):
            row: Row = json.loads(fs.read_bytes(self._folder / _ROW))
            return row | {"geometry": row["geometry"] and bytes.fromhex(row["geometry"])}
        return None

    def close(self) -> None:
        """A checkpoint stays until the scene's row is stored."""
        self._open.close()
        if not self.tiles_done:
            fs.remove_tree(self._folder)

    def _restored(self) -> tuple[int, list[Floats]]:
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile):
            state = np.load(io.BytesIO(fs.read_bytes(self._folder / _STATE)))
            if state["identity"] == self._identity and fs.size(self._folder / _PLANES) >= state["size"]:
                return int(state["tiles"]), [state[f"arr_{number}"] for number in range(3)]
        return 0, []

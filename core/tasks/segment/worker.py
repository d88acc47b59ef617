"""The workers for scenes and for photos."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from PIL import Image

from mmtool.core.compute.out_of_memory import TOO_LARGE, Batcher, attempt
from mmtool.core.compute.threads import single_core_threads
from mmtool.core.errors import ItemError, describe
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.tiling import Floats, Tile
from mmtool.core.registry.inputs import Raster
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import PhotoFamily, PixelRule, SegmentFamily, TileInput
from mmtool.core.run.summary import Tally
from mmtool.core.run.task import Job, Jobs, Outcome, Results, Worker
from mmtool.core.tasks.segment.columns import class_colours, class_totals
from mmtool.core.tasks.segment.extras import Extras, read_photo
from mmtool.core.tasks.segment.planning import ScenePlan, plan_scene
from mmtool.core.tasks.segment.preview import write_png
from mmtool.core.tasks.segment.reading import Views, is_wanted, raster_of, read_runs
from mmtool.core.tasks.segment.writing import OpenScene, SceneResults, SceneWriter

if TYPE_CHECKING:
    from mmtool.core.compute.backends.base import Backend

log = logging.getLogger(__name__)

T = TypeVar("T")

Prepared = tuple[Any, tuple[int, int]]
"""The network's input, and the photo's height and width."""


class Predictor:
    def __init__(self, family: SegmentFamily, backend: Backend, batch: int) -> None:
        self._family, self._batcher = family, Batcher(backend, batch)

    @property
    def batch(self) -> int:
        return self._batcher.size

    def processed(self, raster: Raster) -> TileInput:
        tile: TileInput = registry.process(self._family, [raster])
        return tile

    def logits(self, tiles: Sequence[TileInput]) -> Iterator[Floats | ItemError]:
        for logits in self._batcher.map(self._predict, tiles):
            yield ItemError(f"{TOO_LARGE}; use a smaller --tile") if logits is None else logits

    def _predict(self, tiles: Sequence[TileInput]) -> list[Floats]:
        import torch

        with torch.inference_mode():
            return list(self._family.predict(tiles).float().cpu().numpy())


@dataclass(frozen=True)
class RulePredictor:
    """As a `Predictor`, in NumPy. Each tile is a batch of its own."""

    rule: PixelRule
    batch: int = 1

    def processed(self, raster: Raster) -> TileInput:
        return TileInput(cast(Any, raster.values))

    def logits(self, tiles: Sequence[TileInput]) -> Iterator[Floats | ItemError]:
        return (self.rule.logits(np.asarray(tile.pixels[:, 0])) for tile in tiles)


@dataclass
class _QueuedTile:
    scene: OpenScene
    tile: Tile
    views: Views
    input: TileInput | None
    is_wanted: bool


class SegmentWorker(Worker[ScenePlan]):
    def __init__(self, results: SceneResults, predictor: Predictor | RulePredictor) -> None:
        self._family, self._settings = results.family, results.settings
        self._results = results
        self._predictor = predictor
        self._waiting: list[_QueuedTile] = []
        self._open: list[OpenScene] = []
        self.prefetch = max(4, min(predictor.batch, 32))

    def prepare(self, job: Job) -> ScenePlan:
        return plan_scene(job.item, self._family, self._settings.options, self._settings.refinements)

    def run(self, jobs: Jobs[ScenePlan], counts: Counter[str]) -> Iterator[Outcome]:
        self._counts = counts
        self._waiting, self._open = [], []
        self._writer = writer = SceneWriter(self._results, self._predictor.batch + 1)
        with gdal_settings(), closing(writer), _reader_thread() as reader:
            while True:
                if taken := jobs.take(1, wait=not self._waiting and not writer.is_finishing):
                    yield from self._take_in(*taken[0], reader)
                elif self._waiting:
                    yield from self._flush()
                elif writer.is_finishing:
                    yield from writer.outcomes(wait=True)
                else:
                    return

    def _take_in(self, job: Job, plan: ScenePlan, reader: Executor) -> Iterator[Outcome]:
        # A resumable scene shares no batch with other scenes, so that its batches are the same in every run.
        if is_large := len(plan.tiling) > self._predictor.batch:
            yield from self._flush()
        try:
            scene = self._writer.open(job, plan, resumes=is_large)
        except ItemError as error:
            yield job, self._results.failure(str(error))
            return
        if start := scene.mask.tiles_done:
            log.info("%s goes on after tile %d of %d.", job.item.path, start, len(plan.tiling))
        self._open.append(scene)
        scene.tiles_to_count = sum(is_wanted(plan, tile) for tile in islice(plan.tiling, start, None))
        self._counts[Tally.TILES_LISTED] += scene.tiles_to_count
        self._counts[Tally.SCENES_LISTED] += 1
        try:
            for run in _prefetched(read_runs(plan, start), reader):
                for tile in run.tiles:
                    raster, views = raster_of(plan, run, tile, self._family.frames)
                    processed = None if raster is None else self._predictor.processed(raster)
                    yield from self._queue(_QueuedTile(scene, tile, views, processed, run.pixels is not None))
                    if scene.error:
                        raise ItemError(scene.error)
            if is_large:
                yield from self._flush(reading=True)
        except ItemError as error:
            scene.error = str(error)
        # Finish the scene only now, because the reader's last step checks that the files did not change.
        yield from self._finished(read_through=True)

    def _queue(self, entry: _QueuedTile) -> Iterator[Outcome]:
        forms = [other.input.form for other in self._waiting if other.input]
        if forms and entry.input and entry.input.form != forms[0]:
            yield from self._flush(reading=True)
            forms = []
        self._waiting.append(entry)
        count = len(forms) + (entry.input is not None)
        if count == 0 or count >= self._predictor.batch or len(self._waiting) > 64 + count:
            yield from self._flush(reading=True)

    def _flush(self, *, reading: bool = False) -> Iterator[Outcome]:
        entries, self._waiting = self._waiting, []
        outputs = self._predictor.logits([entry.input for entry in entries if entry.input])
        for entry in entries:
            logits = next(outputs) if entry.input else None
            if isinstance(logits, ItemError):
                entry.scene.error = str(logits)
            else:
                self._writer.add(entry.scene, entry.tile, logits, entry.views, entry is entries[-1])
            entry.scene.tiles_left -= 1
            entry.scene.tiles_to_count -= entry.is_wanted
            self._counts[Tally.TILES] += entry.is_wanted
            self._counts[Tally.EMPTY_TILES] += entry.is_wanted and logits is None
        yield from self._finished(read_through=not reading)

    def _finished(self, *, read_through: bool) -> Iterator[Outcome]:
        for scene in self._open[: None if read_through else -1]:
            if scene.error or not scene.tiles_left:
                self._counts[Tally.TILES_LISTED] -= scene.tiles_to_count
                self._waiting = [entry for entry in self._waiting if entry.scene is not scene]
                self._open.remove(scene)
                self._writer.finish(scene)
                yield from self._writer.outcomes()
        yield from self._writer.outcomes()


@contextmanager
def _reader_thread() -> Iterator[Executor]:
    """A thread for reading. rasterio's settings are thread-local, so they are entered and left on that thread."""
    with single_core_threads(1) as pool:
        settings = ExitStack()
        pool.submit(settings.enter_context, gdal_settings()).result()
        try:
            yield pool
        finally:
            pool.submit(settings.close).result()


def _prefetched(values: Generator[T], pool: Executor) -> Iterator[T]:
    """The next value is made in the pool while this one is in use."""
    with closing(values):
        future = pool.submit(next, values, None)
        try:
            while (value := future.result()) is not None:
                future = pool.submit(next, values, None)
                yield value
        finally:
            future.exception()  # a generator cannot be closed while it runs


@dataclass
class PhotoWorker(Worker[Prepared]):
    family: PhotoFamily
    backend: Backend
    extras: Extras
    mask_key: str

    def prepare(self, job: Job) -> Prepared:
        photo = read_photo(job.item)
        return registry.process(self.family, [photo]), (photo.height, photo.width)

    def run(self, jobs: Jobs[Prepared], counts: Counter[str]) -> Iterator[Outcome]:
        while taken := jobs.take(1, wait=True):
            yield taken[0][0], self._results(taken[0][0], *taken[0][1])

    def _results(self, job: Job, processed: Any, size: tuple[int, int]) -> Results:
        import torch

        try:
            classes = attempt(self.backend, partial(torch.inference_mode()(self.family.classify), processed, size))
        except (ItemError, RuntimeError, ValueError) as error:  # such as a photo that is too narrow for the network
            return self.extras.failure(describe(error))
        if classes is None:
            return self.extras.failure(TOO_LARGE)
        names, mask = self.family.class_names, Image.fromarray(classes)
        mask.putpalette([part for colour in class_colours(names) for part in colour])
        paths = self.extras.settings.outputs.paths(job.item, job.content or "", self.mask_key)
        write_png(mask, paths["mask_path"])
        totals = class_totals(names, np.array(mask.histogram()), None)
        row = {**paths, "height": size[0], "width": size[1], "classes": totals, "nodata_pixels": 0, "warnings": []}
        return self.extras.added_to(row, job.item)

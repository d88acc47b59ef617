"""Writing masks while the model runs: one thread blends and stores tiles, and another finishes whole scenes."""

from collections import deque
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from mmtool.core.compute.threads import single_core_threads
from mmtool.core.errors import ItemError
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.tiling import Floats, Tile
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.run.task import Job, Outcome, Results
from mmtool.core.sources.items import content_hash
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.extras import Extras
from mmtool.core.tasks.segment.mask import MaskWriter, progress_folder
from mmtool.core.tasks.segment.planning import ScenePlan
from mmtool.core.tasks.segment.publishing import publish
from mmtool.core.tasks.segment.reading import Views, check_unchanged
from mmtool.core.tasks.segment.settings import SegmentSettings

_QUEUED_SCENES = 2
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class SceneResults:
    settings: SegmentSettings
    family: SegmentFamily
    mask_key: str
    """A digest of all that changes a mask."""

    def draft(self, plan: ScenePlan, *, resumes: bool) -> MaskWriter:
        names, outputs, threshold = self.family.class_names, self.settings.outputs, self.settings.refinements.threshold
        folder = progress_folder(outputs.folder, self.mask_key, plan.item)
        cut = threshold.bound(names, self.family.is_index) if threshold and not plan.filter else None
        return MaskWriter(plan, len(names), cut, outputs.probabilities, folder, resumes=resumes)

    def of(self, job: Job, plan: ScenePlan, draft: MaskWriter) -> Results:
        try:
            row = draft.progress.published() if draft.progress else None
            if not row or not self.settings.outputs.has_mask(row):
                row = self._published(job, plan, draft)
        except ItemError as error:
            return self.failure(str(error))
        return Extras(self.settings, self.family).added_to(row, job.item, plan)

    def _published(self, job: Job, plan: ScenePlan, draft: MaskWriter) -> Row:
        content = job.content or content_hash(job.item)
        check_unchanged(job.item)
        paths = self.settings.outputs.paths(job.item, content, self.mask_key)
        row = publish(plan, draft, self.family.class_names, self.settings.refinements, paths)
        row |= {**paths, "sha256": content}
        if draft.progress:
            with suppress(OSError):  # it only saves time
                draft.progress.note_published(row)
        return row

    def failure(self, message: str) -> Results:
        return Extras(self.settings, self.family).failure(printable(message))


@dataclass(eq=False)
class OpenScene:
    """A scene whose tiles are still being processed."""

    job: Job
    plan: ScenePlan
    mask: MaskWriter
    tiles_left: int
    tiles_to_count: int = 0
    """How many of the remaining tiles touch the area of interest."""
    error: str | None = None
    """The message for the scene's error row."""
    failure: Exception | None = None
    last_write: Future[None] | None = None


class SceneWriter:
    """Both queues are bounded, so a slow disk holds the model up instead of filling memory."""

    def __init__(self, results: SceneResults, queued_tiles: int) -> None:
        self._results, self._queued_tiles = results, queued_tiles
        self._masks: list[MaskWriter] = []
        self._tiles: deque[Future[None]] = deque()
        self._scenes: deque[tuple[OpenScene, Future[Results]]] = deque()
        self._threads = ExitStack()
        self._finisher, self._blender = (self._threads.enter_context(single_core_threads(1)) for _ in range(2))

    @property
    def is_finishing(self) -> bool:
        return bool(self._scenes)

    def open(self, job: Job, plan: ScenePlan, *, resumes: bool) -> OpenScene:
        self._masks.append(mask := self._results.draft(plan, resumes=resumes))
        return OpenScene(job, plan, mask, len(plan.tiling) - mask.tiles_done)

    def add(self, scene: OpenScene, tile: Tile, logits: Floats | None, views: Views, ends_batch: bool) -> None:
        scene.last_write = self._blender.submit(self._add, scene, tile, logits, views, ends_batch)
        self._tiles.append(scene.last_write)
        while len(self._tiles) > self._queued_tiles:
            self._tiles.popleft().result()

    def finish(self, scene: OpenScene) -> None:
        """Queue the writing of the scene's COGs and all that is derived from them. Call it after the last `add`."""
        self._scenes.append((scene, self._finisher.submit(self._finish, scene)))

    def outcomes(self, *, wait: bool = False) -> Iterator[Outcome]:
        """Yield the finished scenes, in order.

        `wait` blocks only briefly, since a new scene may be ready to run first.
        """
        if wait and self._scenes:
            futures.wait([self._scenes[0][1]], _POLL_SECONDS)
        while self._scenes and (self._scenes[0][1].done() or len(self._scenes) > _QUEUED_SCENES):
            scene, future = self._scenes.popleft()
            results = future.result()
            self._masks.remove(scene.mask)
            scene.mask.close()
            yield scene.job, results

    def close(self) -> None:
        self._threads.close()
        for mask in self._masks:
            mask.close()

    def _add(self, scene: OpenScene, tile: Tile, logits: Floats | None, views: Views, ends_batch: bool) -> None:
        try:
            if not scene.error and not scene.failure:
                scene.mask.add(tile, logits, views, ends_batch)
        except ItemError as error:
            scene.error = str(error)
        except Exception as error:  # such as a full disk, which ends the run. The mask must not be published meanwhile.
            scene.failure = error
            raise

    def _finish(self, scene: OpenScene) -> Results:
        if scene.last_write:
            scene.last_write.result()
        if scene.failure:
            raise scene.failure
        with gdal_settings():
            if scene.error:
                return self._results.failure(scene.error)
            return self._results.of(scene.job, scene.plan, scene.mask)

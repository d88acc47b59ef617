"""Profiling a segmentation model."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mmtool.core.compute.runtime import Runtime
from mmtool.core.errors import ItemError, MmtoolError, UsageError
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.tiling import Tiling
from mmtool.core.registry.registry import registry
from mmtool.core.registry.segment_family import SegmentFamily
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Item
from mmtool.core.tasks.profile.meters import Stopwatch, item_seconds
from mmtool.core.tasks.profile.result import LOADING_MARGIN, NEARLY_BEST, Profile, batch_sizes
from mmtool.core.tasks.segment.loader import LARGE_SCENE, segment_memory
from mmtool.core.tasks.segment.mask import MaskWriter
from mmtool.core.tasks.segment.planning import ScenePlan, plan_scene
from mmtool.core.tasks.segment.publishing import publish
from mmtool.core.tasks.segment.reading import is_wanted, raster_of, read_runs
from mmtool.core.tasks.segment.refinements import Refinements
from mmtool.core.tasks.segment.settings import SegmentSettings
from mmtool.core.tasks.segment.task import SegmentTask

log = logging.getLogger(__name__)


class SegmentProfiler:
    def __init__(self, settings: SegmentSettings, named: list[str], null: bool, guard: OutputGuard) -> None:
        self.listing = settings.listing(named, null, guard) if named else None
        self.task = SegmentTask(settings, settings.hardware, None, self.listing)
        self.model = self.task.model
        if not isinstance(self.task.family, SegmentFamily):
            raise UsageError("`profile` does not cover models for photos. Time one with `segment --limit 10`.")
        self._family = self.task.family

    @torch.inference_mode()
    def run(self, items: Iterator[Item] | None, runtime: Runtime, watch: Stopwatch, profile: Profile) -> None:
        self._runtime, self._watch, self._profile = runtime, watch, profile
        family, backend = self._family, runtime.backend
        plan, tiles = self._survey(items) if items else (None, None)
        scene = plan.grid.shape if plan else LARGE_SCENE
        family.tile = min(family.tile, max(scene))
        profile.unit, profile.items = "tile", tiles
        profile.largest = (
            f"{plan.item.path if plan else 'a dummy scene'}: {scene[1]} x {scene[0]}, in tiles of {family.tile}"
        )
        weights = family.weight_bytes(self._runtime)
        before = 0 if profile.is_estimate and not backend.uses_host_memory else backend.used_memory()
        resident, loading = before + weights.resident, before + weights.loading
        profile.is_estimate |= (
            max(loading, segment_memory(family, self._runtime, resident, scene).peak(1)) > profile.budget
        )
        if not profile.is_estimate:
            with self._watch.stage("load"):
                family.load(self._runtime)
            resident = max(resident, backend.used_memory())
            loading = int(backend.peak_memory() * LOADING_MARGIN)
        model = segment_memory(family, self._runtime, resident, scene)
        profile.memory = {"process": before, "weights": resident - before, "loading": loading, "vision": model.per_item}
        for batch in batch_sizes(self.task.settings.hardware.batch_size, max(4, backend.limits.tiles)):
            profile.add(batch, max(loading, model.peak(min(batch, tiles or batch))))
        if not profile.is_estimate:
            self._measure(plan, backend.peak_memory())
        if (chosen := profile.recommend(backend.limits.tiles)) and profile.stages:
            profile.stages["vision"] = self._tile_seconds[chosen["batch_size"]]

    def _survey(self, items: Iterator[Item]) -> tuple[ScenePlan, int]:
        """The widest scene, and the total number of tiles."""
        widest, tiles, problem = None, 0, ""
        for item in items:
            try:
                if item.problem:
                    raise ItemError(item.problem)
                plan = plan_scene(item, self._family, self.task.settings.options, self.task.settings.refinements)
            except ItemError as error:
                problem = f"{item.path}: {error}"
                continue
            tiles += sum(is_wanted(plan, tile) for tile in plan.tiling)
            widest = max([plan, widest or plan], key=lambda plan: plan.grid.shape[::-1])
        if widest is None:
            raise MmtoolError(f"No scene of the sources can be used. {problem}.")
        if problem:
            log.warning("Some scenes cannot be used, such as %s.", problem)
        return widest, tiles

    def _measure(self, plan: ScenePlan | None, loading_peak: int) -> None:
        family, profile, backend = self._family, self._profile, self._runtime.backend
        with self._watch.stage("decode"):
            tile = registry.process(family, [family.dummy_input()])
        profile.stages = {"read": 0.0, "decode": self._watch.laps["decode"][0], "vision": 0.0, "write": 0.0}
        profile.stages |= self._around_the_model(plan) if plan else {}
        family.predict([tile])  # a warm-up: the first call chooses kernels, or converts to int8
        self._tile_seconds: dict[int, float] = {}
        for row in (row for row in profile.rows if row["fits"]):
            batch, best = row["batch_size"], min(self._tile_seconds.values(), default=np.inf)
            count = min(batch, profile.items or batch)
            backend.reset_peak_memory()
            with self._watch.stage("vision", batch=batch):
                family.predict([tile] * count).cpu()
            self._tile_seconds[batch] = self._watch.laps["vision"][-1] / count
            seconds = item_seconds(profile.stages | {"vision": self._tile_seconds[batch]}, self._runtime)
            row["measured_peak_bytes"], row["items_per_second"] = max(loading_peak, backend.peak_memory()), 1 / seconds
            row["job_seconds"] = profile.items and self._watch.start_up + profile.items * seconds
            if self._tile_seconds[batch] > NEARLY_BEST * best:  # doubling gained nothing
                break

    def _around_the_model(self, plan: ScenePlan) -> dict[str, float]:
        """Seconds per tile outside the model, measured on the scene's first run of tiles."""
        family, laps = self._family, self._watch.laps
        with gdal_settings(), tempfile.TemporaryDirectory() as folder, closing(read_runs(plan)) as runs:
            with self._watch.stage("read"):
                run = next(run for run in runs if run.pixels)
            plan = replace(plan, tiling=Tiling(run.tiles[0].height, run.tiles[0].width, family.tile, 0))
            with closing(
                MaskWriter(plan, len(family.class_names), None, False, Path(folder, "draft"), resumes=False)
            ) as draft:
                with self._watch.stage("decode tile"):
                    _, views = raster_of(plan, run, run.tiles[0], family.frames)
                with self._watch.stage("write"):
                    draft.add(tile := next(iter(plan.tiling)), None, views)
                    small = replace(plan, grid=plan.grid.cropped(tile.box))
                    publish(small, draft, family.class_names, Refinements(), {"mask_path": f"{folder}/mask.tif"})
        return {"read": laps["read"][0] / len(run.tiles), "decode": laps["decode tile"][0], "write": laps["write"][0]}

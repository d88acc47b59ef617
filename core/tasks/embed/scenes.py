"""Embedding scenes, with a row for each tile. They are found and read as `segment` does it."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial

import pyarrow as pa
import shapely

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import ItemError, require
from mmtool.core.flags.embed import TileFlags
from mmtool.core.loading.checkpoint import ModelChoice, model_aliases
from mmtool.core.rasters.gdal import gdal_settings
from mmtool.core.rasters.geometry import GEO_FOOTER, footprint
from mmtool.core.registry.embed_family import SceneEncoder
from mmtool.core.registry.registry import registry
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Job, Jobs, Outcome, Results, StoredRows, Task, Worker
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.storage.kinds import SCENES
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import EMBEDDING, Evolution, Footer, Row, TableSpec
from mmtool.core.tasks.embed.encoder import Encoder, EncoderSpec, mean_direction
from mmtool.core.tasks.segment.columns import SEGMENTS
from mmtool.core.tasks.segment.listing import SceneLister
from mmtool.core.tasks.segment.loader import check_reading
from mmtool.core.tasks.segment.outputs import beside_scene
from mmtool.core.tasks.segment.planning import ScenePlan, plan_scene
from mmtool.core.tasks.segment.reading import Run, View, is_wanted, raster_of, read_runs
from mmtool.core.tasks.segment.settings import SegmentSettings
from mmtool.core.tasks.segment.task import remote_content

_OF_TILE = dict.fromkeys(("top", "left", "height", "width"), pa.int32()) | {"clear_share": pa.float64()}
_OF_SCENE = ("geometry", "bands", "bands_from", "scale", "offset", "scale_from", "warnings", "sha256")


class EmbedScenes(Task):
    streams_input = True

    def __init__(
        self,
        choice: ModelChoice,
        settings: SegmentSettings,
        hardware: Hardware,
        stored: Footer | None,
        listing: Listing | None,
    ) -> None:
        self.encoder = spec = EncoderSpec.of(choice, hardware, stored, reads_text=False)
        self.reader = reader = SceneReading(spec, settings)
        check_reading(reader.family, settings.options, spec.model.checkpoint.name)
        refinements = settings.refinements.settings(None)
        footer = {**spec.settings, "table": "tiles", **settings.options.footer()}
        footer |= {name: refinements[name] for name in ("aoi", "cloud_mask")}
        columns = {EMBEDDING: spec.column_type, **_OF_TILE, **{name: SEGMENTS[name] for name in _OF_SCENE}}
        evolution = Evolution((), TileFlags.recorded_defaults(), model_aliases(spec.model.checkpoint))
        self.tables = [TableSpec(columns, footer, GEO_FOOTER, evolution)]
        self.load, self.decoder = reader.start, reader.read_through
        if listing:
            named = {source.location for source in listing.sources if source.location}
            listing.narrow(SCENES, SceneLister(settings, reader.family, named, settings.refinements.uses_own_layers))

    def shared_paths(self) -> list[str]:
        return [*self.encoder.shared_paths(), *self.reader.settings.refinements.files]

    def admit(self, job: Job, earlier: StoredRows) -> bool:
        job.content = remote_content(job.item)
        return bool(job.content) or super().admit(job, earlier)

    def work(self, item: Item, content: str) -> str:
        """A name can say what the bands are, so it counts."""
        return digest(content, item.path, beside_scene(item))

    def check(self, item: Item) -> None:
        self.reader.plan(item)

    def failure(self, job: Job, message: str) -> Results:
        return [[{"error": message}]]

    def finish(self, job: Job, results: Results, summary: Summary, earlier: StoredRows) -> Results:
        return [[row | {"sha256": None if remote_content(job.item) else job.content} for row in results[0]]]


class SceneReading:
    def __init__(self, spec: EncoderSpec, settings: SegmentSettings) -> None:
        self._spec, self.settings = spec, settings
        self.family = self._new_family()
        """Not loaded."""

    def plan(self, item: Item) -> ScenePlan:
        return plan_scene(item, self.family, self.settings.options, self.settings.refinements)

    def read_through(self, item: Item) -> None:
        with gdal_settings():
            deque(read_runs(self.plan(item)), 0)

    def start(self) -> AbstractContextManager["SceneWorker"]:
        return nullcontext(SceneWorker(self, self._spec.start(self._new_family())))

    def _new_family(self) -> SceneEncoder:
        family = self._spec.new_family()
        require(isinstance(family, SceneEncoder), f"The table holds tiles, and {family.checkpoint.name} reads images.")
        assert isinstance(family, SceneEncoder)
        family.tile = self.settings.options.tile
        return family


class SceneWorker(Worker[ScenePlan]):
    def __init__(self, reading: SceneReading, encoder: Encoder) -> None:
        self._reading, self._encoder = reading, encoder

    def prepare(self, job: Job) -> ScenePlan:
        return self._reading.plan(job.item)

    def run(self, jobs: Jobs[ScenePlan], counts: Counter[str]) -> Iterator[Outcome]:
        while taken := jobs.take(1, wait=True):
            job, plan = taken[0]
            counts[Tally.SCENES_LISTED] += 1
            counts[Tally.TILES_LISTED] += sum(map(partial(is_wanted, plan), plan.tiling))
            try:
                with gdal_settings(), closing(read_runs(plan)) as runs:
                    rows = [row for run in runs if run.pixels for row in self._rows(plan, run, counts)]
            except ItemError as error:
                rows = [{"error": str(error)}]
            yield job, [rows or [{"error": "no pixel of the scene is clear; for its clouds too, add --no-cloud-mask"}]]

    def _rows(self, plan: ScenePlan, run: Run, counts: Counter[str]) -> Iterator[Row]:
        """A tile with no clear pixel gets no row."""
        family, size = self._reading.family, self._encoder.batcher.size
        for tiles in (run.tiles[start : start + size] for start in range(0, len(run.tiles), size)):
            read = ((tile, *raster_of(plan, run, tile, family.frames)) for tile in tiles)
            clear = [(tile, registry.process(family, [raster]), views) for tile, raster, views in read if raster]
            vectors = self._encoder.of_views([processed for _, processed, _ in clear])
            counts[Tally.TILES] += len(tiles)
            for (tile, _, views), vector in zip(clear, vectors, strict=True):
                shape = footprint(plan.grid.cropped(tile.box)) if plan.grid.is_placed else None
                yield {
                    EMBEDDING: mean_direction([vector]).tolist(),
                    **tile.box._asdict(),
                    "clear_share": float((views >= View.CLEAR).mean()),
                    "geometry": shape and shapely.to_wkb(shape),
                    **plan.facts,
                }

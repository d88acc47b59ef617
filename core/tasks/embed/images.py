"""Embedding images and videos, as a task of the run loop."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
from PIL import Image

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import ItemError, require
from mmtool.core.flags.embed import ImageFlags
from mmtool.core.loading.checkpoint import ModelChoice, model_aliases
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.embed_family import ImageEncoder
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Jobs, Outcome, Results, StoredRows, Task, Worker
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.storage.content import File
from mmtool.core.table.spec import EMBEDDING, Footer, Marks, Row, TableSpec
from mmtool.core.table.values import as_text
from mmtool.core.tasks.caption.columns import ExtraColumns
from mmtool.core.tasks.caption.settings import stored_features
from mmtool.core.tasks.caption.task import work_of
from mmtool.core.tasks.embed.encoder import Encoder, EncoderSpec, Vectors, mean_direction
from mmtool.core.tasks.embed.layout import layout_of
from mmtool.core.tasks.inputs import InputSettings, check_columns

_COLUMNS = {
    "width": pa.int32(),
    "height": pa.int32(),
    "file_size": pa.int64(),
    "layout": pa.binary(),
    "sha256": pa.string(),
}


class EmbedImages(Task):
    def __init__(
        self,
        choice: ModelChoice,
        inputs: InputSettings,
        frames: int,
        score: str | None,
        hardware: Hardware,
        stored: Footer | None,
        listing: Listing | None,
    ) -> None:
        """`score` is the column with the texts to score. There is no `listing` for dummy input."""
        sources = listing.sources if listing else []
        require(not stored_features(sources), "Stored features are a captioner's. Embed the images themselves.")
        check_columns([score] if score and listing else [], sources, "--score")
        own = {EMBEDDING: pa.null(), "score": pa.float64(), **_COLUMNS, **inputs.columns}
        self._extra = extra = ExtraColumns(inputs.keep if listing else (), sources, {}, own)
        self.encoder = EncoderSpec.of(choice, hardware, stored, reads_text=score is not None)
        self._inputs, self._score = inputs, score
        self._marks = Marks(extra.name_of("gone"), extra.name_of("rejected"))
        columns = own | {EMBEDDING: self.encoder.column_type} | dict.fromkeys(self._marks, pa.bool_())
        columns[extra.pieces.page] = pa.int32()
        columns = {name: kind for name, kind in columns.items() if score or name != "score"}
        footer = {**self.encoder.settings, **inputs.settings(), "frames": frames, "score": score}
        aliases = model_aliases(self.encoder.model.checkpoint)
        evolution = extra.evolution(stored, footer, ImageFlags.recorded_defaults(), aliases)
        marks, positions = self._marks, extra.pieces.keys
        self.tables = [
            TableSpec(columns | extra.kept_types, footer, evolution=evolution, marks=marks, positions=positions)
        ]
        self.load = partial(_start, self.encoder, frames, score)
        self.decoder = partial(decode, options=DecodeOptions(frames))
        self._frames = frames

    def shared_paths(self) -> list[str]:
        return self.encoder.shared_paths()

    def admit(self, job: Job, earlier: StoredRows) -> bool:
        return self._inputs.admit(job) and super().admit(job, earlier)

    def work(self, item: Item, content: str) -> str:
        return work_of(item, content, [_text_of(item, self._score)])

    def check(self, item: Item) -> None:
        decode(item, DecodeOptions(self._frames, useful_side=64))

    def failure(self, job: Job, message: str) -> Results:
        return [[{"error": message}]]

    def finish(self, job: Job, results: Results, summary: Summary, earlier: StoredRows) -> Results:
        item, (gone, rejected) = job.item, self._marks
        size = sum(part.size if isinstance(part, File) else len(part) for part in item.parts if _is_encoded(part))
        marks = {gone: None, rejected: any(row[rejected] for row in earlier()) or None}
        facts = self._inputs.facts_of(item, self._extra.pieces.page)
        about_item = {"sha256": job.content, "file_size": size or None, **facts, **marks}
        return [[results[0][0] | about_item | self._extra.kept(item)]]


@dataclass(frozen=True)
class Prepared:
    views: list[Any]
    text: str
    about_image: Row


class ImageWorker(Worker[Prepared]):
    def __init__(self, encoder: Encoder, frames: int, score: str | None) -> None:
        assert isinstance(encoder.family, ImageEncoder)
        self._encoder, self._score = encoder, score
        self._options = DecodeOptions(frames, encoder.family.useful_side)
        self.prefetch = 2 * encoder.batcher.size

    def prepare(self, job: Job) -> Prepared:
        decoded = decode(job.item, self._options)
        views = registry.process(self._encoder.family, decoded.inputs)
        images = [image for image in registry.as_images(decoded.inputs) if isinstance(image, Image.Image)]
        layout = layout_of(images[len(images) // 2]) if images else None
        about_image = {"width": decoded.width, "height": decoded.height, "layout": layout}
        return Prepared(views, _text_of(job.item, self._score), about_image)

    def run(self, jobs: Jobs[Prepared], counts: Counter[str]) -> Iterator[Outcome]:
        while group := jobs.take(self._encoder.batcher.size, wait=True):
            for (job, _), row in zip(group, self.rows([prepared for _, prepared in group]), strict=True):
                yield job, [[row]]

    def rows(self, group: Sequence[Prepared]) -> Iterator[Row]:
        of_views = iter(self._encoder.of_views([view for prepared in group for view in prepared.views]))
        texts = [prepared.text for prepared in group if prepared.text]
        of_texts = dict(zip(texts, self._encoder.of_texts(texts), strict=True))
        for prepared in group:
            yield _row(prepared, list(islice(of_views, len(prepared.views))), of_texts)


def _row(prepared: Prepared, of_views: list[Vectors | None], of_texts: dict[str, Vectors | None]) -> Row:
    try:
        vector = mean_direction(of_views)
        score = float(vector @ mean_direction([of_texts[prepared.text]])) if prepared.text else None
    except ItemError as error:
        return {"error": str(error)}
    return {EMBEDDING: vector.tolist(), "score": score, **prepared.about_image}


def _start(spec: EncoderSpec, frames: int, score: str | None) -> AbstractContextManager[ImageWorker]:
    return nullcontext(ImageWorker(spec.start(spec.new_family()), frames, score))


def _text_of(item: Item, column: str | None) -> str:
    value = item.fields.get(column) if column else None
    return "" if value is None else as_text(value).strip()


def _is_encoded(part: object) -> bool:
    return isinstance(part, File | bytes)

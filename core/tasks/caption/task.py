"""Captioning as a task of the run loop. Nothing here imports torch."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

from PIL import Image

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import ItemError, require
from mmtool.core.flags.caption import CaptionFlags
from mmtool.core.loading.checkpoint import Checkpoint, model_aliases, model_settings, revisions_of
from mmtool.core.loading.quantization import refuse_unless_held
from mmtool.core.media import ink
from mmtool.core.media.pieces import is_later_page
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.precision import ResolvedModel, resolve_model
from mmtool.core.registry.registry import find_checkpoint
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Job, Question, Results, StoredRows, Task, Worker
from mmtool.core.sources import prompts
from mmtool.core.sources.datasets import features
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.source import Source
from mmtool.core.storage.names import digest
from mmtool.core.table.index import question_of
from mmtool.core.table.spec import Footer, Row, TableSpec
from mmtool.core.tasks.caption import columns
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.engines.backend import ENGINES, EngineBackend, plain_paths
from mmtool.core.tasks.caption.labels import LOW_COVERAGE, warn_of_low_coverage
from mmtool.core.tasks.caption.loader import LocalBackend
from mmtool.core.tasks.caption.report import Cards, Report
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.server.backend import ServerBackend
from mmtool.core.tasks.caption.settings import CaptionSettings, stored_features
from mmtool.core.tasks.caption.sidecar_edits import SidecarMoves

log = logging.getLogger(__name__)

_PIXEL_SETTINGS = ("detail", "frames", "pad", "max_pixels", "video")


class CaptionBackend(Protocol):
    """What answers the prompts: a model in this process, an engine or a server."""

    @property
    def checkpoint(self) -> Checkpoint: ...

    def footer(self) -> Footer:
        """The entries that the backend adds to the table's footer, or overrides there."""

    def start(self) -> AbstractContextManager[Worker[Any]]:
        """Called only once an item needs the model. Leaving the block stops whatever was started."""


class CaptionTask(Task):
    def __init__(
        self,
        settings: CaptionSettings,
        report: Report | None,
        hardware: Hardware,
        stored: Footer | None,
        listing: Listing | None,
    ) -> None:
        """There is no `listing` for dummy input, or for a `Captioner`, whose sources come later."""
        sources = listing.sources if listing else []
        self._settings, self._columns, self._report = settings, settings.extra_columns(sources), report
        needs_tower = not sources or len(stored_features(sources)) < len(sources)
        self._options = options = _generation_options(settings, stored, None if needs_tower else sources)
        cuts_loops = options.stop_on_loop and not settings.schema  # the schema says what may repeat
        rows = RowMaker(options.whole_sentences, cuts_loops, settings.schema, self._columns, settings.saves_features)
        self.backend: CaptionBackend
        if settings.server:
            name = os.fspath(settings.model.model)
            self.backend = ServerBackend(settings.server, name, options, rows, hardware.batch_size, stored)
        elif choice := settings.engine:
            require(not stored_features(sources), "An engine takes images, and no stored features.")
            engine = ENGINES[choice.name](choice, settings.model, hardware, options, stored)
            if settings.kv_cache:
                settings.kv_cache.check(engine.checkpoint)
            self.backend = EngineBackend(engine, rows, settings.inputs, plain_paths(sources), stored)
        else:
            model = _resolved_model(settings, sources, hardware, stored)
            self.backend = LocalBackend(model, hardware, options, rows, settings.kv_cache, needs_tower)
        self.load, self._checkpoint = self.backend.start, self.backend.checkpoint
        self._placeholders = prompts.placeholders(options.prompt)
        self._unread_facts = {name: f"{{{name}}}" for name in [*settings.inputs.hints, *settings.inputs.columns]}
        self._made_with = self._columns.name_of("made_with")
        self._curation, self._moves = Curation(self._columns.name_of), SidecarMoves()
        self.tables = self._tables(stored)
        self.decoder = partial(decode, options=DecodeOptions(options.frames))
        self.has_report = report is not None
        if report:
            report.model, report.cards = self._checkpoint.name, Cards.for_run(self._columns, bool(options.choices))

    def __getstate__(self) -> dict[str, object]:
        """The report stays with the driver."""
        return vars(self) | {"_report": None}

    def shared_paths(self) -> list[str]:
        return list({model.name for model in (self._checkpoint, self._checkpoint.base) if model.is_local})

    def question(self, item: Item) -> Question:
        if not item.variant:
            return Question(item.key)
        item = replace(item, facts=self._unread_facts) if self._unread_facts else item
        asked = question_of(prompts.fill_if_possible(prompt, item) for prompt in self._options.prompt)
        uses_columns = not item.is_embedded and any(name in item.fields for name in self._placeholders)
        return Question(digest(item.key, asked) if uses_columns else item.key, asked)

    def admit(self, job: Job, earlier: StoredRows) -> bool:
        if self._settings.saves_features and is_later_page(job.item.piece):
            raise ItemError("--save-features stores one image for each file, so it takes only a document's first page")
        return self._settings.inputs.admit(job) and super().admit(job, earlier)

    def work(self, item: Item, content: str) -> str:
        return work_of(item, content, prompts.asked(self._options.prompt, item))

    def reuse(self, job: Job, earlier: StoredRows, same_work: Callable[[], Results]) -> Results | None:
        """Redone rows are reused only by their own item. A copy of the image gets the job's settings."""
        if len(self.tables) == 1 and (unchanged := self._unchanged(job, earlier)):
            return [unchanged]
        copied = super().reuse(job, earlier, same_work)
        return copied if copied and not self._is_redone(copied[0]) else self._if_blank(job.item)

    def check(self, item: Item) -> None:
        decode(item, DecodeOptions(self._options.frames, useful_side=64))

    def failure(self, job: Job, message: str) -> Results:
        texts = (prompts.fill_if_possible(prompt, job.item) for prompt in self._options.prompt)
        rows = [{"prompt": text, "error": message} for text in texts]
        return [rows, [{"error": message}]] if self._settings.saves_features else [rows]

    def finish(self, job: Job, results: Results, summary: Summary, earlier: StoredRows) -> Results:
        earlier, curation = cache(earlier), self._curation
        has_failed = any(row.get("error") is not None for row in results[0])
        edited = [row for row in earlier() if curation.read(row).is_edited]
        job.keeps_stored_rows = has_failed and bool(edited)
        if edited and not has_failed and edited[0]["sha256"] != job.content:
            log.warning(
                "%r has changed, and keeps its edit. For the model's words, use `edit --restore`.", job.item.path
            )
        redone = unchanged if self._is_redone(unchanged := self._unchanged(job, earlier)) else []
        results = [curation.carried(redone or results[0], earlier()), *results[1:]]
        if job.moved_from and job.content and not is_later_page(job.item.piece):
            self._moves.follow(job.moved_from, job.item, job.content, curation.read(results[0][0]))
        self._tally(results[0], summary.counts)
        summary.counts.update([Tally.BLANK] * (results[0][0].get("finish") == "blank" and not job.inherited))
        facts = self._settings.inputs.facts_of(job.item, self._columns.pieces.page)
        about_item = {"sha256": job.content, **facts, **self._columns.kept(job.item)}
        results = [[row | about_item for row in rows] for rows in results]
        self._write_beside(job.item, results[0], summary, earlier)
        return results

    @property
    def revisits(self) -> bool:
        return self._settings.sidecars is not None or (self.has_report and not (self._report and self._report.is_full))

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        if rows:
            self._write_beside(item, rows, summary)
        return bool(rows)

    def finalize(self, summary: Summary) -> None:
        for hint in self._settings.inputs.hints:
            summary.skipped.pop(f".{hint.lower()}", None)
        warn_of_low_coverage(summary.counts[Tally.DOUBTFUL_LABELS])
        if self._report and not summary.counts[Tally.OLD_TABLE_KEPT]:
            self._report.write(summary.succeeded, summary.failed)

    def _if_blank(self, item: Item) -> Results | None:
        """A document model is not shown a blank page."""
        settings = self._settings
        if not settings.inputs.reads_documents or settings.schema or settings.saves_features or self._options.choices:
            return None
        decoded = decode(item, DecodeOptions(1, useful_side=ink.SIDE))
        if not all(isinstance(page, Image.Image) and ink.is_blank(page) for page in decoded.inputs):
            return None
        empty = {"caption": "", "finish": "blank", "tokens": 0, "width": decoded.width, "height": decoded.height}
        return [[{"prompt": text, **empty} for text in prompts.asked(self._options.prompt, item)]]

    def _is_redone(self, rows: list[Row]) -> bool:
        return any(row.get(self._made_with) for row in rows)

    def _unchanged(self, job: Job, earlier: StoredRows) -> list[Row]:
        """The item's own rows, redone or not, as long as its content and its prompts are the same."""
        rows = [row for row in earlier() if row["work_id"] == job.work] if job.work else []
        is_one_item = len({row["item_id"] for row in rows}) == 1
        return rows if is_one_item and all(row["error"] is None for row in rows) else []

    def _tally(self, rows: list[Row], counts: Counter[str]) -> None:
        for row in rows:
            if row.get("finish") == "length":
                made_with = json.loads(row.get(self._made_with) or "{}")
                limit = made_with.get("max_new_tokens", self._options.max_new_tokens)
                counts[Tally.CUT] += 1
                counts[Tally.CUT_BY_CONTEXT] += (row["tokens"] or limit) < limit
            elif row.get("finish") == "loop":
                counts[Tally.LOOPS] += 1
            elif self._options.choices and row.get("coverage") is not None and row["coverage"] < LOW_COVERAGE:
                counts[Tally.DOUBTFUL_LABELS] += 1

    def _write_beside(self, item: Item, rows: list[Row], summary: Summary, earlier: StoredRows = list) -> None:
        """Write the outputs other than the table."""
        if self._curation.is_hidden(rows[0]):
            return
        if (sidecars := self._settings.sidecars) and rows[0].get("error") is None:
            sidecars.write(item, rows[0], self._curation, earlier, summary.counts, self._settings.inputs.leaves_out)
        if self._report:
            self._report.add(item, rows)

    def _tables(self, stored: Footer | None) -> list[TableSpec]:
        settings, extra = self._settings, self._columns
        footer = {
            "command": "caption",
            **model_settings(self._checkpoint, stored),
            **self._options.settings(),
            **settings.inputs.settings(),
            "schema": settings.schema and settings.schema.document,
            "kv_cache": settings.kv_cache and settings.kv_cache.setting,
            **self.backend.footer(),
        }
        evolution = extra.evolution(stored, footer, CaptionFlags.recorded_defaults(), model_aliases(self._checkpoint))
        types = columns.CAPTIONS | extra.added_types | extra.optional_types | extra.answer_types | extra.kept_types
        marks, positions = self._curation.marks, extra.pieces.keys
        tables = [
            TableSpec(types, footer, evolution=evolution, question_column="prompt", marks=marks, positions=positions)
        ]
        if settings.saves_features:
            names = ["command", "model", "revision", *self.backend.footer(), "image_column", "keep", *_PIXEL_SETTINGS]
            feature_footer = {name: footer[name] for name in names} | {"table": "features"}
            tables.append(TableSpec(features.COLUMNS | extra.kept_types, feature_footer, evolution=evolution))
        return tables


def work_of(item: Item, content: str, texts: Iterable[str]) -> str:
    return digest(item.piece.content_in(content) if item.piece else content, *sorted(texts))


def _generation_options(
    settings: CaptionSettings, stored: Footer | None, feature_sources: Sequence[Source] | None
) -> GenerationOptions:
    """Stored features fix the image preprocessing options, and a stored table fixes the video mode."""
    if feature_sources:
        made_with = stored_features(feature_sources)[0].footer
        return replace(settings.generation, **{name: made_with[name] for name in _PIXEL_SETTINGS})
    video = (
        stored["video"]
        if stored and "video" in stored
        else "frames"
        if settings.server or settings.engine
        else "native"
    )
    return replace(settings.generation, video=video)


def check_features(sources: Sequence[Source], checkpoint: Checkpoint) -> None:
    for source in stored_features(sources):
        made = source.footer
        require(
            made["revision"] in revisions_of(checkpoint),
            f"The features in {source.container.shown} come from {made['model']} ({made['revision'][:14]}), "
            f"not {checkpoint.name} ({checkpoint.revision[:14]}). Name their model with -m.",
        )


def _resolved_model(
    settings: CaptionSettings, sources: Sequence[Source], hardware: Hardware, stored: Footer | None
) -> ResolvedModel[CaptionFamily]:
    """Stored features and a calibration name their model's commit too. Only the features bind the precision."""
    earlier = stored or next((source.footer for source in stored_features(sources)), None)
    if earlier is None and settings.kv_cache:
        earlier = {name: settings.kv_cache.made_with[name] for name in ("model", "revision")}
    checkpoint = find_checkpoint(settings.model, CaptionFamily, earlier)  # type: ignore[type-abstract]
    if settings.kv_cache:
        settings.kv_cache.check(checkpoint)
    check_features(sources, checkpoint)
    if stored is None and checkpoint.given_config is None:
        refuse_unless_held(checkpoint)  # a scheme that cannot be read is refused before anything is written
    earlier = None if earlier and earlier.get("engine") else earlier
    return resolve_model(checkpoint, CaptionFamily, hardware, earlier)  # type: ignore[type-abstract]

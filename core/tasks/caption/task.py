"""Captioning as a task of the run loop. Nothing here imports torch."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from mmtool.core.compute.hardware import Hardware
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.errors import require
from mmtool.core.loading.checkpoint import Checkpoint, model_aliases, model_settings, revisions_of
from mmtool.core.registry.caption_family import CaptionFamily
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.resolving import ResolvedModel, find_checkpoint, resolve_model
from mmtool.core.run.summary import Summary, Tally
from mmtool.core.run.task import Job, Question, Results, Task
from mmtool.core.sources import prompts
from mmtool.core.sources.datasets import features
from mmtool.core.sources.items import Item
from mmtool.core.storage.names import digest
from mmtool.core.table.index import question_of
from mmtool.core.table.spec import IMPLIED_SETTINGS, Evolution, Footer, Row, TableSpec
from mmtool.core.tasks.caption import columns
from mmtool.core.tasks.caption.inputs import CaptionInputs
from mmtool.core.tasks.caption.labels import LOW_COVERAGE
from mmtool.core.tasks.caption.loader import CaptionLoader
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.server.job import ServerJob
from mmtool.core.tasks.caption.settings import CaptionSettings

_PIXEL_SETTINGS = ("detail", "frames", "pad", "max_pixels", "video")
ON_A_SERVER = "server"
"""Stands in the footer for the revision and the precision, which only the server knows."""


class CaptionTask(Task):
    def __init__(
        self,
        settings: CaptionSettings,
        inputs: CaptionInputs,
        report: Report | None,
        hardware: Hardware,
        stored: Footer | None,
    ) -> None:
        self._settings, self._columns, self._report = settings, inputs.columns, report
        self._options = options = _generation_options(settings, inputs, stored)
        cuts_loops = bool(options.stop_on_loop) and not settings.schema  # the schema says what may repeat
        rows = RowMaker(options.whole_sentences, cuts_loops, settings.schema, inputs.columns, settings.saves_features)
        self._server_settings: Footer = {}
        if settings.server:
            self._checkpoint = Checkpoint(os.fspath(settings.model.model), ON_A_SERVER)
            arithmetic = {"precision": ON_A_SERVER}
            job = ServerJob(settings.server, self._checkpoint.name, options, rows, hardware.batch_size, stored)
            self.start_worker, self._server_settings = job, job.settings()
        else:
            model = _resolved_model(settings, inputs, hardware, stored)
            self._checkpoint, arithmetic = model.checkpoint, model.settings()
            self.start_worker = CaptionLoader(model, hardware, options, rows, settings.kv_cache, inputs.needs_tower)
        self._placeholders = prompts.placeholders(options.prompt)
        self._unread_facts = {name: f"{{{name}}}" for name in [*settings.intake.hints, *settings.intake.columns]}
        self._made_with = inputs.columns.name_of("made_with")
        self.tables = self._tables(arithmetic, stored)
        self.decoder = partial(decode, options=DecodeOptions(options.frames))
        self.has_report = report is not None
        if report:
            report.model, report.name_of = self._checkpoint.name, inputs.columns.name_of
            report.has_choices = bool(options.choices)

    def __getstate__(self) -> dict[str, object]:
        """The report stays with the driver."""
        return vars(self) | {"_report": None}

    def check_inputs(self, inputs: CaptionInputs) -> None:
        """For sources that come after the task was made, as a `Captioner`'s do."""
        _check_features(inputs, self._checkpoint)

    def shared_paths(self) -> list[str]:
        return list({own.name for own in (self._checkpoint, self._checkpoint.base) if own.is_local})

    def question(self, item: Item) -> Question:
        if not item.variant:
            return Question(item.key)
        item = replace(item, facts=self._unread_facts) if self._unread_facts else item
        asked = question_of(prompts.fill_if_possible(prompt, item) for prompt in self._options.prompt)
        uses_columns = not item.is_embedded and any(name in item.fields for name in self._placeholders)
        return Question(digest(item.key, asked) if uses_columns else item.key, asked)

    def admitted(self, item: Item) -> Item | None:
        intake = self._settings.intake
        return None if intake.is_too_small(item) else intake.with_facts(item)

    def work(self, item: Item, content: str) -> str:
        return work_of(item, content, prompts.asked(self._options.prompt, item))

    def can_reuse(self, rows: list[Row]) -> bool:
        """A redone row stays with its own item. A copy of the image gets the job's settings."""
        return not any(row.get(self._made_with) for row in rows)

    def rederive(self, job: Job, earlier: Callable[[], list[Row]]) -> Results | None:
        redone = self._redone(job, earlier) if job.stored_key and len(self.tables) == 1 else []
        return [redone] if redone else None

    def check(self, item: Item) -> None:
        decode(item, DecodeOptions(self._options.frames, useful_side=64))

    def failure(self, job: Job, message: str) -> Results:
        texts = (prompts.fill_if_possible(prompt, job.item) for prompt in self._options.prompt)
        rows = [{"prompt": text, "error": message} for text in texts]
        return [rows, [{"error": message}]] if self._settings.saves_features else [rows]

    def finish(self, job: Job, results: Results, summary: Summary, earlier: Callable[[], list[Row]]) -> Results:
        results = [(self._redone(job, earlier) if job.stored_key else []) or results[0], *results[1:]]
        self._tally(results[0], summary.counts)
        facts = {name: job.item.facts.get(name) for name in self._settings.intake.columns}
        own = {"sha256": job.content, **facts, **self._columns.kept(job.item)}
        results = [[row | own for row in rows] for rows in results]
        self._write_beside(job.item, results[0], summary, earlier)
        return results

    @property
    def revisits(self) -> bool:
        return self._settings.sidecars is not None or (self.has_report and not (self._report and self._report.is_full))

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        if rows:
            self._write_beside(item, rows, summary)
        return bool(rows)

    def _redone(self, job: Job, earlier: Callable[[], list[Row]]) -> list[Row]:
        """The rows that a redo gave this item, as long as its content and its prompts are the same."""
        rows = [row for row in earlier() if row["work_id"] == job.work] if job.work else []
        return [] if self.can_reuse(rows) else rows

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

    def _write_beside(
        self, item: Item, rows: list[Row], summary: Summary, earlier: Callable[[], list[Row]] = list
    ) -> None:
        """The outputs other than the table."""
        if self._settings.sidecars and rows[0].get("error") is None:
            self._settings.sidecars.write(item, rows[0], earlier, summary.counts, self._settings.intake.leaves_out)
        if self._report:
            self._report.add(item, rows)

    def _tables(self, arithmetic: Footer, stored: Footer | None) -> list[TableSpec]:
        settings, extra = self._settings, self._columns
        common = {
            "command": "caption",
            **model_settings(self._checkpoint, stored),
            **arithmetic,
            "image_column": list(settings.dataset.image_columns) or None,
            "keep": sorted(settings.dataset.keep) or None,
        }
        own = self._options.settings() | {
            "schema": settings.schema and settings.schema.document,
            "kv_cache": settings.kv_cache and settings.kv_cache.setting,
            **settings.intake.settings(),
            **self._server_settings,
        }
        aliases = model_aliases(self._checkpoint)
        types = columns.CAPTIONS | extra.added_types | extra.optional_types | extra.answer_types | extra.kept_types
        evolution = Evolution(extra.added_types, IMPLIED_SETTINGS, aliases, extra.kept_types)
        tables = [TableSpec(types, common | own, evolution=evolution, question_column="prompt")]
        if settings.saves_features:
            own = {"table": "features"} | {name: own[name] for name in _PIXEL_SETTINGS}
            evolution = Evolution(
                (),
                {name: IMPLIED_SETTINGS[name] for name in own if name in IMPLIED_SETTINGS},
                aliases,
                extra.kept_types,
            )
            tables.append(TableSpec(features.COLUMNS | extra.kept_types, common | own, evolution=evolution))
        return tables


def work_of(item: Item, content: str, texts: Iterable[str]) -> str:
    return digest(f"{content} {item.clip.start} {item.clip.end}" if item.clip else content, *sorted(texts))


def _generation_options(settings: CaptionSettings, inputs: CaptionInputs, stored: Footer | None) -> GenerationOptions:
    """What shapes the pixels was decided when stored features were made, and the way of videos when the table was."""
    options = settings.generation
    if options.stop_on_loop is None:
        is_resumed = stored is not None and "prompt" in stored  # a table of features says nothing about it
        stops = {**IMPLIED_SETTINGS, **(stored or {})}["stop_on_loop"] if is_resumed else True
        options = replace(options, stop_on_loop=stops and not options.choices)
    if not inputs.needs_tower:
        made: dict[str, Any] = {**IMPLIED_SETTINGS, **inputs.stored_features[0].footer}
        return replace(options, **{name: made[name] for name in _PIXEL_SETTINGS})
    if stored is not None or settings.server:
        return replace(options, video=(stored or {}).get("video", "frames"))
    return options


def _check_features(inputs: CaptionInputs, checkpoint: Checkpoint) -> None:
    for source in inputs.stored_features:
        made = source.footer
        require(
            made["revision"] in revisions_of(checkpoint),
            f"The features in {source.container.shown} come from {made['model']} ({made['revision'][:14]}), "
            f"not {checkpoint.name} ({checkpoint.revision[:14]}). Name their model with -m.",
        )


def _resolved_model(
    settings: CaptionSettings, inputs: CaptionInputs, hardware: Hardware, stored: Footer | None
) -> ResolvedModel[CaptionFamily]:
    """Stored features and a calibration name their model's commit too. Only the features bind the precision."""
    earlier = stored or next((source.footer for source in inputs.stored_features), None)
    if earlier is None and settings.kv_cache:
        earlier = {name: settings.kv_cache.made_with[name] for name in ("model", "revision")}
    checkpoint = find_checkpoint(settings.model, CaptionFamily, earlier)  # type: ignore[type-abstract]
    if settings.kv_cache:
        settings.kv_cache.check(checkpoint)
    _check_features(inputs, checkpoint)
    return resolve_model(checkpoint, CaptionFamily, hardware, earlier)  # type: ignore[type-abstract]

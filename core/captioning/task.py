"""Captioning as a task of the run loop. Nothing here imports torch until the model is needed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from mmtool.core.captioning import prompts
from mmtool.core.captioning.columns import CAPTIONS, ExtraColumns, check_columns
from mmtool.core.captioning.decoding import decode
from mmtool.core.captioning.options import CaptionOptions
from mmtool.core.captioning.report import Report
from mmtool.core.captioning.results import RowMaker
from mmtool.core.captioning.schema import AnswerSchema
from mmtool.core.captioning.sidecars import Sidecars
from mmtool.core.checkpoint import Checkpoint, ModelChoice, model_settings
from mmtool.core.errors import require
from mmtool.core.hardware import Hardware
from mmtool.core.items import Item, digest
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Results, Task, Worker
from mmtool.core.sources.datasets import features
from mmtool.core.sources.source import Source
from mmtool.core.table.spec import Footer, Row, TableSpec

if TYPE_CHECKING:
    from mmtool.core.captioning.family import CaptionFamily

log = logging.getLogger(__name__)

_PIXEL_SETTINGS = ("detail", "frames", "pad")


def caption_family(checkpoint: Checkpoint) -> "type[CaptionFamily]":
    from mmtool.core.captioning.family import CaptionFamily
    from mmtool.core.registry import registry

    return registry.family_for(checkpoint, CaptionFamily)  # type: ignore[type-abstract]


@dataclass
class CaptionTask(Task):
    model: ModelChoice
    options: CaptionOptions
    hardware: Hardware
    sources: Sequence[Source]
    image_columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    schema: AnswerSchema | None = None
    saves_features: bool = False
    sidecars: Sidecars | None = None
    report: Report | None = None
    checkpoint: Checkpoint = field(init=False)
    precision: str = field(init=False)

    def __post_init__(self) -> None:
        used = [name for name in prompts.placeholders(self.options.prompt) if name not in prompts.BUILT_IN]
        check_columns(used, self.sources, "the prompt (write {{{}}} to keep the braces)")
        self._columns = ExtraColumns(self.keep, self.sources, self.schema.types if self.schema else {})
        self._stored_features = [source for source in self.sources if isinstance(source, features.StoredFeatures)]
        self._needs_tower = len(self._stored_features) < len(self.sources)
        if not self._needs_tower:  # these were settled when the features were made
            made = self._stored_features[0].footer
            self.options = replace(self.options, **{name: made[name] for name in _PIXEL_SETTINGS})
        if self.sidecars:
            require(len(self.options.prompt) == 1, "--sidecar holds one caption, so it takes one prompt.")
            require(any(source.holds_files for source in self.sources), "--sidecar needs images that are files.")

    def tables(self, stored: Footer | None) -> list[TableSpec]:
        earlier = stored or next((source.footer for source in self._stored_features), None)
        self.checkpoint = self.model.find(earlier)
        for source in self._stored_features:
            made = source.footer
            require(
                made["revision"] == self.checkpoint.revision,
                f"The features in {source.container.shown} come from {made['model']} ({made['revision'][:14]}), "
                f"not {self.checkpoint.name} ({self.checkpoint.revision[:14]}). Name their model with -m.",
            )
        find = partial(caption_family, self.checkpoint)
        self.precision = self.hardware.settle_precision((earlier or {}).get("precision"), self.checkpoint.name, find)
        common = {
            "command": "caption",
            **model_settings(self.checkpoint, stored),
            "precision": self.precision,
            "image_column": list(self.image_columns) or None,
            "keep": sorted(self.keep) or None,
        }
        settings = self.options.settings() | {"schema": self.schema and self.schema.document}
        kept = self._columns.kept_types
        specs = [TableSpec(CAPTIONS | self._columns.answer_types | kept, common | settings)]
        if self.saves_features:
            own = {"table": "features"} | {name: settings[name] for name in _PIXEL_SETTINGS}
            specs.append(TableSpec(features.COLUMNS | kept, common | own))
        return specs

    def work(self, item: Item, content: str) -> str:
        self._columns.kept(item, strict=True)
        return digest(content, *sorted(prompts.fill(prompt, item) for prompt in self.options.prompt))

    def check(self, item: Item) -> None:
        decode(item, self.options.frames, useful_side=64)

    def start(self) -> Worker:
        from mmtool.core.captioning.sizing import choose_sizes
        from mmtool.core.captioning.worker import CaptionWorker

        runtime = self.hardware.runtime(self.precision)
        family = caption_family(self.checkpoint)(self.checkpoint, self.options.detail)
        require(family.feature_width or not self.saves_features, "--save-features needs a family on the tuned path.")
        family.needs_tower = self._needs_tower
        log.info("Loading %s (%s on %s).", self.checkpoint.name, runtime.precision, runtime.device)
        family.load(runtime)
        rows = RowMaker(self.options.whole_sentences, self.schema, self._columns, self.saves_features)
        return CaptionWorker(
            family, self.options, rows, runtime, choose_sizes(family, self.options, self.hardware, runtime)
        )

    def failure(self, job: Job, message: str) -> Results:
        rows = [
            {"prompt": prompts.fill_if_possible(prompt, job.item), "error": message} for prompt in self.options.prompt
        ]
        return [rows, [{"error": message}]] if self.saves_features else [rows]

    def finish(self, job: Job, results: Results, summary: Summary) -> Results:
        summary.counts["cut"] += sum(row.get("finish") == "length" for row in results[0])
        self._pass_on(job.item, results[0], summary)
        own = {"sha256": job.content, **self._columns.kept(job.item, strict=False)}
        return [[row | own for row in rows] for rows in results]

    @property
    def revisits(self) -> bool:
        return self.sidecars is not None or (self.report is not None and not self.report.is_full)

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        if rows:
            self._pass_on(item, rows, summary)
        return bool(rows)

    def _pass_on(self, item: Item, rows: list[Row], summary: Summary) -> None:
        if self.sidecars and rows[0].get("error") is None:
            self.sidecars.write(item, rows[0]["caption"], summary.counts)
        if self.report:
            self.report.add(item, rows)

"""Captioning as a task of the run loop. Nothing here imports torch until the model is needed."""

import copy
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from PIL import Image

from mmtool.core.compute.hardware import Hardware, Runtime
from mmtool.core.compute.memory import Budget, used_memory
from mmtool.core.engine import prompts
from mmtool.core.errors import ItemError, require
from mmtool.core.loading.checkpoint import Checkpoint, ModelChoice, model_settings
from mmtool.core.registry.decoding import decode
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Results, Task, Worker
from mmtool.core.sources.datasets import features
from mmtool.core.sources.items import Item, digest
from mmtool.core.sources.source import Source
from mmtool.core.table.spec import Footer, Row, TableSpec
from mmtool.core.tasks.caption.columns import CAPTIONS, ExtraColumns, check_columns
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.results import RowMaker
from mmtool.core.tasks.caption.schema import AnswerSchema
from mmtool.core.tasks.caption.server import Server
from mmtool.core.tasks.caption.settings import CaptionOptions
from mmtool.core.tasks.caption.sidecars import Sidecars

if TYPE_CHECKING:
    from mmtool.core.engine.kv_cache import CacheFormat
    from mmtool.core.engine.memory import CaptionMemory
    from mmtool.core.registry.caption_family import CaptionFamily
    from mmtool.core.tasks.caption.worker import CaptionWorker

log = logging.getLogger(__name__)

_PIXEL_SETTINGS = ("detail", "frames", "pad")


def caption_family(checkpoint: Checkpoint) -> "type[CaptionFamily]":
    from mmtool.core.registry.caption_family import CaptionFamily
    from mmtool.core.registry.registry import registry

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
    cache_format: "CacheFormat | None" = None
    server: Server | None = None
    checkpoint: Checkpoint = field(init=False)
    precision: str = field(init=False)

    def __post_init__(self) -> None:
        used = [name for name in prompts.placeholders(self.options.prompt) if name not in prompts.BUILT_IN]
        check_columns(used, self.sources, "the prompt (write {{{}}} to keep the braces)")
        self._columns = ExtraColumns(self.keep, self.sources, self.schema.types if self.schema else {})
        self._stored_features = [source for source in self.sources if isinstance(source, features.StoredFeatures)]
        self._needs_tower = not self.sources or len(self._stored_features) < len(self.sources)
        self._rows = RowMaker(self.options.whole_sentences, self.schema, self._columns, self.saves_features)
        if not self._needs_tower:  # these were settled when the features were made
            made = self._stored_features[0].footer
            self.options = replace(self.options, **{name: made[name] for name in _PIXEL_SETTINGS})
        if self.sidecars:
            require(len(self.options.prompt) == 1, "--sidecar holds one caption, so it takes one prompt.")
            require(any(source.holds_files for source in self.sources), "--sidecar needs images that are files.")

    def tables(self, stored: Footer | None) -> list[TableSpec]:
        earlier = stored or next((source.footer for source in self._stored_features), None)
        if self.server:
            self.checkpoint = Checkpoint(os.fspath(self.model.model), "server")
        else:
            self.checkpoint = self.model.find(earlier or (self.cache_format.made_with if self.cache_format else None))
        if self.cache_format:
            self.cache_format.check(self.checkpoint)
        for source in self._stored_features:
            made = source.footer
            require(
                made["revision"] == self.checkpoint.revision,
                f"The features in {source.container.shown} come from {made['model']} ({made['revision'][:14]}), "
                f"not {self.checkpoint.name} ({self.checkpoint.revision[:14]}). Name their model with -m.",
            )
        find, kept_precision = partial(caption_family, self.checkpoint), (earlier or {}).get("precision")
        self.precision = (
            "server" if self.server else self.hardware.settle_precision(kept_precision, self.checkpoint.name, find)
        )
        common = {
            "command": "caption",
            **model_settings(self.checkpoint, stored),
            "precision": self.precision,
            "image_column": list(self.image_columns) or None,
            "keep": sorted(self.keep) or None,
        }
        settings = self.options.settings() | {"schema": self.schema and self.schema.document}
        settings["kv_cache"] = self.cache_format and self.cache_format.setting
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

    @property
    def decoder(self) -> Callable[[Item], object]:
        return partial(decode, frames=self.options.frames, useful_side=None)

    def portable(self) -> Self:
        light = copy.copy(self)
        light.sources, light._stored_features, light.sidecars, light.report = (), [], None, None
        return light

    def shared_paths(self) -> list[str]:
        return [self.checkpoint.name] if self.checkpoint.is_local else []

    def start(self) -> Worker:
        if self.server:
            from mmtool.core.tasks.caption.server_worker import ServerWorker

            return ServerWorker(self.server, self.checkpoint.name, self.options, self._rows, self.hardware.batch_size)
        from mmtool.core.engine.memory import REMEDY

        runtime, family = self.hardware.runtime(self.precision), self.new_family()
        budget = Budget.of(self.hardware, runtime.device)
        budget.check_weights(family.weight_bytes(runtime), "a smaller model or a lower --precision")
        self.load(family, runtime)
        memory = self.memory(family, runtime, used_memory(runtime.device))
        with suppress(ItemError):  # real items may be larger, and then shrink the batch or get error rows
            ordinary = family.prompt(family.process_images([Image.new("RGB", (640, 480))]), "", self.options.system)
            budget.batch(memory.model(ordinary), self.hardware.batch_size, memory.most, REMEDY)
        return self.worker(memory, self.hardware)

    def new_family(self) -> "CaptionFamily":
        family = caption_family(self.checkpoint)(self.checkpoint, self.options.detail)
        require(family.feature_width or not self.saves_features, "--save-features needs a family on the tuned path.")
        family.needs_tower = self._needs_tower
        return family

    def load(self, family: "CaptionFamily", runtime: Runtime) -> None:
        log.info("Loading %s (%s on %s).", self.checkpoint.name, runtime.precision, runtime.device)
        family.load(runtime)
        if reason := getattr(family, "why_not_stepping", "its family cannot decode step by step"):
            require(
                self.cache_format is None, f"--kv-cache needs the tuned path, which this model cannot take: {reason}."
            )
            log.warning("This model falls back to batched `generate`, which is slower than the tuned path: %s.", reason)

    def memory(self, family: "CaptionFamily", runtime: Runtime, resident: int) -> "CaptionMemory":
        from mmtool.core.engine.memory import CaptionMemory

        bits = self.cache_format.bits if self.cache_format else None
        return CaptionMemory(family, runtime, self.options.max_new_tokens, bits, resident)

    def worker(self, memory: "CaptionMemory", hardware: Hardware) -> "CaptionWorker":
        from mmtool.core.tasks.caption.worker import CaptionWorker

        budget = Budget.of(hardware, memory.runtime.device)
        return CaptionWorker(memory, self.options, self._rows, budget, hardware.batch_size, self.cache_format)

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

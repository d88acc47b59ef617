"""Captioning as a task of the run loop. Nothing here imports torch until the model is needed."""

import logging
import os
from dataclasses import dataclass, field

import pyarrow as pa

from mmtool.core.captioning.options import CaptionOptions
from mmtool.core.checkpoint import Checkpoint, find_checkpoint, model_settings
from mmtool.core.hardware import Hardware
from mmtool.core.images import read_picture
from mmtool.core.items import Item, digest
from mmtool.core.registry import registry
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Results, Task, Worker
from mmtool.core.table.spec import Footer, TableSpec

log = logging.getLogger(__name__)

COLUMNS = {
    "prompt": pa.string(),
    "caption": pa.string(),
    "finish": pa.string(),
    "tokens": pa.int32(),
    "width": pa.int32(),
    "height": pa.int32(),
    "sha256": pa.string(),
}


@dataclass
class CaptionTask(Task):
    model: str | os.PathLike[str]
    revision: str | None
    trust_remote_code: bool
    options: CaptionOptions
    hardware: Hardware
    checkpoint: Checkpoint = field(init=False)
    precision: str = field(init=False)

    def tables(self, stored: Footer | None) -> list[TableSpec]:
        self.checkpoint = find_checkpoint(self.model, self.revision, stored, self.trust_remote_code)
        self.precision = self.hardware.settle_precision((stored or {}).get("precision"))
        model = model_settings(self.checkpoint, stored)
        return [
            TableSpec(COLUMNS, {"command": "caption", **model, "precision": self.precision, **self.options.settings()})
        ]

    def work(self, item: Item, content: str) -> str:
        return digest(content, *sorted(self.options.prompt))

    def check(self, item: Item) -> None:
        for part in item.parts:
            read_picture(part, useful_side=64)

    def start(self) -> Worker:
        from mmtool.core.captioning.family import CaptionFamily
        from mmtool.core.captioning.sizing import choose_sizes
        from mmtool.core.captioning.worker import CaptionWorker

        runtime = self.hardware.runtime(self.precision)
        family = registry.family_for(self.checkpoint, CaptionFamily)(self.checkpoint, self.options.detail)  # type: ignore[type-abstract]
        log.info("Loading %s (%s on %s).", self.checkpoint.name, runtime.precision, runtime.device)
        family.load(runtime)
        return CaptionWorker(family, self.options, runtime, choose_sizes(family, self.options, self.hardware, runtime))

    def failure(self, job: Job, message: str) -> Results:
        return [[{"prompt": text, "error": message} for text in self.options.prompt]]

    def finish(self, job: Job, results: Results, summary: Summary) -> Results:
        summary.counts["cut"] += sum(row.get("finish") == "length" for row in results[0])
        return [[row | {"sha256": job.content} for row in rows] for rows in results]

"""A redo as a task of the run loop. Its items keep the ids that they are stored by, so the first command keeps them."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import ItemError, flag_of, require
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Question, Results
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.storage import fs
from mmtool.core.storage.urls import is_web
from mmtool.core.table.identity import Identity
from mmtool.core.table.spec import IMPLIED_SETTINGS, RESUME_COLUMNS, Footer, Row
from mmtool.core.tasks.caption.inputs import CaptionInputs
from mmtool.core.tasks.caption.redo.asking import Asking
from mmtool.core.tasks.caption.redo.source import Redone
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.settings import CaptionSettings
from mmtool.core.tasks.caption.task import ON_A_SERVER, CaptionTask, work_of

log = logging.getLogger(__name__)

_SHAPING = ("choices", "schema", "keep", "exif", "clip_seconds")


class RedoTask(CaptionTask):
    stores_errors = False

    def __init__(
        self,
        source: Redone,
        settings: CaptionSettings,
        inputs: CaptionInputs,
        report: Report | None,
        hardware: Hardware,
        stored: Footer | None,
    ) -> None:
        footer, name = source.footer, os.fspath(settings.model.model)
        is_local = not settings.server and footer["revision"] != ON_A_SERVER
        is_same_model = is_local and footer["model"] in (name, fs.real_path(name))
        super().__init__(settings, inputs, report, hardware, footer if is_same_model else None)
        self._stored = source.stored
        self._asking = Asking(tuple(footer["prompt"]), self._options.prompt, settings.intake)
        self._asking.check()
        (spec,) = self.tables
        self._settings_used = json.dumps(
            {name: value for name, value in spec.settings.items() if name != "command"}, ensure_ascii=False
        )
        columns = {own.name: own.type for own in source.schema if own.name not in ("path", "error", *RESUME_COLUMNS)}
        columns = {**inputs.columns.added_types, **columns}
        flags = [flag_of(name) for name in _SHAPING if spec.settings[name] != {**IMPLIED_SETTINGS, **footer}.get(name)]
        require(
            columns == spec.columns and "--clip-seconds" not in flags,
            f"--redo keeps the table's columns and items. Leave out {', '.join(flags)}, or write another table.",
        )
        self._warn_of_earlier_redos(spec.settings, footer)
        own = {name: value for name, value in {**IMPLIED_SETTINGS, **footer}.items() if name != "format_version"}
        self.tables = [replace(spec, settings=own, evolution=replace(spec.evolution, aliases={}))]

    @property
    def revisits(self) -> bool:
        return True

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        """Whether this very redo has been here, so that an interrupted one goes on."""
        with suppress(ItemError, KeyError):
            stored = self._stored[item.key]
            made = {row["prompt"] for row in rows if row[self._made_with] == self._settings_used}
            if made and made >= set(self._asking.filled(self._asking.divided(stored, None)[0], item, stored).prompts):
                return super().still_done(item, rows, summary)
        return False

    def can_reuse(self, rows: list[Row]) -> bool:
        return False

    def question(self, item: Item) -> Question:
        stored = self._stored.get(item.key)
        return Question((stored and stored.stamp.group) or item.key)

    def admitted(self, item: Item) -> Item | None:
        stored = self._stored[item.key]
        if self._settings.intake.is_too_small(item):
            return None
        item = replace(item, content=content_hash(item))
        if stored.container or is_web(stored.place):  # a row's number or a URL may by now stand for any image
            stored.check_content(replace(item, stamp=""))
        return self._asking.filled(self._asking.divided(stored, item.content)[0], item, stored)

    def finish(self, job: Job, results: Results, summary: Summary, earlier: Callable[[], list[Row]]) -> Results:
        if any(row.get("error") is not None for row in results[0]):
            if self._report:
                self._report.add(job.item, results[0])
            return results
        rows = [row | {self._made_with: self._settings_used} for row in results[0]]
        _, kept = self._asking.divided(self._stored[job.item.key], job.content)
        kept = [row for row in kept if row["prompt"] not in job.item.prompts]
        return [super().finish(job, [rows], summary, earlier)[0] + kept]

    def stored_identity(self, job: Job, identity: Identity) -> tuple[Identity, str | None]:
        """Those that the first command would give the item."""
        if (stored := self._stored.get(job.item.key)) is None or job.content is None:
            return identity, None
        first, stamp = stored.rows[0], stored.stamp
        work = first["work_id"]
        with suppress(ItemError):
            work = work_of(job.item, job.content, self._asking.filled(self._asking.own, job.item, stored).prompts)
        if work != first["work_id"] or first["error"] is not None:
            stamp = stamp._replace(content=job.item.stamp)
        return identity._replace(stamp=stamp), work

    def _redone(self, job: Job, earlier: Callable[[], list[Row]]) -> list[Row]:
        return []

    def _warn_of_earlier_redos(self, used: Footer, footer: Footer) -> None:
        """Settings that are not given are the table's, even for a row that an earlier redo gave others."""
        kept = {id(row) for own in self._stored.values() for row in self._asking.divided(own, None)[1]}
        texts = Counter(
            row.get(self._made_with) for own in self._stored.values() for row in own.rows if id(row) not in kept
        )
        for text, count in texts.items():
            made = json.loads(text or "{}")
            if lost := [name for name in made if name in footer and made[name] != used.get(name) == footer[name]]:
                names = ", ".join(flag_of(name) for name in lost)
                log.warning(
                    "An earlier redo made %d of these rows with another %s. They get the table's.", count, names
                )

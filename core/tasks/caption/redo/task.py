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
from mmtool.core.run.task import Job, Question, Results, StoredRows
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.sources.listing import Listing
from mmtool.core.storage import fs
from mmtool.core.storage.urls import is_web
from mmtool.core.table.spec import RESUME_COLUMNS, Footer, Row
from mmtool.core.tasks.caption.redo.asking import RedoPrompts
from mmtool.core.tasks.caption.redo.source import Redone
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.server.backend import ON_A_SERVER
from mmtool.core.tasks.caption.settings import CaptionSettings
from mmtool.core.tasks.caption.task import CaptionTask, work_of

log = logging.getLogger(__name__)

_SHAPING = ("choices", "schema", "keep", "exif", "clip_seconds")


class RedoTask(CaptionTask):
    def __init__(
        self,
        source: Redone,
        settings: CaptionSettings,
        report: Report | None,
        hardware: Hardware,
        stored: Footer | None,
        listing: Listing,
    ) -> None:
        footer, name = source.footer, os.fspath(settings.model.model)
        is_local = not settings.server and footer["revision"] != ON_A_SERVER
        is_same_model = is_local and footer["model"] in (name, fs.real_path(name))
        super().__init__(settings, report, hardware, footer if is_same_model else None, listing)
        self._stored = source.stored
        self._prompts = RedoPrompts(tuple(footer["prompt"]), self._options.prompt, settings.inputs)
        self._prompts.check()
        (spec,) = self.tables
        self._settings_used = json.dumps(
            {name: value for name, value in spec.settings.items() if name != "command"}, ensure_ascii=False
        )
        common = ("path", "error", *RESUME_COLUMNS)
        columns = {column.name: column.type for column in source.schema if column.name not in common}
        flags = [flag_of(name) for name in _SHAPING if spec.settings[name] != footer.get(name)]
        require(
            {**self._columns.added_types, **columns} == spec.columns and "--clip-seconds" not in flags,
            f"--redo keeps the table's columns and items. Leave out {', '.join(flags)}, or write another table.",
        )
        self._warn_of_earlier_redos(spec.settings, footer)
        unchanged = {name: value for name, value in footer.items() if name != "format_version"}
        self.tables = [replace(spec, settings=unchanged, evolution=replace(spec.evolution, aliases={}))]

    def question(self, item: Item) -> Question:
        stored = self._stored.get(item.key)
        return Question((stored and stored.stamp.group) or item.key)

    @property
    def revisits(self) -> bool:
        return True

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        """Whether this same redo has already done the item, so that an interrupted redo goes on."""
        with suppress(ItemError, KeyError):
            answered = {row["prompt"] for row in rows if row[self._made_with] == self._settings_used}
            if answered and answered >= set(self._with_prompts(item, None).prompts):
                return super().still_done(item, rows, summary)
        return False

    def admit(self, job: Job, earlier: StoredRows) -> bool:
        stored = self._stored[job.item.key]
        if self._settings.inputs.is_too_small(job.item):
            return False
        item = replace(job.item, content=content_hash(job.item))
        if stored.container or is_web(stored.place):  # a row's number or a URL may by now stand for any image
            stored.check_content(replace(item, stamp=""))
        job.item, job.content = self._with_prompts(item, item.content), item.content
        return True

    def reuse(self, job: Job, earlier: StoredRows, same_work: Callable[[], Results]) -> None:
        return None

    def finish(self, job: Job, results: Results, summary: Summary, earlier: StoredRows) -> Results:
        if any(row.get("error") is not None for row in results[0]):
            job.keeps_stored_rows = True
            if self._report:
                self._report.add(job.item, results[0])
            return results
        rows = [row | {self._made_with: self._settings_used} for row in results[0]]
        _, kept = self._prompts.split_redo_and_kept(self._stored[job.item.key], job.content)
        kept = [row for row in kept if row["prompt"] not in job.item.prompts]
        rows = super().finish(job, [rows], summary, earlier)[0]
        self._identify_as_first_command(job)
        return [rows + kept]

    def _identify_as_first_command(self, job: Job) -> None:
        """Store the stamp and the work id that the table's own command would, so that it keeps these rows."""
        stored = self._stored[job.item.key]
        first = stored.rows[0]
        job.work = first["work_id"]
        with suppress(ItemError):
            texts = self._prompts.filled(self._prompts.of_table, job.item, stored).prompts
            job.work = work_of(job.item, str(job.content), texts)
        is_unchanged = job.work == first["work_id"] and first["error"] is None
        job.stamp = stored.stamp if is_unchanged else stored.stamp._replace(content=job.item.stamp)

    def _with_prompts(self, item: Item, content: str | None) -> Item:
        stored = self._stored[item.key]
        return self._prompts.filled(self._prompts.split_redo_and_kept(stored, content)[0], item, stored)

    def _redone(self, job: Job, earlier: StoredRows) -> list[Row]:
        return []

    def _warn_of_earlier_redos(self, used: Footer, footer: Footer) -> None:
        """Settings that are not given are the table's, even for a row that an earlier redo gave others."""
        items = self._stored.values()
        kept = {id(row) for item in items for row in self._prompts.split_redo_and_kept(item, None)[1]}
        texts = Counter(row.get(self._made_with) for item in items for row in item.rows if id(row) not in kept)
        for text, count in texts.items():
            made = json.loads(text or "{}")
            if lost := [name for name in made if name in footer and made[name] != used.get(name) == footer[name]]:
                names = ", ".join(flag_of(name) for name in lost)
                log.warning(
                    "An earlier redo made %d of these rows with another %s. They get the table's.", count, names
                )

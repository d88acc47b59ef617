"""A redo as a task of the run loop. Its items keep the ids that they are stored by, so the first command keeps them."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import ItemError, require
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Question, Results
from mmtool.core.sources import prompts
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.sources.stored import StoredItem
from mmtool.core.storage import fs
from mmtool.core.table.identity import Identity
from mmtool.core.table.spec import RESUME_COLUMNS, Footer, Row
from mmtool.core.tasks.caption.columns import ADDED_SETTINGS
from mmtool.core.tasks.caption.inputs import CaptionInputs
from mmtool.core.tasks.caption.redo.source import Redone
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.settings import CaptionSettings
from mmtool.core.tasks.caption.task import ON_A_SERVER, CaptionTask, work_of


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
        self._stored, self._own_prompts = source.stored, tuple(footer["prompt"])
        (spec,) = self.tables
        self._settings_used = json.dumps(
            {name: value for name, value in spec.settings.items() if name != "command"}, ensure_ascii=False
        )
        columns = {own.name: own.type for own in source.schema if own.name not in ("path", "error", *RESUME_COLUMNS)}
        columns = {**inputs.columns.added_types, **columns}
        require(
            columns == spec.columns and settings.intake.clip_seconds == footer.get("clip_seconds"),
            "--redo keeps the table's columns and items. Leave out --choices, --schema, --keep, --exif and "
            "--clip-seconds, or write another table.",
        )
        own = {name: value for name, value in {**ADDED_SETTINGS, **footer}.items() if name != "format_version"}
        self.tables = [replace(spec, settings=own, evolution=replace(spec.evolution, aliases={}))]

    @property
    def revisits(self) -> bool:
        return True

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        return False

    def can_reuse(self, rows: list[Row]) -> bool:
        return False

    def question(self, item: Item) -> Question:
        stored = self._stored.get(item.key)
        return Question((stored and stored.stamp.group) or item.key)

    def admitted(self, item: Item) -> Item | None:
        """With -p for only some of the table's prompts, the others are asked too if their rows do not hold."""
        stored = self._stored[item.key]
        if self._settings.intake.is_too_small(item):
            return None
        wanted = self._options.prompt
        if set(wanted) < set(self._own_prompts) and not self._is_whole(stored, content_hash(item)):
            wanted = self._own_prompts
        return self._asking(wanted, item, stored)

    def finish(self, job: Job, results: Results, summary: Summary, earlier: Callable[[], list[Row]]) -> Results:
        if any(row.get("error") is not None for row in results[0]):
            if self._report:
                self._report.add(job.item, results[0])
            return results
        rows = [row | {self._made_with: self._settings_used} for row in results[0]]
        return super().finish(job, [rows + self._untouched(job)], summary, earlier)

    def stored_identity(self, job: Job, identity: Identity) -> tuple[Identity, str | None]:
        """Those that the first command would give the item."""
        if (stored := self._stored.get(job.item.key)) is None or job.content is None:
            return identity, None
        first, stamp = stored.rows[0], stored.stamp._replace(source="")
        work = first["work_id"]
        with suppress(ItemError):
            work = work_of(job.item, job.content, self._asking(self._own_prompts, job.item, stored).prompts)
        if work != first["work_id"] or first["error"] is not None:
            stamp = stamp._replace(content=job.item.stamp)
        return identity._replace(stamp=stamp), work

    def _redone(self, job: Job, earlier: Callable[[], list[Row]]) -> list[Row]:
        return []

    def _asking(self, wanted: Sequence[str], item: Item, stored: StoredItem) -> Item:
        """What a dataset's columns filled in is asked as it is stored, since the dataset may not be at hand."""
        filled = (
            row["prompt"] for row in stored.rows if stored.stamp.variant and row["prompt"] not in self._own_prompts
        )
        known = {prompts.prompt_of(text, self._own_prompts): text for text in filled}
        unknown = prompts.placeholders(prompt for prompt in wanted if prompt not in known)
        item = replace(self._settings.intake, placeholders=tuple(unknown)).with_facts(item)
        return replace(item, prompts=tuple(known.get(prompt) or prompts.fill(prompt, item) for prompt in wanted))

    def _is_whole(self, stored: StoredItem, content: str) -> bool:
        """Whether it has a good row about this content for each of the table's prompts."""
        good = [row["prompt"] for row in stored.rows if row["sha256"] == content and row["error"] is None]
        answered = {prompts.prompt_of(text, self._own_prompts) for text in good}
        return answered >= set(self._own_prompts) - set(self._options.prompt)

    def _untouched(self, job: Job) -> list[Row]:
        if not set(self._options.prompt) < set(self._own_prompts) or len(job.item.prompts) == len(self._own_prompts):
            return []
        rows = self._stored[job.item.key].rows
        return [row for row in rows if prompts.prompt_of(row["prompt"], self._own_prompts) not in self._options.prompt]

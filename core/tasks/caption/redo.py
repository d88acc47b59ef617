"""`--redo`: a caption task whose source is the table itself. Its items keep their ids."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from mmtool.core.compute.hardware import Hardware
from mmtool.core.errors import ItemError, flag_of, require
from mmtool.core.run.summary import Summary
from mmtool.core.run.task import Job, Question, Results, StoredRows
from mmtool.core.sources import prompts
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import UNREADABLE_STAMP, Item, content_hash
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.naming import stdin_paths
from mmtool.core.sources.source import Source
from mmtool.core.sources.stored import StoredItem, located, piece_columns
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import is_web
from mmtool.core.table.places import Places
from mmtool.core.table.snapshot import Snapshot, kind_of, snapshot
from mmtool.core.table.spec import RESUME_COLUMNS, Footer, Row
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.naming import Named, find_named
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.server.backend import ON_A_SERVER
from mmtool.core.tasks.caption.settings import CaptionSettings
from mmtool.core.tasks.caption.task import CaptionTask, work_of
from mmtool.core.tasks.inputs import InputSettings

log = logging.getLogger(__name__)


_SHAPING = ("choices", "schema", "keep", "exif", "clip_seconds")


def find_stored(named: Named, table: Snapshot, where: str | None) -> list[StoredItem]:
    """The named items that have rows to redo. An edit is spared, unless its item is named by its own path."""
    curation, places, pieces, items = Curation.of(table), Places(table.folder), piece_columns(table), []
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows_of(named.ids):
        rows[row["item_id"]].append(row)
    chosen = None if where is None else _chosen(table, where, named.ids)
    for key, answers in rows.items():
        edited = {row["prompt"] for row in answers if key not in named.singly and curation.read(row).is_edited}
        spared = edited | {
            row["prompt"] for row in answers if chosen is not None and (key, row["prompt"]) not in chosen
        }
        if curation.is_hidden(answers[0]):
            named.skipped["gone" if answers[0].get(curation.marks.gone) else "rejected"] += 1
        elif any(row["prompt"] not in spared for row in answers):
            place = places.from_here(answers[0]["path"], answers[0]["item_stamp"])
            items.append(
                StoredItem(place, answers, pieces.piece(answers[0]), frozenset(spared), named.links.get(place))
            )
        elif edited:
            named.skipped["edited"] += 1
    return sorted(items, key=lambda item: item.container or "")


def _chosen(table: Snapshot, where: str, ids: set[str]) -> set[tuple[str, str]]:
    from mmtool.core.tasks.caption.selection import selected_rows  # no other run needs DuckDB

    with selected_rows(table, where) as rows:
        pairs = ((row["item_id"], row["prompt"]) for row in rows.stream("SELECT item_id, prompt FROM t"))
        return {pair for pair in pairs if pair[0] in ids}


class Redone(Source):
    """The named items of a table, with its values for their kept columns."""

    def __init__(
        self, named: Sequence[object], null: bool, output: AnyPath, settings: CaptionSettings, where: str | None
    ) -> None:
        paths = [os.fspath(name) for name in named if isinstance(name, str | os.PathLike)]
        require(len(paths) == len(named), "--redo takes paths, not objects in memory.")
        names = [path for name in paths for path in (stdin_paths(null) if name == "-" else [name])]
        self._inputs = inputs = settings.inputs
        with snapshot(output) as table:
            kind = kind_of(table.footer)
            require(kind == "captions", f"--redo is for a table of captions, and this one holds {kind}.")
            self.schema, self.footer = table.schema, table.footer
            self.named = find_named(names, table, inputs.selection())
            self._items = find_stored(self.named, table, where)
        self._selection = inputs.selection(inputs.placeholders)
        self.stored = {item.rows[0]["item_id"]: item for item in self._items}
        self.types = dict.fromkeys(inputs.keep, pa.null())
        self._kept = settings.extra_columns([self]).kept_names
        present = {field: name for field, name in self._kept.items() if name in self.schema.names}
        self.types = {**self.types, **{field: self.schema.field(name).type for field, name in present.items()}}

    def listing(self) -> Listing:
        """The filters apply. The items are split already, and keep their hints' stamps."""
        return Listing([self], self._selection.kind, regroup=self._inputs.filtered)

    def items(self, walker: Walker) -> Iterator[Item]:
        walker.skipped.update(self.named.skipped)
        for name in self.named.unknown:
            problem = "the table has no row for it; to add one, caption it without --redo"
            yield Item(printable(name), digest("unknown", name), UNREADABLE_STAMP, problem=problem)
        for stored, item in located(self._items, self._selection):
            first = stored.rows[0]
            fields = {**item.fields, **{field: first.get(name) for field, name in self._kept.items()}}
            stamp, variant = item.stamp or UNREADABLE_STAMP, stored.stamp.variant
            stamp = stored.stamp.content if stored.stamp.content.startswith(f"{stamp}+") else stamp  # hints included
            yield replace(item, key=first["item_id"], stamp=stamp, variant=variant, fields=fields, source="")

    def count(self, walker: Walker) -> int:
        return len(self._items) + len(self.named.unknown)


@dataclass(frozen=True)
class RedoPrompts:
    of_table: tuple[str, ...]
    given: tuple[str, ...]
    inputs: InputSettings

    def check(self) -> None:
        """Reject a prompt that looks like a typo of a stored one: it would replace all of the item's rows."""
        new = [prompt for prompt in self.given if prompt not in self.of_table]
        if new and len(self.of_table) > len(self.given):
            for prompt in new:
                near = [stored for stored in self.of_table if prompt.strip().casefold() in stored.casefold()]
                require(
                    not near, f"-p {prompt!r} is close to the table's prompt {''.join(near[:1])!r}. Give that exactly."
                )
            count = len(self.of_table)
            log.warning("-p %r is new to the table, so it replaces the rows of all %d prompts.", new[0], count)

    def split_redo_and_kept(self, stored: StoredItem, content: str | None) -> tuple[Sequence[str], list[Row]]:
        """The prompts to ask, and the rows to keep. A row that failed, or is about other content, is never kept."""
        are_in_table = set(self.given) <= set(self.of_table)
        templates = [prompts.prompt_of(row["prompt"], self.of_table) for row in stored.rows]
        staying = [
            (row, template)
            for row, template in zip(stored.rows, templates, strict=True)
            if row["prompt"] in stored.spared or (are_in_table and template not in (None, *self.given))
        ]
        kept, answered = [row for row, _ in staying], {template for _, template in staying}
        if any(row["error"] is not None or content not in (None, row["sha256"]) for row in kept):
            return self.of_table if are_in_table else self.given, []
        return [prompt for prompt in self.given if prompt not in answered] or self.given, kept

    def filled(self, wanted: Sequence[str], item: Item, stored: StoredItem) -> Item:
        """The item with its prompts. Where a dataset's columns filled one in, its stored text is asked again."""
        texts = (row["prompt"] for row in stored.rows if stored.stamp.variant and row["prompt"] not in self.of_table)
        stored_texts = {prompts.prompt_of(text, self.of_table): text for text in texts}
        missing = prompts.placeholders(prompt for prompt in wanted if prompt not in stored_texts)
        item = replace(self.inputs, placeholders=tuple(missing)).with_facts(item)
        return replace(item, prompts=tuple(stored_texts.get(prompt) or prompts.fill(prompt, item) for prompt in wanted))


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
        self._stored, self._named_singly = source.stored, source.named.singly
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
        self.tables = [replace(spec, settings=unchanged, evolution=replace(spec.evolution, aliases={}), marks=None)]

    def question(self, item: Item) -> Question:
        stored = self._stored.get(item.key)
        return Question((stored and stored.stamp.group) or item.key)

    @property
    def revisits(self) -> bool:
        return True

    def still_done(self, item: Item, rows: list[Row], summary: Summary) -> bool:
        """Whether this same redo has already done the item, so that an interrupted redo goes on."""
        with suppress(ItemError, KeyError):
            unedited = (row for row in rows if not self._curation.read(row).is_edited)
            answered = {row["prompt"] for row in unedited if row[self._made_with] == self._settings_used}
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
        no_edit = {self._curation.names["model_caption"]: None} if job.item.key in self._named_singly else {}
        for row in earlier() if no_edit else ():
            if self._curation.read(row).is_edited and row["prompt"] not in (other["prompt"] for other in kept):
                log.warning("The redo replaces the edit of %r, which was %r.", job.item.path, row["caption"])
        rows = super().finish(job, [rows], summary, lambda: [row | no_edit for row in earlier()])[0]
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

    def _unchanged(self, job: Job, earlier: StoredRows) -> list[Row]:
        return []

    def _warn_of_earlier_redos(self, used: Footer, footer: Footer) -> None:
        """Warn that omitted settings come from the table, even for a row that an earlier redo gave other settings."""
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

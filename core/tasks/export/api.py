"""`mmtool.core.export`."""

import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

from mmtool.core.errors import UsageError, require
from mmtool.core.flags.caption import ExportFlags
from mmtool.core.registry.registry import registry
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Links
from mmtool.core.sources.prompts import placeholders
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table import query
from mmtool.core.table.identity import Stamp, source_id
from mmtool.core.table.places import Places, container_of
from mmtool.core.table.snapshot import Snapshot, kind_of, own_column, snapshot
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.sidecars import Sidecars, Wording
from mmtool.core.tasks.export.drafts import held
from mmtool.core.tasks.export.exporter import Exported, Exporter
from mmtool.core.tasks.export.metadata import Metadata
from mmtool.core.tasks.export.rows import chosen_prompt, stored_items, with_images
from mmtool.core.tasks.export.tokens import token_limit
from mmtool.core.tasks.export.webdataset import WebDataset
from mmtool.core.tasks.inputs import InputSettings
from mmtool.core.tasks.ledger import Ledger

log = logging.getLogger(__name__)

_TAKEN = ("file_name", "text", "image", "path")


@ExportFlags.keywords_of
def export(table: AnyPath, *, on_progress: Callable[[int, int], None] | None = None, **keywords: Any) -> Exported:
    """Write a table's captions as trainers read them. Each keyword is the `mmtool export` flag of the same name.

    `on_progress` takes the paths done and their total. The table is never changed.

    An earlier export stays if this one would lack any caption, and that raises `MmtoolError`.
    """
    flags = ExportFlags.from_keywords(keywords)
    is_for_training = bool(flags.sidecar or flags.metadata or flags.webdataset or flags.tokenizer or flags.max_tokens)
    require(
        is_for_training or flags.report, "Say what to export: --sidecar .txt, --metadata, --webdataset or --report."
    )
    require(flags.sidecar or not flags.overwrite_sidecars, "--overwrite-sidecars needs --sidecar.")
    require(flags.webdataset or not flags.keep_metadata, "--keep-metadata needs --webdataset.")
    require(flags.fetch_urls or not flags.allow_private_urls, "--allow-private-urls needs --fetch-urls.")
    wording = Wording(flags.prefix, flags.suffix, flags.single_line, flags.strip_opening)
    with ExitStack() as stack:
        stored = stack.enter_context(snapshot(table))
        kind = kind_of(stored.footer)
        require(kind == "captions", f"`export` is for a table of captions, and this one holds {kind}.")
        prompts = _prompts(stored)
        rows = stack.enter_context(query.selected(stored, flags.where))
        chosen = None if flags.prompt is None else chosen_prompt(flags.prompt, prompts)
        has_several = len(stored.footer["prompt"]) > 1 and chosen is None
        ledger, sidecars = Ledger(str(stored.output.path)), None
        if flags.sidecar is not None:
            sidecars = Sidecars(
                flags.sidecar, wording, ledger, overwrite=flags.overwrite, overwrite_sidecars=flags.overwrite_sidecars
            )
            sidecars.check_hints(InputSettings(placeholders=tuple(placeholders(prompts))).hints)
            listed = "".join(f"\n  {prompt}" for prompt in stored.footer["prompt"])
            require(
                not has_several or flags.where, f"A sidecar holds one caption. Choose a prompt with --prompt:{listed}"
            )
        shards = None
        if flags.webdataset is not None:
            sql = r"SELECT DISTINCT lower(regexp_extract(path, '\.\w+$')) AS ending FROM t WHERE error IS NULL"
            endings = {row["ending"] for row in rows.all(sql)}
            shards = WebDataset(flags.webdataset, endings, stored.folder, flags.keep_metadata, ledger, stack)
        exporter = Exporter(
            wording,
            _columns(stored, flags.keep, names_prompt=has_several or (chosen is None and _has_questions(stored, rows))),
            None,
            sidecars,
            None if flags.metadata is None else Metadata(flags.metadata, ledger, stack),
            shards,
            None if flags.report is None else _report(flags.report, flags.overwrite, stored),
        )
        _check_not_sources([flags.metadata, flags.report, *(shards.drafts.earlier if shards else ())], stored)
        for output in exporter.files:
            output.drafts.check_replaceable(flags.overwrite)
        if flags.report is not None:
            stack.enter_context(held(page := Path(flags.report).expanduser(), page.parent))
        exporter.limit = token_limit(flags.tokenizer, flags.max_tokens) if is_for_training else None
        if sidecars and flags.where:
            _warn_of_other_sidecars(stored, rows, sidecars)
        columns, links = (
            tuple(stored.footer.get("image_column") or ()),
            Links(flags.fetch_urls, flags.allow_private_urls),
        )
        selection, total = (
            Selection(columns, kind=registry.decodable_files(), links=links),
            rows.one("SELECT count(DISTINCT path) FROM t"),
        )
        pairs = with_images(stored_items(stored, rows, chosen, prompts), selection)
        for done, (_, group) in enumerate(groupby(pairs, lambda pair: pair[0].place), 1):
            exporter.add([(item, stored_item.rows) for stored_item, item in group])
            if on_progress:
                on_progress(min(done, total), total)
        return exporter.publish(may_shrink=bool(flags.overwrite or flags.where or flags.prompt))


def _prompts(table: Snapshot) -> list[str]:
    """The table's prompts, and the prompts of its redone rows."""
    prompts = list(table.footer["prompt"])
    if column := own_column(table, "made_with"):
        used = {text for rows in table.row_groups([column]) for text in rows[column].drop_null().unique().to_pylist()}
        prompts += [prompt for text in sorted(used) for prompt in json.loads(text)["prompt"]]
    return list(dict.fromkeys(prompts))


def _has_questions(table: Snapshot, rows: query.SelectedRows) -> bool:
    """Whether a dataset asks several questions about one image."""
    times = ", start" if table.footer.get("clip_seconds") else ""
    return bool(rows.all(f"SELECT 1 FROM whole GROUP BY path{times} HAVING count(DISTINCT prompt) > 1 LIMIT 1"))


def _warn_of_other_sidecars(table: Snapshot, rows: query.SelectedRows, sidecars: Sidecars) -> None:
    others, places = (
        rows.stream("SELECT path, min(item_stamp) FROM whole ANTI JOIN t USING (path) GROUP BY 1"),
        Places(table.folder),
    )
    paths = (places.from_here(*row.values()) for row in others)
    if count := sum(sidecars.has_one(path) for path in paths if not container_of(path)):
        log.warning(
            "--where leaves out images that have sidecars already (%s). A trainer still reads those.", f"{count:,}"
        )


def _columns(table: Snapshot, keep: Iterable[str], names_prompt: bool) -> dict[str, str]:
    names = [
        *(["prompt"] if names_prompt else []),
        *(["start", "end"] if table.footer.get("clip_seconds") else []),
        *keep,
    ]
    for name in names:
        require(
            name in table.schema.names, f"The table has no column {name!r}. It has: {', '.join(table.schema.names)}."
        )
    return {f"source_{name}" if name in _TAKEN else name: name for name in names}


def _report(path: AnyPath, overwrite: bool, table: Snapshot) -> Report:
    report = Report(path, overwrite)
    names = {name: own_column(table, name) or "" for name in (*report.worst, "made_with")}
    report.model, report.name_of = table.footer["model"], names.__getitem__
    report.has_choices = bool(table.footer.get("choices"))
    return report


def _check_not_sources(outputs: list[AnyPath | None], table: Snapshot) -> None:
    guard, places = OutputGuard(outputs), Places(table.folder)
    guard.check(*table.files)
    guard.check_kind(registry.decodable_files())
    checked: set[str] = set()
    files = [os.path.expanduser(output) for output in outputs if output is not None]
    sources = {source_id(fs.real_path(file), table.folder): file for file in files}
    for rows in table.row_groups(["path", "item_stamp"]):
        for path, stamp in zip(*rows.to_pydict().values(), strict=True):
            if "#" in path and (head := path.rpartition("#")[0]) not in checked:
                checked.add(head)
                guard.check(container_of(places.from_here(path, stamp)))
            if listed_in := sources.get(Stamp.parse(stamp).source):
                raise UsageError(f"{listed_in} is the list that this table was made from. Choose another name.")

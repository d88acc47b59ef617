"""`mmtool.core.export`."""

import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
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
from mmtool.core.table.snapshot import Snapshot, own_column, snapshot
from mmtool.core.tasks.caption.columns import text_column
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.report import Report
from mmtool.core.tasks.caption.selection import check_kind, item_order, selected_rows, used_piece_columns
from mmtool.core.tasks.caption.sidecars import Sidecars, Wording
from mmtool.core.tasks.export.copies import Copier
from mmtool.core.tasks.export.drafts import held
from mmtool.core.tasks.export.exporter import Exported, Exporter
from mmtool.core.tasks.export.folder import TrainingFolder
from mmtool.core.tasks.export.markdown import Documents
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
    flags.check_values()
    has_copies = flags.webdataset is not None or flags.folder is not None
    is_for_training = bool(flags.sidecar or flags.metadata or has_copies or flags.tokenizer or flags.max_tokens)
    require(
        is_for_training or flags.report or flags.markdown,
        "Say what to export: --sidecar .txt, --folder, --metadata, --webdataset, --markdown or --report.",
    )
    require(has_copies or not flags.max_side, "--max-side needs --webdataset or --folder.")
    require(flags.sidecar or not flags.overwrite_sidecars, "--overwrite-sidecars needs --sidecar.")
    require(has_copies or not flags.keep_metadata, "--keep-metadata needs --webdataset or --folder.")
    require(flags.fetch_urls or not flags.allow_private_urls, "--allow-private-urls needs --fetch-urls.")
    require((flags.top is None) == (flags.by is None), "--top and --by go together, as in --top 30% --by score.")
    wording = Wording(flags.prefix, flags.suffix, flags.single_line, flags.strip_opening)
    with ExitStack() as stack:
        stored = stack.enter_context(snapshot(table))
        check_kind(stored, "`export`")
        prompts, text = _prompts(stored), flags.text if flags.text != "caption" else text_column(stored)
        require(
            text or not (is_for_training or flags.markdown),
            "These embeddings have no text. Name a kept or a joined one with --text.",
        )
        text = text or "caption"
        is_other_text = text != "caption"
        is_by_image = is_other_text or flags.match or (is_for_training and stored.footer.get("choices"))
        rows = stack.enter_context(
            selected_rows(
                stored,
                flags.where,
                join=flags.join,
                match=flags.match,
                columns=[*[text] * is_other_text, *flags.keep],
                is_by_image=bool(is_by_image) and flags.prompt is None,
                top=(flags.by, flags.top) if flags.by and flags.top is not None else None,
                edits={} if flags.overwrite_sidecars else None,
            )
        )
        chosen = None if flags.prompt is None else chosen_prompt(flags.prompt, prompts)
        has_several = len(stored.footer.get("prompt", ())) > 1 and chosen is None and not is_other_text
        ledger, sidecars = Ledger(str(stored.output.path)), None
        if flags.sidecar is not None:
            replacing = {"overwrite": flags.overwrite, "overwrite_sidecars": flags.overwrite_sidecars}
            sidecars = Sidecars(flags.sidecar, wording, ledger, **replacing, column=text)
            sidecars.check_hints(InputSettings(placeholders=tuple(placeholders(prompts))).hints)
        if has_several and not flags.where and (sidecars or flags.folder or flags.markdown):
            listed = "".join(f"\n  {prompt}" for prompt in stored.footer["prompt"])
            raise UsageError(f"A text file holds one caption for an image. Choose a prompt with --prompt:{listed}")
        shards, copier = None, partial(Copier, flags.keep_metadata, flags.max_side)
        if flags.webdataset is not None:
            sql = r"SELECT DISTINCT lower(regexp_extract(path, '\.\w+$')) AS ending FROM t WHERE error IS NULL"
            endings = {row["ending"] for row in rows.all(sql)}
            shards = WebDataset(flags.webdataset, endings, stored.folder, copier(), ledger, stack)
        names_prompt = has_several or (chosen is None and not is_other_text and _has_questions(stored, rows))
        exporter = Exporter(
            wording,
            Curation.of(stored),
            text,
            is_other_text or flags.match is not None,
            _columns(stored, rows, flags.keep, names_prompt),
            None,
            sidecars,
            None if flags.metadata is None else Metadata(flags.metadata, ledger, stack),
            shards,
            None if flags.folder is None else TrainingFolder(flags.folder, copier(), ledger, stack),
            None if flags.report is None else Report.of_table(flags.report, flags.overwrite, stored),
        )
        _check_not_sources([flags.metadata, flags.report, *(shards.drafts.earlier if shards else ())], stored)
        for output in exporter.files:
            output.drafts.check_replaceable(flags.overwrite)
        documents = None if flags.markdown is None else Documents(flags.markdown, stored, rows, ledger, stack)
        if flags.report is not None:
            stack.enter_context(held(page := Path(flags.report).expanduser(), page.parent))
        exporter.limit = token_limit(flags.tokenizer, flags.max_tokens) if is_for_training else None
        if sidecars and flags.sidecar != ".xmp":
            _warn_of_other_sidecars(stored, rows, sidecars)
        columns, links = (
            tuple(stored.footer.get("image_column") or ()),
            Links(flags.fetch_urls, flags.allow_private_urls),
        )
        selection, total = (
            Selection(columns, kind=registry.decodable_files(), links=links),
            rows.one("SELECT count(DISTINCT path) FROM t"),
        )
        may_shrink, left_out = bool(flags.overwrite or flags.where or flags.prompt or flags.by), _hidden(stored, rows)
        if is_for_training or flags.report:
            pairs = with_images(stored_items(stored, rows, chosen, prompts), selection)
            for done, (_, group) in enumerate(groupby(pairs, lambda pair: pair[0].place), 1):
                exporter.add([(item, stored_item.rows) for stored_item, item in group])
                if on_progress:
                    on_progress(min(done, total), total)
        result = exporter.publish(may_shrink=may_shrink, left_out=left_out)
        if documents:
            documents.write(stored_items(stored, rows, chosen, prompts), text, result, overwrite=flags.overwrite)
        return result


def _prompts(table: Snapshot) -> list[str]:
    """The table's prompts, and the prompts of its redone rows."""
    prompts = list(table.footer.get("prompt", ()))
    if column := own_column(table, "made_with"):
        used = {text for rows in table.row_groups([column]) for text in rows[column].drop_null().unique().to_pylist()}
        prompts += [prompt for text in sorted(used) for prompt in json.loads(text)["prompt"]]
    return list(dict.fromkeys(prompts))


def _has_questions(table: Snapshot, rows: query.SelectedRows) -> bool:
    """Whether a dataset asks several questions about one image."""
    return bool(rows.all(f"SELECT 1 FROM whole GROUP BY {item_order(table)} HAVING count(DISTINCT prompt) > 1 LIMIT 1"))


def _hidden(table: Snapshot, rows: query.SelectedRows) -> int:
    """How many rows are gone or rejected."""
    return int(rows.one(f"SELECT count(*) FROM whole WHERE {' OR '.join(map(query.quoted, Curation.of(table).marks))}"))


def _warn_of_other_sidecars(table: Snapshot, rows: query.SelectedRows, sidecars: Sidecars) -> None:
    gone, places = query.quoted(Curation.of(table).marks.gone), Places(table.folder)
    others = rows.stream(
        f"SELECT path, min(item_stamp) FROM whole ANTI JOIN t USING (path) WHERE NOT {gone} GROUP BY 1"
    )
    paths = (places.from_here(*row.values()) for row in others)
    if count := sum(sidecars.has_one(path) for path in paths if not container_of(path)):
        log.warning(
            "Images that are rejected, or that --where leaves out, have sidecars already (%s). A trainer still reads "
            "those; --folder writes a clean set.",
            f"{count:,}",
        )


def _columns(table: Snapshot, rows: query.SelectedRows, keep: Iterable[str], names_prompt: bool) -> dict[str, str]:
    names = [*["prompt"] * names_prompt, *used_piece_columns(table, rows), *keep]
    return {f"source_{name}" if name in _TAKEN else name: name for name in names}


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

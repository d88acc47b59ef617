"""The selected rows of a table, each item with its image."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from mmtool.core.errors import ItemError, MmtoolError, UsageError, describe
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.items import Item, content_hash
from mmtool.core.sources.prompts import prompt_of
from mmtool.core.sources.stored import StoredItem, clip_of, located
from mmtool.core.storage.content import downloaded
from mmtool.core.storage.names import printable
from mmtool.core.table import query
from mmtool.core.table.places import Places
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import Row


def chosen_prompt(given: str, prompts: Sequence[str]) -> str:
    """By its text, or a part of it that no other has."""
    fitting = [prompt for prompt in prompts if prompt == given] or [
        own for own in prompts if given.casefold() in own.casefold()
    ]
    if len(fitting) != 1:
        listed = "".join(f"\n  {prompt}" for prompt in prompts)
        raise UsageError(f"--prompt {given!r} fits {len(fitting)} of the table's prompts, which are:{listed}")
    return fitting[0]


def stored_items(
    table: Snapshot, rows: query.SelectedRows, prompt: str | None, prompts: Sequence[str]
) -> Iterator[StoredItem]:
    """By path, which keeps an archive's members together, and all that was asked about one image."""
    places, has_clips = Places(table.folder), bool(table.footer.get("clip_seconds"))
    ordered = rows.stream(f"SELECT * FROM t ORDER BY path, {'start, ' * has_clips}item_id, prompt")
    for _, group in groupby(ordered, lambda row: row["item_id"]):
        own = list(group)
        if own := own if prompt is None else _answers(own, prompt, prompts, table):
            yield StoredItem(places.from_here(own[0]["path"], own[0]["item_stamp"]), own, clip_of(own[0], has_clips))


def _answers(rows: list[Row], prompt: str, prompts: Sequence[str], table: Snapshot) -> list[Row]:
    """An item's rows for the prompt. Where a redo has replaced those with a prompt of its own, they are the redo's."""
    sources, usual = [prompt_of(row["prompt"], prompts) for row in rows], table.footer["prompt"]
    is_replaced = prompt in usual and prompt not in sources
    return [row for row, own in zip(rows, sources, strict=True) if (own not in usual if is_replaced else own == prompt)]


def with_images(stored: Iterator[StoredItem], selection: Selection) -> Iterator[tuple[StoredItem, Item]]:
    """An image that is not the one that was captioned gets a problem."""
    for own, item in located(stored, selection):
        item = replace(item, variant=own.stamp.variant)
        try:
            if not item.problem and any(row["error"] is None for row in own.rows):
                item = item if item.clip else replace(item, parts=tuple(map(downloaded, item.parts)))
                is_same = item.stamp == own.stamp.content and not item.stamp.startswith("url-")
                if not is_same and content_hash(item) != own.rows[0]["sha256"]:
                    raise ItemError("the image has changed since it was captioned; run `mmtool caption` again")
        except (MmtoolError, OSError) as error:
            item = replace(item, problem=printable(describe(error)))
        yield own, item

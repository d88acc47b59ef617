"""The selected rows of a table, each item with its image."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import groupby, starmap

from mmtool.core.errors import MmtoolError, UsageError, describe
from mmtool.core.run.prefetch import CONCURRENCY
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.items import Item
from mmtool.core.sources.prompts import prompt_of
from mmtool.core.sources.stored import StoredItem, located, piece_columns
from mmtool.core.storage.background import in_background
from mmtool.core.storage.content import downloaded, is_download
from mmtool.core.storage.names import printable
from mmtool.core.table import query
from mmtool.core.table.places import Places
from mmtool.core.table.snapshot import Snapshot
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.selection import item_order


def chosen_prompt(text: str, prompts: Sequence[str]) -> str:
    """The prompt that equals `text`, or else the only one that contains it."""
    matches = [prompt for prompt in prompts if prompt == text] or [
        prompt for prompt in prompts if text.casefold() in prompt.casefold()
    ]
    if len(matches) != 1:
        listed = "".join(f"\n  {prompt}" for prompt in prompts)
        raise UsageError(f"--prompt {text!r} fits {len(matches)} of the table's prompts, which are:{listed}")
    return matches[0]


def stored_items(
    table: Snapshot, rows: query.SelectedRows, prompt: str | None, prompts: Sequence[str]
) -> Iterator[StoredItem]:
    """The items in path order, which keeps together an archive's members and all prompts for one image."""
    places, pieces = Places(table.folder), piece_columns(table)
    ordered = rows.stream(f"SELECT * FROM t ORDER BY {item_order(table)}, sha256, item_id, prompt")
    for _, group in groupby(ordered, lambda row: row["item_id"]):
        item_rows = list(group)
        if item_rows := item_rows if prompt is None else _answers(item_rows, prompt, prompts, table):
            yield StoredItem(
                places.from_here(item_rows[0]["path"], item_rows[0]["item_stamp"]),
                item_rows,
                pieces.piece(item_rows[0]),
            )


def _answers(rows: list[Row], prompt: str, prompts: Sequence[str], table: Snapshot) -> list[Row]:
    """An item's rows for the prompt. If a redo with a different prompt replaced them, the redo's rows instead."""
    sources, table_prompts = [prompt_of(row["prompt"], prompts) for row in rows], table.footer["prompt"]
    is_replaced = prompt in table_prompts and prompt not in sources
    return [
        row
        for row, source in zip(rows, sources, strict=True)
        if (source not in table_prompts if is_replaced else source == prompt)
    ]


def with_images(stored: Iterator[StoredItem], selection: Selection) -> Iterator[tuple[StoredItem, Item]]:
    """Pair each item with its image, in order, fetching URLs concurrently.

    An image that differs from the captioned one has its `problem` set.
    """
    waiting: deque[tuple[StoredItem, Item | Future[Item]]] = deque()
    for entry, item in located(stored, selection):
        load = partial(_loaded, entry, replace(item, variant=entry.stamp.variant))
        waiting.append((entry, in_background(load) if any(map(is_download, item.parts)) else load()))
        while waiting and (len(waiting) >= CONCURRENCY or isinstance(waiting[0][1], Item)):
            yield _arrived(*waiting.popleft())
    yield from starmap(_arrived, waiting)


def _arrived(stored: StoredItem, item: Item | Future[Item]) -> tuple[StoredItem, Item]:
    return stored, item if isinstance(item, Item) else item.result()


def _loaded(stored: StoredItem, item: Item) -> Item:
    try:
        if not item.problem and any(row["error"] is None for row in stored.rows):
            item = item if item.piece else replace(item, parts=tuple(map(downloaded, item.parts)))
            stored.check_content(item)
    except (MmtoolError, OSError) as error:
        return replace(item, problem=printable(describe(error)))
    return item

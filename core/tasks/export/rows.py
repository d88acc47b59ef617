"""The selected rows of a table, each item with its image."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import groupby, starmap

from mmtool.core.errors import MmtoolError, UsageError, describe
from mmtool.core.run.downloads import CONCURRENCY
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.items import Item
from mmtool.core.sources.prompts import prompt_of
from mmtool.core.sources.stored import StoredItem, clip_of, located
from mmtool.core.storage.background import in_background
from mmtool.core.storage.content import downloaded, is_download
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
    ordered = rows.stream(f"SELECT * FROM t ORDER BY path, sha256, {'start, ' * has_clips}item_id, prompt")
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
    """In order, with URLs fetched side by side. An image that is not the one that was captioned gets a problem."""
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
            item = item if item.clip else replace(item, parts=tuple(map(downloaded, item.parts)))
            stored.check_content(item)
    except (MmtoolError, OSError) as error:
        return replace(item, problem=printable(describe(error)))
    return item

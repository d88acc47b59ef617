"""Hint files: `{tags}` in a prompt is the text of `a.tags` beside `a.jpg`."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mmtool.core.errors import ItemError, describe
from mmtool.core.sources.datasets.archives import MAX_TEXT_BYTES
from mmtool.core.sources.items import MEMORY_STAMP, Item, file_item
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.text import decode_text
from mmtool.core.storage.urls import is_web


def hint_files(item: Item, endings: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield (ending, hint path) for each ending that is not a column. Hints lie beside an item's first image."""
    first_part = item.parts[0] if item.parts else None
    image = item.name if len(item.parts) == 1 else first_part.path if isinstance(first_part, File) else ""
    if image and not (item.is_embedded or item.stamp == MEMORY_STAMP or is_web(image)):
        stem = os.path.splitext(image)[0]
        yield from ((ending, f"{stem}.{ending}") for ending in endings if ending not in item.fields)


def with_hint_stamps(item: Item, endings: Iterable[str]) -> Item:
    """Add the hint files' stamps to the item's stamp, so that a changed hint counts as a changed item."""
    stamps = [file_item(path).stamp for _, path in hint_files(item, endings)]
    return replace(item, stamp=f"{item.stamp}+{digest(*stamps)[:12]}") if stamps else item


def read_hints(item: Item, endings: Iterable[str]) -> dict[str, str]:
    return {ending: _read(path) for ending, path in hint_files(item, endings)}


def _read(path: str) -> str:
    if not fs.is_file(path):
        raise ItemError(f"the hint file {printable(path)} is missing")
    try:
        data = fs.read_bytes(path, MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ItemError(f"cannot read the hint file {printable(path)}: {describe(error)}") from error
    if len(data) > MAX_TEXT_BYTES:
        raise ItemError(f"the hint file {printable(path)} is over the limit of {MAX_TEXT_BYTES:,} bytes")
    return "\n".join(decode_text(data).strip().splitlines())

"""Prompts with `{name}`, `{folder}`, `{column}` and a hint's `{tags}` in them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mmtool.core.errors import ItemError, describe
from mmtool.core.sources.datasets.archives import MAX_TEXT_BYTES
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS
from mmtool.core.sources.items import MEMORY_STAMP, Item, file_item
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.text import decode_text
from mmtool.core.storage.urls import is_url, is_web, without_query
from mmtool.core.table.values import as_text

# Only a word counts, so JSON in a prompt needs no escaping. Doubled braces give the word in single ones.
_PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w .-]*\})\}|\{([^\W\d][\w .-]*)\}")


def placeholders(prompts: Iterable[str]) -> list[str]:
    return list({match[2]: None for prompt in prompts for match in _PLACEHOLDER.finditer(prompt) if match[2]})


def fill(prompt: str, item: Item) -> str:
    """Values are inserted once, as plain text: braces in them mean nothing."""
    return _PLACEHOLDER.sub(lambda match: match[1] or _value(match[2], item), prompt)


def asked(prompts: Iterable[str], item: Item) -> list[str]:
    return list(item.prompts) or [fill(prompt, item) for prompt in prompts]


def is_filled_from(prompt: str, text: str) -> bool:
    """Whether `text` could result from filling in the prompt's placeholders."""
    head, *tail = _PLACEHOLDER.sub(lambda match: match[1] or "\0", prompt).split("\0")
    if not tail:
        return text == head
    middle = "".join(f"(?>.*?{re.escape(piece)})" for piece in tail[:-1])  # atomic, so that time stays linear
    return re.fullmatch(f"{re.escape(head)}{middle}.*{re.escape(tail[-1])}", text, re.DOTALL) is not None


def prompt_of(text: str, prompts: Iterable[str]) -> str | None:
    """The prompt template that produced `text`. If several fit, the one with the most literal text wins."""
    fitting = [prompt for prompt in prompts if is_filled_from(prompt, text)]
    return max(fitting, key=lambda prompt: len(_PLACEHOLDER.sub("", prompt)), default=None)


def fill_if_possible(prompt: str, item: Item) -> str:
    try:
        return fill(prompt, item)
    except ItemError:
        return prompt


def _value(name: str, item: Item) -> str:
    for values in item.fields, item.facts:
        if name in values:
            return "" if values[name] is None else as_text(values[name])
    if name not in BUILT_IN_FIELDS:
        raise ItemError(f"the prompt uses {{{name}}}, and this item has no such column")
    path = without_query(item.name or item.path)
    is_file = len(item.parts) == 1 and isinstance(item.parts[0], File) and not is_url(path)
    folder, base = os.path.split(os.path.abspath(path) if is_file else path)
    return as_text({"name": base, "stem": os.path.splitext(base)[0], "folder": os.path.basename(folder)}[name])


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

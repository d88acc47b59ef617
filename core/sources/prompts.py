"""Prompts with `{name}`, `{folder}`, `{column}` and a hint's `{tags}` in them."""

import os
import re
from collections.abc import Iterable

from mmtool.core.errors import ItemError
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import File
from mmtool.core.storage.urls import is_url, without_query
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

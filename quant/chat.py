"""A chat row, as the model's own template writes it."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from mmtool.core.errors import ItemError, describe
from mmtool.core.storage.names import printable

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Chat:
    turns: list[dict[str, Any]]
    """Each turn's content is None or a list of text parts."""
    tools: Any = None

    @classmethod
    def parse(cls, turns: Sequence[Mapping[str, Any]], tools: Any) -> "Chat":
        """Parquet gives every turn every key, and holds tools as JSON text."""
        try:
            return cls(
                list(map(_turn, turns)),
                _without_nulls(json.loads(tools) if isinstance(tools, str) and tools else tools),
            )
        except ValueError as error:
            raise ItemError(f"its tools are not JSON: {describe(error)}") from error

    def escaped(self, escape: Callable[[str], str]) -> "Chat":
        return Chat(*(_mapped(part, lambda text: escape(printable(text))) for part in (self.turns, self.tools)))

    def rendered(self, templated: Any) -> str:
        """Templates differ in the form that they take content, absent content and a call's arguments in.

        With the wrong form, a template fails, prints a Python repr or drops the text. So every form is tried, starting
        with the one that a server would pass.
        """
        options, failure, candidates = {"tools": self.tools} if self.tools else {}, None, []
        texts = [text for turn in self.turns for part in turn["content"] or () if (text := part["text"].strip())]
        for as_parts, parses, empty in product((True, False), (True, False), (None, "")):
            turns = [_in_form(turn, as_parts, parses, empty) for turn in self.turns]
            try:
                text = str(templated.apply_chat_template(turns, tokenize=False, **options))
            except Exception as error:  # a template can raise anything
                failure = error
                continue
            leaked_reprs = sum(text.count(mark) for mark in ("{'type': 'text'", '{"type": "text"', "None"))
            candidates.append((leaked_reprs, sum(message not in text for message in texts), text))
        if not candidates:
            raise ItemError(f"the model's chat template refuses it: {describe(failure or ValueError())}") from failure
        return min(candidates, key=lambda candidate: (candidate[1], candidate[0]))[2]

    def as_text(self) -> str:
        """The chat as plain text, for a model without a template."""
        lines = [json.dumps(self.tools, ensure_ascii=False)] if self.tools else []
        for turn in (_in_form(turn, False, True, "") for turn in self.turns):
            calls = json.dumps(turn["tool_calls"], ensure_ascii=False) if turn.get("tool_calls") else ""
            lines.append(f"{turn['role']}: {turn['content']}{calls}")
        return "\n".join(lines)


def _turn(raw_turn: Mapping[str, Any]) -> dict[str, Any]:
    """Normalise a turn. ShareGPT's `from` and `value` keys are accepted too."""
    turn = _without_nulls(dict(raw_turn))
    role, content = str(turn.pop("from", None) or turn.get("role")), turn.pop("value", None) or turn.get("content")
    parts = content if isinstance(content, list) else None if content is None else [content]
    others = {name: value for name, value in turn.items() if value != []}
    return others | {"role": _ROLES.get(role, role), "content": parts and list(map(_text_part, parts))}


def _text_part(part: Any) -> dict[str, str]:
    if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
        return {"type": "text", "text": str(part.get("text", ""))}
    if isinstance(part, dict) and any(word in str(part.get("type")) for word in ("image", "video", "audio", "file")):
        raise ItemError("its messages hold more than text; give images as an image source, with -p")
    return {
        "type": "text",
        "text": part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str),
    }


def _in_form(turn: dict[str, Any], as_parts: bool, parses: bool, empty: str | None) -> dict[str, Any]:
    content = turn["content"]
    if not as_parts or not content:
        content = "".join(part["text"] for part in content) if content else empty
    calls = {"tool_calls": list(map(_with_arguments, turn["tool_calls"]))} if parses and turn.get("tool_calls") else {}
    return turn | {"content": content} | calls


def _with_arguments(call: Any) -> Any:
    """Parse a tool call's arguments. OpenAI's API holds them as JSON text, and most templates take a mapping."""
    with suppress(KeyError, TypeError, ValueError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(child) for name, child in value.items() if child is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(child, change) for name, child in value.items()}
    if isinstance(value, list):
        return [_mapped(child, change) for child in value]
    return change(value) if isinstance(value, str) else value

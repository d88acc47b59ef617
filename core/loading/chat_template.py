"""A processor's chat template, and the marks by which it sets a model's reasoning apart from its answer."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

MARKERS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",
    "◁think▷": "◁/think▷",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
}
"""Each marker that opens reasoning, with the marker that closes it."""
_ANSWER_MARKS = re.compile(r"<\|(?:begin|end)_of_box\|>")
"""GLM puts these around the gist of its answer."""
_WRAPPED_ANSWER = re.compile(r"\s*<answer>(.*?)(?:</answer>)?\s*", re.DOTALL)

Turn = Mapping[str, Any]
"""A chat message: a `role`, and a `content` list of text, image or video parts."""

_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Reply:
    answer: str
    reasoning: str | None = None
    is_thinking: bool = False
    """Whether the reply ended before its reasoning was closed."""


def awaited_marker(prompt: str) -> str:
    """The closing marker to wait for, if the chat template ends the prompt with an opening marker. Otherwise ""."""
    return next((closing for opening, closing in MARKERS.items() if prompt.rstrip().endswith(opening)), "")


def is_marker(marker: str, text: str) -> bool:
    """Whether `marker` is used as a marker in `text`. Between two words, it is only being quoted."""
    return re.search(rf"(?<!\w ){re.escape(marker)}|{re.escape(marker)}(?! \w)", text) is not None


def split_reply(text: str, awaited: str = "") -> Reply:
    text = _ANSWER_MARKS.sub("", text)
    for opening, closing in MARKERS.items():
        is_opened = closing == awaited or text.lstrip().startswith(opening)
        if is_opened or (opening in text and is_marker(closing, text.partition(opening)[2])):
            before, _, rest = ("", "", text.lstrip().removeprefix(opening)) if is_opened else text.partition(opening)
            reasoning, closed, answer = rest.partition(closing)
            wrapped = _WRAPPED_ANSWER.fullmatch(answer)  # GLM wraps its answer in <answer> tags
            later = split_reply(wrapped[1] if wrapped else answer)  # a model may think twice
            thoughts = "\n".join(filter(None, [reasoning.strip(), later.reasoning]))
            return Reply(before + later.answer, thoughts or None, later.is_thinking or not closed)
    return Reply(text)


def user_turn(text: str, kind: str = "image", count: int = 0) -> Turn:
    return {"role": "user", "content": [*[{"type": kind}] * count, {"type": "text", "text": text}]}


class ChatTemplate:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._source = str(processor.chat_template)
        self._switches = [name for name in _SWITCHES if re.search(rf"\b{name}\b", self._source)]
        self._placeholder = str(getattr(processor, "image_token", None) or "")

    def render(self, turns: Sequence[Turn], *, for_answer: bool = False, think: bool = False) -> str:
        if self._takes_strings:
            turns = [{**turn, "content": self._as_string(turn["content"])} for turn in turns]
        return self._rendered(turns, add_generation_prompt=for_answer, **dict.fromkeys(self._switches, think))

    @cached_property
    def has_thinking_switch(self) -> bool:
        return len({self.render([user_turn("a")], for_answer=True, think=think) for think in (False, True)}) > 1

    @cached_property
    def reasoning_marker(self) -> str:
        """The marker that opens the model's reasoning, or "" if the template has none."""
        return next((opening for opening, closing in MARKERS.items() if closing in self._source), "")

    @cached_property
    def takes_video(self) -> bool:
        placeholder = getattr(self._processor, "video_token", None)
        with suppress(Exception):  # a template can raise anything
            return bool(placeholder) and str(placeholder) in self.render([user_turn("a", "video", 1)])
        return False

    @cached_property
    def _takes_strings(self) -> bool:
        """Whether content must be a string. Given a list, such a template fails (JoyCaption's) or prints its repr."""
        with suppress(Exception):
            if "{'type':" not in self._rendered([user_turn("a", "image", 1)]):
                return False
        with suppress(Exception):
            return bool(self._of_bare_text)
        return False

    @cached_property
    def _of_bare_text(self) -> str:
        return self._rendered([{"role": "user", "content": "a"}])

    def _as_string(self, parts: Sequence[Mapping[str, str]]) -> str:
        image = "" if self._placeholder in self._of_bare_text else f"{self._placeholder}\n"  # or the template adds it
        return "".join(image if part["type"] == "image" else part.get("text", "") for part in parts)

    def _rendered(self, turns: Sequence[Turn], **options: bool) -> str:
        return str(self._processor.apply_chat_template(list(turns), tokenize=False, **options))

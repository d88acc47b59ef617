"""A processor's chat template, whichever form of message it takes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from mmtool.core.loading.reasoning import MARKERS

Turn = Mapping[str, Any]
"""A chat message: a `role`, and a `content` list of text, image or video parts."""

_SWITCHES = ("enable_thinking", "thinking")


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

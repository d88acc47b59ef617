"""Separating a thinking model's reasoning from its answer."""

import re
from dataclasses import dataclass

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

"""Telling a thinking model's reasoning from its answer."""

import re
from dataclasses import dataclass

MARKERS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",
    "◁think▷": "◁/think▷",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
}
"""What opens and what closes the reasoning."""
_WRAPPED_ANSWER = re.compile(r"\s*<answer>(.*?)(?:</answer>)?\s*", re.DOTALL)


@dataclass(frozen=True)
class Reply:
    answer: str
    reasoning: str | None = None
    is_thinking: bool = False
    """Whether it ended before its reasoning did."""


def awaited_marker(prompt: str) -> str:
    """What will close the reasoning, where the chat template ends the prompt by opening it."""
    return next((closing for opening, closing in MARKERS.items() if prompt.rstrip().endswith(opening)), "")


def split_reply(text: str, awaited: str = "") -> Reply:
    for opening, closing in MARKERS.items():
        if closing == awaited or text.lstrip().startswith(opening):
            reasoning, closed, answer = text.lstrip().removeprefix(opening).partition(closing)
            wrapped = _WRAPPED_ANSWER.fullmatch(answer)  # as GLM gives it
            return Reply(wrapped[1] if wrapped else answer, reasoning.strip() or None, not closed)
    return Reply(text)

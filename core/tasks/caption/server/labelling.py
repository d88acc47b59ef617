"""Scoring `--choices` on a server, which shows only its greedy answer and each step's likeliest other tokens."""

import math
import re
from collections.abc import Sequence

from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.labels import label_values
from mmtool.core.tasks.caption.server.replies import Completion, Step

_TELLING = 3
"""The fewest characters for a prefix to count towards a choice. A shorter one begins too many other words."""


def label_of(answer: Completion, choices: Sequence[str]) -> Row:
    words = [_folded(choice) for choice in choices]
    if (
        any(step.others for step in answer.steps)
        and not answer.has_thought
        and any(masses := _masses(answer.steps, words))
    ):
        return label_values(choices, [math.log(mass) if mass else -math.inf for mass in masses])
    if (named := _named(_folded(answer.reply.answer).lstrip("*\"'`"), words)) is None:
        return {"error": f"the server's answer is none of the choices: {answer.reply.answer.strip()[:80]!r}"}
    return {"caption": choices[named]}


def _masses(steps: Sequence[Step], words: list[str]) -> list[float]:
    """Each choice's probability. An alternative token counts only if it spells or begins exactly one choice."""
    masses, text, logprob = [0.0] * len(words), "", 0.0

    def credit(written: str, logprob: float) -> None:
        begun = [number for number, word in enumerate(words) if len(written) >= _TELLING and word.startswith(written)]
        if (number := _named(written, words)) is not None or len(begun) == 1:
            masses[begun[0] if number is None else number] += math.exp(logprob)

    for step in steps:
        for token, token_logprob in step.others:
            credit(_folded(text + token), logprob + token_logprob)
        text, logprob = text + step.token, logprob + step.logprob
        written = _folded(text)
        if not any(word.startswith(written) and word != written for word in words):
            break
    if (number := _named(_folded(text), words)) is not None:
        masses[number] += math.exp(logprob)
    return masses


def _named(text: str, words: list[str]) -> int | None:
    """The index of the longest choice that the text begins with, as whole words."""
    fitting = [word for word in words if text.startswith(word) and not re.match(r"\w", text[len(word) :])]
    return words.index(max(fitting, key=len)) if fitting else None


def _folded(text: str) -> str:
    return text.lstrip().casefold().replace("_", " ")

"""`--choices` through a server: shares from the tokens that it shows, or else an answer that it is held to."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.labels import LOW_COVERAGE, label_values
from mmtool.core.tasks.caption.server.replies import Completion, Step

_TELLING = 3
"""The fewest characters for a prefix to count towards a choice. A shorter one begins too many other words."""


def holds(choices: Sequence[str]) -> list[dict[str, Any]]:
    """Request fields that may hold an answer to the choices: vLLM's, llama.cpp's, and a JSON schema for the others."""
    cased = (spelling for choice in choices for spelling in (choice, choice[0].upper() + choice[1:]))
    spellings = list(dict.fromkeys(space + spelling for spelling in cased for space in ("", " ")))
    grammar = "root ::= " + " | ".join(json.dumps(spelling, ensure_ascii=False) for spelling in spellings)
    properties = {"answer": {"type": "string", "enum": list(choices)}}
    schema = {"type": "object", "properties": properties, "required": ["answer"], "additionalProperties": False}
    return [
        {"structured_outputs": {"choice": spellings}},
        {"grammar": grammar},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": schema, "strict": True},
            }
        },
    ]


def measured_label(answer: Completion, choices: Sequence[str]) -> Row | None:
    """A choice that was not among the tokens shown has a null share. None if such a one may well be the likeliest."""
    if answer.has_thought or not any(step.others for step in answer.steps):
        return None
    masses = _masses(answer.steps, list(map(_folded, choices)))
    if not all(masses) and sum(masses) < LOW_COVERAGE:
        return None
    values = label_values(choices, [math.log(mass) if mass else -math.inf for mass in masses])
    values["probabilities"] |= {choice: None for choice, mass in zip(choices, masses, strict=True) if not mass}
    return values


def named_choice(answer: Completion, choices: Sequence[str]) -> str | None:
    """The choice that the answer begins with, unless it goes on to name another."""
    text = answer.reply.answer
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(json.loads(text)["answer"])
    text, words = _folded(text).lstrip("*\"'`"), list(map(_folded, choices))
    if (number := _named(text, words)) is None:
        return None
    rest, others = text.removeprefix(words[number]), set(words) - {words[number]}
    return None if any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", rest) for word in others) else choices[number]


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

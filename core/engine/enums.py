"""Choosing a schema's booleans and enums by the words that a model would use for them.

A grammar allows only `true`, where a model wants to say "Yes". Masking would then compare two tokens that it finds
unlikely. Here each value has several spellings, and their probabilities are added. Nothing here needs torch.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

JsonPath = tuple[str | None, ...]
"""Names of fields, with None for an array's items."""
Scores = NDArray[np.float32]

_SYNONYMS = {"true": "yes", "false": "no", "null": "none"}
_VALUE_START = re.compile(r'(?:^|[:,\[])( ?"?)\Z')
_PIECES = re.compile(r'"(?:[^"\\]|\\.)*("?)|[{}\[\]:,]', re.DOTALL)


@dataclass(frozen=True)
class Spelling:
    tokens: tuple[int, ...]
    """The tokens fed to the model. The last is a terminator, which stands for any token that ends the word."""
    text: str
    """The text written to the answer's JSON."""
    is_quoted: bool


@dataclass(frozen=True)
class ValueStart:
    path: JsonPath
    lead: str
    """The space that comes before the value."""
    written: str
    """The part of `lead`, and of an opening quote, that is already written."""


def value_start(text: str) -> ValueStart | None:
    """Where the next value starts, if the unfinished JSON ends just before one. Otherwise None."""
    if not (end := _VALUE_START.search(text)):
        return None
    head, wants_name = text[: end.start(1)], False
    path: list[str | None] = []
    for piece in _PIECES.finditer(head):
        if piece[1] == "":  # within a string
            return None
        if piece[0] in "{[":
            path.append("" if piece[0] == "{" else None)
        elif piece[0] in "}]":
            path.pop()
        elif piece[1] and wants_name:
            path[-1] = json.loads(piece[0])
        wants_name = piece[0] in "{," and path[-1] is not None
    return None if wants_name else ValueStart(tuple(path), " " if head.endswith((":", ",")) else "", end[1])


def literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def spellings(values: Sequence[Any], start: ValueStart, tokenize: Callable[[str], list[int]]) -> list[Spelling]:
    """Each way to write the values. At an answer's start quotes are optional; within JSON, strings are quoted."""
    meanings = {start.lead + literal(value).removesuffix('"'): value for value in values}
    for value in values:
        within_json = [f'{start.lead}"', *([] if isinstance(value, str) else [start.lead])]
        leads = within_json if start.path else ["", " ", '"']
        for form in (lead + word for lead in leads for word in _words(value)):
            meanings.setdefault(form, value)
    result = []
    for form, value in meanings.items():
        if form.startswith(start.written) and (text := start.lead + literal(value)).startswith(start.written):
            is_quoted, skipped = form.lstrip().startswith('"'), len(start.written)
            tokens = *tokenize(form[skipped:]), tokenize('"' if is_quoted else " ")[-1]
            result.append(Spelling(tokens, text[skipped:], is_quoted))
    return result


def _words(value: Any) -> list[str]:
    text = literal(value).removeprefix('"').removesuffix('"')
    plain = [text, text.replace("_", " ")] if isinstance(value, str) else [text, _SYNONYMS.get(text, text)]
    return [form for word in plain if word for form in cases(word)]


def cases(words: str) -> list[str]:
    return [words, words.lower(), words.capitalize(), words.title()]


def branch_scores(live: Iterable[Spelling], depth: int, scores: Scores) -> Scores:
    """Scores for one step down the spellings' trie. Tokens that lead to the same values merge into the likeliest."""
    leads_to, ending = defaultdict(set), set()
    for spelling in live:
        leads_to[token := spelling.tokens[depth]].add(spelling.text)
        ending |= {token} if depth == len(spelling.tokens) - 1 else set()
    logs = scores - np.logaddexp.reduce(scores)
    going_on = np.exp(logs[list(set(leads_to) - ending)]).sum()
    logs[list(ending)] = np.log(max(1 - going_on, 1e-9) / max(1, len(ending)))
    branches = defaultdict(list)
    for token, texts in leads_to.items():
        branches[frozenset(texts)].append(token)
    result = np.full_like(scores, -np.inf)
    for tokens in branches.values():
        result[tokens[logs[tokens].argmax()]] = np.logaddexp.reduce(logs[tokens])
    return result

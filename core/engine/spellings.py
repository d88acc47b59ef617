"""The ways in which a model may spell a choice: one of `--choices`, or a schema's boolean or enum.

A grammar allows only `true`, where a model wants to say "Yes". Masking would then compare two tokens that it finds
unlikely. So each value has several spellings, and their probabilities are added. Nothing here needs torch.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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

Tokens = tuple[int, ...]
Edges = Mapping[Tokens, Sequence[float]]
"""For each branch of a trie, the log-probabilities of the tokens that follow it."""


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


def natural_forms(choice: str) -> list[str]:
    """The choice as typed, then in other letter cases and with spaces for underscores."""
    spaced = choice.replace("_", " ").strip() or choice
    return list(dict.fromkeys([*cases(choice), *cases(spaced), *([] if " " in spaced else [choice.upper()])]))


class SpellingTrie:
    def __init__(self, choices: Sequence[str], tokenize: Callable[[str], list[int]]) -> None:
        self._count = len(choices)
        self._owners: dict[Tokens, int] = {}
        typed = [(number, choice) for number, choice in enumerate(choices)]
        for number, form in [*typed, *((number, form) for number, choice in typed for form in natural_forms(choice))]:
            for tokens in filter(None, (tokenize(form), tokenize(f" {form}"))):
                self._owners.setdefault(tuple(tokens), number)
        following = defaultdict(set)
        for spelling in self._owners:
            for depth, token in enumerate(spelling):
                following[spelling[:depth]].add(token)
        self.branches: dict[Tokens, list[int]] = {branch: sorted(following[branch]) for branch in sorted(following)}
        """Each prefix of a spelling, in depth-first order from the empty one, with the tokens that may follow it."""

    def logprobs(self, edges: Edges) -> NDArray[np.float64]:
        """The log-probability that the answer begins with each choice. "red car" does not also count for "red"."""
        reached = {(): 0.0} | dict.fromkeys(self._owners, 0.0)
        for branch, tokens in self.branches.items():
            reached |= {(*branch, t): reached[branch] + edge for t, edge in zip(tokens, edges[branch], strict=True)}
        left = dict.fromkeys(self._owners, 1.0)
        for spelling in self._owners:
            prefixes = (spelling[:depth] for depth in reversed(range(len(spelling))))
            if (shorter := next((prefix for prefix in prefixes if prefix in left), None)) and reached[
                shorter
            ] > -np.inf:
                left[shorter] -= np.exp(reached[spelling] - reached[shorter])
        totals = np.full(self._count, -np.inf)
        for spelling, number in self._owners.items():
            if not left[spelling] <= 0:  # NaN is kept, for the caller to see
                totals[number] = np.logaddexp(totals[number], reached[spelling] + np.log(left[spelling]))
        return totals

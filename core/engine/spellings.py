"""The ways in which a model may write each of `--choices`, as a trie of tokens. Nothing here needs torch."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mmtool.core.engine.enums import cases

Tokens = tuple[int, ...]
Edges = Mapping[Tokens, Sequence[float]]
"""For each branch of a trie, the log-probabilities of the tokens that follow it."""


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

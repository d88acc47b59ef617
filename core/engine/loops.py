"""Finding that an answer has begun to repeat itself."""

from collections.abc import Sequence

MIN_REPEATED = 16
"""Tokens. Ordinary prose repeats shorter phrases."""


class LoopDetector:
    """A loop is a cycle of tokens that has gone round in full again, for at least `MIN_REPEATED` tokens."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        """Where each n-gram last ended."""

    def has_looped(self, tokens: Sequence[int]) -> bool:
        """Call it after each new token."""
        gram = tuple(tokens[-MIN_REPEATED:])
        period = len(tokens) - self._ends.get(gram, len(tokens))
        self._ends[gram] = len(tokens)
        return period > 0 and (period <= MIN_REPEATED or tokens[-period:] == tokens[-2 * period : -period])

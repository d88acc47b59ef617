"""Keeping generation inside a grammar, with llguidance."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from mmtool.core.engine.spellings import (
    JsonPath,
    Scores,
    Spelling,
    ValueStart,
    branch_scores,
    spellings,
    value_start,
)
from mmtool.core.errors import MmtoolError, describe

_MARKER_TOKENS = 16
"""The most tokens that a reasoning marker can take, even at one byte a token."""


class Constraint:
    vocabulary: LLTokenizer

    def __init__(
        self,
        grammar: str,
        choices: Mapping[JsonPath, Sequence[Any]],
        tokenizer: Any,
        stop_tokens: frozenset[int],
        detokenize: Callable[[Sequence[int]], str],
    ) -> None:
        if tokenizer is None:
            raise MmtoolError("--schema needs a model with a transformers tokenizer, and this one has none.")
        self.choices, self.detokenize = choices, detokenize
        self._grammar = grammar
        self._tokenizer = tokenizer
        # A stop token that is ordinary text may be needed inside the answer.
        self._stop_tokens = sorted(stop_tokens & set(tokenizer.added_tokens_decoder)) or None
        self._start: LLMatcher | None = None
        self.spellings = cache(self._spellings)

    def guide(self, logits_width: int, awaited_marker: str) -> "Guide":
        """A new `Guide` at the start of the grammar. `logits_width` is known only once the model has run."""
        if self._start is None:
            from llguidance.hf import from_tokenizer

            try:
                self.vocabulary = from_tokenizer(
                    self._tokenizer, max(logits_width, len(self._tokenizer)), self._stop_tokens
                )
            except ValueError as error:
                raise MmtoolError(f"--schema cannot use this model's tokenizer: {describe(error)}") from error
            self._start = LLMatcher(self.vocabulary, self._grammar, log_level=0)
        return Guide(self, self._start.deep_copy(), awaited_marker)

    def _spellings(self, path: JsonPath, start: ValueStart, with_null: bool) -> list[Spelling]:
        values = [value for value in self.choices[path] if value is not None] + [None] * with_null
        return spellings(values, start, self.vocabulary.tokenize_str)


class Guide:
    """One sequence's state in the grammar.

    Its JSON differs from the model's tokens where a value was chosen by another spelling, such as "Yes" for `true`.
    """

    def __init__(self, constraint: Constraint, matcher: LLMatcher, awaited_marker: str) -> None:
        self._constraint, self._matcher = constraint, matcher
        self.awaited_marker = awaited_marker
        """The marker that closes the reasoning. The grammar does not apply until the model has written it."""
        self.thought: list[int] = []
        self._json: list[int] = []
        self._live: list[Spelling] = []
        """The spellings that match the `_depth` tokens generated since the current value began."""
        self._depth = 0
        self._owed: list[int] = []
        """The rest of the chosen spelling, which the model has yet to be fed."""
        self._said: str | None = None
        """The value that the model's first token stood for, if the schema has only one choice to make."""
        self._is_whole = self._is_free = False

    @property
    def text(self) -> str:
        """The exact text that the grammar checked. The tokenizer's decoding could alter it by its clean-up."""
        return self._constraint.vocabulary.decode_str(self._json)

    @property
    def error(self) -> str | None:
        return self._matcher.get_error().splitlines()[0] if self._matcher.is_error() else None

    @property
    def is_finished(self) -> bool:
        return self._is_whole or self._matcher.is_stopped()

    @property
    def may_stop(self) -> bool:
        return bool(self.awaited_marker) or (not self._live and not self._owed and self._matcher.is_accepting())

    def forbidden(self, logits_width: int) -> NDArray[np.bool_]:
        if self.awaited_marker or self._live or self._owed:
            return np.zeros(logits_width, np.bool_)
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(~packed, count=logits_width, bitorder="little").view(np.bool_)

    def steered(self, fetch: Callable[[], Scores]) -> Scores | None:
        """Scores that replace the model's where a mask is not enough, or None. `fetch` waits for the device."""
        if self.awaited_marker:
            return None
        if self._owed:
            return _only(self._owed[0], fetch())
        if not self._json and not self._live:
            token = int((scores := fetch()).argmax())
            is_blank = not self._constraint.vocabulary.decode_str([token]).strip(" \n")
            if is_blank and self.thought and not self._is_free:  # the blank line after the reasoning
                self._is_free, self._owed = True, [token]
                return _only(token, scores)
            self._said = self._value_of(token)
        if not self._live and self._constraint.choices:
            self._live = [] if self.text.endswith("[") and self._ends_array(fetch()) else self._beginning()
        return branch_scores(self._live, self._depth, fetch()) if self._live else None

    def add(self, token: int) -> None:
        if self.awaited_marker:
            self.thought.append(token)
            if self.awaited_marker in self._constraint.detokenize(self.thought[-_MARKER_TOKENS:]):
                self.awaited_marker = ""
        elif self._owed:
            self._owed.pop(0)
        elif self._live:
            self._narrow(token)
        else:
            self._write([token])

    def _beginning(self) -> list[Spelling]:
        """The spellings of the next value, if that value is an enum or a boolean."""
        start = value_start(self.text)
        if start is None or start.path not in self._constraint.choices:
            return []
        with_null = self._allows(f"{start.lead}null".removeprefix(start.written)) and '"' not in start.written
        live = self._constraint.spellings(start.path, start, with_null)
        allowed = set(filter(self._allows, {spelling.text for spelling in live}))
        said = {text for text in allowed if (start.written + text).lstrip() == self._said}
        return [spelling for spelling in live if spelling.text in (said or allowed)]

    def _ends_array(self, scores: Scores) -> bool:
        best = np.where(self.forbidden(len(scores)), -np.inf, scores).argmax()
        return self._constraint.vocabulary.decode_str([int(best)]).startswith("]")

    def _value_of(self, token: int) -> str | None:
        paths = list(self._constraint.choices)
        if len(paths) != 1 or not paths[0] or None in paths[0]:
            return None
        spoken = self._constraint.spellings(paths[0], ValueStart((), "", ""), False)
        meant = {spelling.text for spelling in spoken if spelling.tokens[0] == token and not spelling.is_quoted}
        return meant.pop() if len(meant) == 1 else None

    def _narrow(self, token: int) -> None:
        live, self._depth = (
            [spelling for spelling in self._live if spelling.tokens[self._depth] == token],
            self._depth + 1,
        )
        ended = [spelling for spelling in live if len(spelling.tokens) == self._depth]
        self._live = live
        if ended or len({spelling.text for spelling in live}) == 1:
            chosen = (ended or live)[0]
            self._is_whole = not self._json
            self._write(self._constraint.vocabulary.tokenize_str(chosen.text))
            self._owed = list(chosen.tokens[self._depth : None if chosen.is_quoted else -1])
            self._live, self._depth = [], 0

    def _allows(self, text: str) -> bool:
        tokens = self._constraint.vocabulary.tokenize_str(text)
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def _write(self, tokens: list[int]) -> None:
        self._json += tokens
        self._matcher.consume_tokens(tokens)


def _only(token: int, like: Scores) -> Scores:
    scores = np.full_like(like, -np.inf)
    scores[token] = 0
    return scores

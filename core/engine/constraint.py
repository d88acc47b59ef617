"""Keeping generation inside a grammar, with llguidance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from mmtool.core.errors import MmtoolError, describe


class Constraint:
    def __init__(self, grammar: str, tokenizer: Any, stop_tokens: frozenset[int]) -> None:
        if tokenizer is None:
            raise MmtoolError("--schema needs a model with a transformers tokenizer, and this one has none.")
        self._grammar = grammar
        self._tokenizer = tokenizer
        # A stop token that is ordinary text may be needed inside the answer.
        self._stop_tokens = sorted(stop_tokens & set(tokenizer.added_tokens_decoder)) or None
        self._start: LLMatcher | None = None

    def matcher(self, logits_width: int) -> LLMatcher:
        """One at the start of the grammar. The width is known only from the first logits."""
        if self._start is None:
            from llguidance.hf import from_tokenizer

            try:
                self._vocabulary = from_tokenizer(
                    self._tokenizer, max(logits_width, len(self._tokenizer)), self._stop_tokens
                )
            except ValueError as error:
                raise MmtoolError(f"--schema cannot use this model's tokenizer: {describe(error)}") from error
            self._start = LLMatcher(self._vocabulary, self._grammar, log_level=0)
        return self._start.deep_copy()

    def forbidden(self, matchers: Sequence[LLMatcher], logits_width: int) -> Tensor:
        """(matchers, logits_width), on the host."""
        packed = np.stack([np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in matchers])
        return torch.from_numpy(np.unpackbits(~packed, axis=1, count=logits_width, bitorder="little").view(np.bool_))

    def text(self, tokens: Sequence[int]) -> str:
        """The very bytes that the grammar checked, which a tokenizer's own clean-up could alter."""
        return self._vocabulary.decode_str(list(tokens))

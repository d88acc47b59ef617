"""The engine's inputs: requests, and the sequences that answer them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mmtool.core.registry.inputs import Prompt, Visual

_LOOP_CHECK_TOKENS = 16


@dataclass(eq=False)
class Sequence:
    """One prompt, and its answer so far."""

    prompt: Prompt
    max_tokens: int
    seed: int = 0
    is_looping: Callable[[list[int]], bool] | None = None
    """If set, an answer that repeats itself is ended."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability, before any penalty, grammar or temperature."""
    finish: str | None = None
    error: str | None = None
    generator: Any = None
    """The sequence's random number generator, if it is sampled."""
    guide: Any = None
    """The sequence's state in the schema's grammar, if there is a schema."""

    @property
    def max_length(self) -> int:
        return len(self.prompt.ids) + self.max_tokens

    @property
    def is_finished(self) -> bool:
        return self.finish is not None or self.error is not None

    def add(self, token: int, logprob: float = 0.0) -> None:
        self.logprobs.append(logprob)
        self.tokens.append(token)
        if self.guide:
            self.guide.add(token)
        if self.guide and self.guide.error:
            self.error = f"the schema could not be followed: {self.guide.error}"
        elif self.guide and self.guide.is_finished:
            self.finish = "stop"
        elif self.is_looping and len(self.tokens) % _LOOP_CHECK_TOKENS == 0 and self.is_looping(self.tokens):
            self.finish = "loop"
        elif len(self.tokens) >= self.max_tokens:
            self.finish = "length"

    def restart(self) -> None:
        self.tokens, self.finish, self.error, self.generator, self.guide = [], None, None, None, None
        self.logprobs = []


@dataclass(frozen=True)
class BatchLimits:
    """How many requests of one size are batched together in each phase."""

    decode: int
    prefill: int = 1
    encode: int = 1
    steps: int = 1
    """Decoding steps between one admitted group and the next."""


@dataclass(eq=False)
class Request:
    """One item's images, and a sequence for each prompt about them."""

    visual: Visual
    sequences: list[Sequence]
    limits: BatchLimits
    is_encoded: bool = False

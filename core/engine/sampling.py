"""Answers as they grow, and the choice of each next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmtool.core.engine.constraint import Constraint
from mmtool.core.registry.caption_family import Prompt

_LIKELY_TOKENS = 512


@dataclass(eq=False)
class Answer:
    prompt: Prompt
    limit: int
    """The most tokens that it may have."""
    seed: int = 0
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    error: str | None = None
    generator: torch.Generator | None = None
    matcher: Any = None
    """Where it stands in the schema, if there is one."""

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if self.matcher and not self.matcher.consume_token(token):
            self.error = f"the schema could not be followed: {self.matcher.get_error().splitlines()[0]}"
        elif self.matcher and self.matcher.is_stopped():
            self.finish = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish = "length"

    def restart(self) -> None:
        self.tokens, self.finish, self.error, self.generator, self.matcher = [], None, None, None, None

    @property
    def ended(self) -> bool:
        return self.finish is not None or self.error is not None


@dataclass(frozen=True)
class Sampler:
    """Nothing here lets a row depend on the other rows of its batch."""

    stop_tokens: frozenset[int]
    temperature: float = 0.0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    constraint: Constraint | None = None

    def extend(self, answers: Sequence[Answer], logits: Tensor) -> None:
        """Give each answer one more token, or end it. `logits` is (answers, vocabulary)."""
        scores = logits.float()
        if self.repetition_penalty != 1:
            scores = self._penalised(scores, answers)
        if self.constraint:
            for answer in answers:
                answer.matcher = answer.matcher or self.constraint.matcher(scores.shape[1])
            scores = self.constraint.masked(scores, [answer.matcher for answer in answers])
        if self.temperature:
            scores = self._with_noise(scores, answers)
        best, tokens = scores.max(dim=-1)
        # One transfer from the device for the whole batch.
        for answer, token in zip(answers, tokens.masked_fill(~best.isfinite(), -1).tolist(), strict=True):
            if token < 0:
                answer.error = "the model's output is not finite; try --precision float32"
            elif token in self.stop_tokens and (not answer.matcher or answer.matcher.is_accepting()):
                answer.finish = "stop"
            else:
                answer.add(token)

    def _penalised(self, scores: Tensor, answers: Sequence[Answer]) -> Tensor:
        """As in transformers, the prompt's tokens count as repeats too."""
        vocabulary = scores.shape[1]
        used = [
            row * vocabulary + token
            for row, answer in enumerate(answers)
            for token in {*answer.prompt.ids, *answer.tokens}
            if token < vocabulary
        ]
        index = torch.tensor(used, dtype=torch.long).to(scores.device)
        old = scores.take(index)
        return scores.put(index, torch.where(old < 0, old * self.repetition_penalty, old / self.repetition_penalty))

    def _with_noise(self, scores: Tensor, answers: Sequence[Answer]) -> Tensor:
        """With Gumbel noise the largest score is a fair sample, and rounding changes it only at a near-tie."""
        scores = (scores - scores.amax(dim=-1, keepdim=True)) / max(self.temperature, 1e-6)
        if self.top_p < 1:
            scores = scores.masked_fill(scores < self._nucleus_floor(scores), -math.inf)
        noise = torch.empty_like(scores)
        for row, answer in zip(noise, answers, strict=True):
            answer.generator = answer.generator or torch.Generator(scores.device).manual_seed(answer.seed)
            row.exponential_(generator=answer.generator)
        return scores - noise.clamp_(min=1e-30).log_()

    def _nucleus_floor(self, scores: Tensor) -> Tensor:
        """The lowest score among the fewest tokens whose probabilities add up to `top_p`."""
        total = scores.logsumexp(dim=-1, keepdim=True)
        for count in (min(_LIKELY_TOKENS, scores.shape[1]), scores.shape[1]):  # a full sort is seldom needed
            top = scores.topk(count).values
            short = ((top - total).exp().cumsum(dim=-1) < self.top_p).sum(dim=-1, keepdim=True)
            if bool((short < count).all()):
                break
        return top.gather(1, short.clamp(max=count - 1))

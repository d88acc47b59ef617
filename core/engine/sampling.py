"""Choosing each next token: repetition penalty, grammar, temperature and top-p."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mmtool.core.engine.constraint import Constraint
from mmtool.core.engine.sequence import Sequence

_LIKELY_TOKENS = 512


@dataclass(frozen=True)
class Sampler:
    """Nothing here lets a row depend on the other rows of its batch."""

    stop_tokens: frozenset[int]
    temperature: float = 0.0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    constraint: Constraint | None = None

    def extend(self, sequences: list[Sequence], logits: Tensor) -> None:
        """Give each sequence one more token, or end it. `logits` is (sequences, vocabulary)."""
        scores = logits.float()
        if self.repetition_penalty != 1:
            scores = self._penalised(scores, sequences)
        if self.constraint:
            for sequence in sequences:
                sequence.matcher = sequence.matcher or self.constraint.matcher(scores.shape[1])
            scores = self.constraint.masked(scores, [sequence.matcher for sequence in sequences])
        if self.temperature:
            scores = self._with_noise(scores, sequences)
        best, tokens = scores.max(dim=-1)
        # One transfer from the device for the whole batch.
        for sequence, token in zip(sequences, tokens.masked_fill(~best.isfinite(), -1).tolist(), strict=True):
            if token < 0:
                sequence.error = "the model's output is not finite; try --precision float32"
            elif token in self.stop_tokens and (not sequence.matcher or sequence.matcher.is_accepting()):
                sequence.finish = "stop"
            else:
                sequence.add(token)

    def _penalised(self, scores: Tensor, sequences: list[Sequence]) -> Tensor:
        """As in transformers, the prompt's tokens count as repeats too."""
        vocabulary = scores.shape[1]
        used = [
            row * vocabulary + token
            for row, sequence in enumerate(sequences)
            for token in {*sequence.prompt.ids, *sequence.tokens}
            if token < vocabulary
        ]
        index = torch.tensor(used, dtype=torch.long).to(scores.device)
        old = scores.take(index)
        return scores.put(index, torch.where(old < 0, old * self.repetition_penalty, old / self.repetition_penalty))

    def _with_noise(self, scores: Tensor, sequences: list[Sequence]) -> Tensor:
        """The Gumbel-max trick: the best noisy score is a fair sample, which rounding changes only at a near-tie."""
        scores = (scores - scores.amax(dim=-1, keepdim=True)) / max(self.temperature, 1e-6)
        if self.top_p < 1:
            scores = scores.masked_fill(scores < self._nucleus_floor(scores), -math.inf)
        noise = torch.empty_like(scores)
        for row, sequence in zip(noise, sequences, strict=True):
            sequence.generator = sequence.generator or torch.Generator(scores.device).manual_seed(sequence.seed)
            row.exponential_(generator=sequence.generator)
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

"""Choosing each next token: repetition penalty, grammar, temperature and top-p."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from mmtool.core.compute.backends.base import Backend
from mmtool.core.engine.constraint import Constraint
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.engine.sequence import Sequence

_LIKELY_TOKENS = 512


@dataclass(frozen=True)
class Sampler:
    """Chooses next tokens. A row's result never depends on the other rows of its batch."""

    stop_tokens: frozenset[int]
    options: GenerationOptions = field(default_factory=GenerationOptions)
    repetition_penalty: float = 1.0
    """The option's, or else the model's."""
    constraint: Constraint | None = None
    backend: Backend | None = None
    """If None, noise is drawn row by row on any device."""
    banned_after: Callable[[list[int]], Iterable[int]] = lambda _: ()
    """The tokens that may not follow an answer so far."""

    def extend(self, sequences: list[Sequence], logits: Tensor) -> None:
        """Give each sequence one more token, or end it. `logits` is (sequences, vocabulary)."""
        scores = raw = logits.float()
        if self.repetition_penalty != 1:
            scores = self._penalised(scores, sequences)
        if self.constraint:
            scores = self._constrained(scores, sequences, self.constraint)
        elif banned := [(row, token) for row, own in enumerate(sequences) for token in self.banned_after(own.tokens)]:
            scores = scores.clone()
            scores[self._sent(torch.tensor(banned), scores).unbind(1)] = -math.inf
        if self.options.temperature:
            scores = self._with_noise(scores, sequences)
        best, tokens = scores.max(dim=-1)
        logprobs = raw.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]
        # One transfer from the device for the whole batch. float32 holds any token id exactly.
        chosen = torch.stack([tokens.masked_fill(~best.isfinite(), -1).float(), logprobs], dim=1).tolist()
        for sequence, (token, logprob) in zip(sequences, chosen, strict=True):
            if token < 0:
                sequence.error = "the model's output is not finite; try --precision float32"
            elif int(token) in self.stop_tokens and (not sequence.guide or sequence.guide.may_stop):
                sequence.finish = "stop"
            else:
                sequence.add(int(token), logprob)

    def _constrained(self, scores: Tensor, sequences: list[Sequence], constraint: Constraint) -> Tensor:
        width, on_host, steered = scores.shape[1], cache(lambda: scores.cpu().numpy()), {}
        for row, sequence in enumerate(sequences):
            sequence.guide = sequence.guide or constraint.guide(width, sequence.prompt.awaited_marker)
            if (row_scores := sequence.guide.steered(partial(lambda row: on_host()[row], row))) is not None:
                steered[row] = row_scores
        forbidden = np.stack([sequence.guide.forbidden(width) for sequence in sequences])
        masked = scores.masked_fill(self._sent(torch.from_numpy(forbidden), scores), -math.inf)
        if steered:
            rows, values = torch.tensor(list(steered)), torch.from_numpy(np.stack(list(steered.values())))
            masked[self._sent(rows, scores)] = self._sent(values, scores)
        return masked

    def _penalised(self, scores: Tensor, sequences: list[Sequence]) -> Tensor:
        """As in transformers, the prompt's tokens count as repeats too."""
        vocabulary = scores.shape[1]
        used = [
            row * vocabulary + token
            for row, sequence in enumerate(sequences)
            for token in {*sequence.prompt.ids, *sequence.tokens}
            if token < vocabulary
        ]
        index, flat = self._sent(torch.tensor(used, dtype=torch.long), scores), scores.flatten()
        old = flat.gather(0, index)
        new = torch.where(old < 0, old * self.repetition_penalty, old / self.repetition_penalty)
        return flat.scatter(0, index, new).view_as(scores)

    def _with_noise(self, scores: Tensor, sequences: list[Sequence]) -> Tensor:
        """The Gumbel-max trick: the best noisy score is a fair sample, which rounding changes only at a near-tie."""
        scores = (scores - scores.amax(dim=-1, keepdim=True)) / max(self.options.temperature, 1e-6)
        if self.options.top_p < 1:
            scores = scores.masked_fill(scores < self._nucleus_floor(scores), -math.inf)
        return scores - self._exponential_noise(scores, sequences).clamp_(min=1e-30).log_()

    def _exponential_noise(self, scores: Tensor, sequences: list[Sequence]) -> Tensor:
        if self._is_launch_bound:
            keys = b"".join(noise_key(sequence.seed, len(sequence.tokens)) for sequence in sequences)
            sent = self._sent(torch.frombuffer(bytearray(keys), dtype=torch.int32), scores)
            return counter_based_noise(sent.view(-1, 2), scores.shape[1])
        noise = torch.empty_like(scores)
        for row, sequence in zip(noise, sequences, strict=True):
            sequence.generator = sequence.generator or torch.Generator(scores.device).manual_seed(sequence.seed)
            row.exponential_(generator=sequence.generator)
        return noise

    def _nucleus_floor(self, scores: Tensor) -> Tensor:
        """The lowest score among the fewest tokens whose probabilities add up to `top_p`."""
        total, vocabulary = scores.logsumexp(dim=-1, keepdim=True), scores.shape[1]
        # A full sort is seldom needed, but finding that out means waiting for the device.
        for count in [vocabulary] if self._is_launch_bound else [min(_LIKELY_TOKENS, vocabulary), vocabulary]:
            top = scores.topk(count).values
            short = ((top - total).exp().cumsum(dim=-1) < self.options.top_p).sum(dim=-1, keepdim=True)
            if count == vocabulary or bool((short < count).all()):
                break
        return top.gather(1, short.clamp(max=count - 1))

    @property
    def _is_launch_bound(self) -> bool:
        return self.backend is not None and self.backend.is_launch_bound

    def _sent(self, tensor: Tensor, scores: Tensor) -> Tensor:
        return self.backend.send(tensor) if self.backend else tensor.to(scores.device)


def noise_key(seed: int, step: int) -> bytes:
    """Two int32 words."""
    return hashlib.blake2b(f"{seed} {step}".encode(), digest_size=8).digest()


def counter_based_noise(keys: Tensor, count: int) -> Tensor:
    """(rows, 2) int32 keys -> (rows, count) exponential draws. torch's generators would need a call for each row."""
    counters = torch.arange(count, dtype=torch.int32, device=keys.device)
    bits = _mix_(_mix_(counters ^ keys[:, :1]).add_(keys[:, 1:]))
    # The smallest draws decide a sample, and `log1p` keeps all 31 bits for them.
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_()


def _mix_(words: Tensor) -> Tensor:
    """MurmurHash3's finalizer, in place. torch's int32 is signed, so each shift is masked."""
    for shift, factor in (16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32), (16, 1):
        words.bitwise_xor_((words >> shift).bitwise_and_((1 << 32 - shift) - 1)).mul_(factor)
    return words

import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopPLogitsWarper

from mmtool.core import Prompt, Visual
from mmtool.core.compute.backends.cpu import CpuBackend
from mmtool.core.engine.options import GenerationOptions
from mmtool.core.engine.sampling import Sampler, counter_based_noise, noise_key
from mmtool.core.engine.sequence import Sequence
from mmtool.core.tasks.caption.results import whole_sentences


def draw(sampler, logits, count):
    answers = [Sequence(Prompt([], Visual()), 1, seed) for seed in range(count)]
    sampler.extend(answers, logits.expand(count, -1))
    return answers


@pytest.mark.parametrize("is_launch_bound", [False, True])
def test_samples_follow_the_tempered_distribution(is_launch_bound):
    logits, backend = torch.tensor([[0.0, 1.0, 2.0, -1.0]]), CpuBackend(torch.device("cpu"))
    backend.is_launch_bound = is_launch_bound
    sampler = Sampler(frozenset(), GenerationOptions(temperature=2), backend=backend)
    found = Counter(answer.tokens[0] for answer in draw(sampler, logits, 4000))
    assert [found[token] / 4000 for token in range(4)] == pytest.approx((logits[0] / 2).softmax(0).tolist(), abs=0.025)


def test_counter_based_noise_is_exponential_and_uncorrelated():
    keys = bytearray(b"".join(noise_key(seed, step) for seed in range(4) for step in range(4)))
    noise = counter_based_noise(torch.frombuffer(keys, dtype=torch.int32).view(-1, 2), 50_000)
    for level in (1e-3, 0.1, 1, 5):
        assert float((noise < level).float().mean()) == pytest.approx(
            -math.expm1(-level), rel=0.1 * (level < 0.1) + 0.02
        )
    neighbours = torch.cat([noise[:, 1:], noise[:, :-1]])
    assert (torch.corrcoef(neighbours) - torch.eye(32)).abs().max() < 0.025


@given(st.integers(0, 1000), st.floats(0.05, 0.99), st.sampled_from([20, 2000]))
def test_top_p_keeps_what_transformers_keeps(seed, top_p, vocabulary):
    logits = torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    kept = logits >= Sampler(frozenset(), GenerationOptions(temperature=1, top_p=top_p))._nucleus_floor(logits)
    assert kept.equal(TopPLogitsWarper(top_p)(None, logits).isfinite())


def test_logits_that_overflowed_are_an_error_and_not_a_caption():
    (answer,) = draw(Sampler(frozenset()), torch.tensor([[0.0, float("nan")]]), 1)
    assert "not finite" in answer.error


@pytest.mark.parametrize(
    ("text", "trimmed"),
    [
        ("A cat. It sits on a", "A cat."),
        ('A sign says "Stop!" and the', 'A sign says "Stop!"'),
        ("A road. It is 3.5 m wide, near St. Paul", "A road."),
        ("Things:\n1. A cup.\n2. A", "Things:\n1. A cup."),
        ("一只猫。它坐在", "一只猫。"),
        ("No full sentence", "No full sentence"),
    ],
)
def test_whole_sentences(text, trimmed):
    assert whole_sentences(text) == trimmed

"""The batching rules, on plain lists."""

import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from mmtool.core.engine.scheduler import Phase, Scheduler
from mmtool.core.engine.sequence import BatchLimits, Request, Sequence
from mmtool.core.registry.inputs import Prompt, Visual


def request(length=5, answers=(3,), decode=8, prefill=2, encode=1, steps=1):
    visual = Visual()
    sequences = [Sequence(Prompt([0] * length, visual), tokens) for tokens in answers]
    return Request(visual, sequences, BatchLimits(decode, min(prefill, decode), min(encode, prefill, decode), steps))


def simulate(requests, continuous=True, fails=lambda batch: False):
    """Returns the batches that ran, and the requests in the order in which they finished."""
    scheduler, pending, batches, finished = Scheduler(continuous=continuous), list(requests), [], []
    while pending or not scheduler.is_idle:
        while pending and scheduler.has_room:
            scheduler.add(pending.pop(0))
        if fails(batch := scheduler.schedule()):
            finished += scheduler.preempt(batch, "too large")
            continue
        assert batch.sequences or batch.requests
        for sequence in batch.sequences:
            assert not sequence.is_finished
            assert bool(sequence.tokens) == (batch.phase == Phase.DECODE)
            for _ in range(sequence.max_tokens if batch.phase == Phase.GENERATE else 1):
                sequence.add(1)
        batches.append(batch)
        finished += scheduler.record(batch)
    return batches, finished


small = st.integers(1, 6)
requests = st.lists(
    st.builds(request, small, st.lists(small, min_size=1, max_size=3), small, small, small, small), max_size=15
)


@settings(max_examples=200)
@given(requests, st.booleans())
def test_each_request_is_encoded_once_and_finishes_once_within_its_limits(requests, continuous):
    batches, finished = simulate(requests, continuous)
    owners, encoded = {sequence: own for own in requests for sequence in own.sequences}, []
    for batch in batches:
        encoded += batch.requests
        assert all(len(batch.sequences) <= owners[sequence].limits.decode for sequence in batch.sequences)
        assert all(owners[sequence] in encoded for sequence in batch.sequences)
        if batch.phase == Phase.PREFILL:
            assert len({len(sequence.prompt.ids) for sequence in batch.sequences}) == 1
            assert len(batch.sequences) <= batch.slots
    assert sorted(map(id, finished)) == sorted(map(id, encoded)) == sorted(map(id, requests))
    assert all(len(sequence.tokens) == sequence.max_tokens for sequence in owners)


@settings(max_examples=200)
@given(requests, st.booleans(), st.integers(1, 20))
def test_out_of_memory_fails_only_what_does_not_fit_alone(requests, continuous, room):
    def fails(batch):
        sequences = batch.sequences or [own.sequences[0] for own in batch.requests]
        return sum(len(sequence.prompt.ids) for sequence in sequences) > room

    assert sorted(map(id, simulate(requests, continuous, fails)[1])) == sorted(map(id, requests))
    for sequence in (sequence for own in requests for sequence in own.sequences):
        too_large = len(sequence.prompt.ids) > room
        assert (sequence.error, len(sequence.tokens)) == (
            ("too large", 0) if too_large else (None, sequence.max_tokens)
        )


def test_the_batch_grows_again_after_a_large_request():
    def ordinary():
        return [request(answers=[20]) for _ in range(16)]

    large = request(500, decode=1)
    for fails, middle in (
        (lambda _: False, large),
        (lambda b: len(b.sequences) > 1 and any(len(s.prompt.ids) > 5 for s in b.sequences), request(500)),
    ):
        batches, _ = simulate([*ordinary(), middle, *ordinary()], fails=fails)
        last = max(place for place, batch in enumerate(batches) if middle.sequences[0] in batch.sequences)
        assert len(batches[last].sequences) == 1
        assert max(len(batch.sequences) for batch in batches[last:]) == 8


def test_the_vision_workers_are_filled_though_slots_come_free_one_at_a_time():
    batches, _ = simulate([request(answers=[3 + n % 5], decode=4, prefill=4, encode=2) for n in range(20)])
    assert {len(batch.requests) % 2 for batch in batches if batch.phase == Phase.ENCODE} == {0}


def test_with_a_step_for_each_admitted_sequence_short_answers_leave_slots_empty_and_long_ones_fill_them():
    for tokens, largest in (20, 20), (200, 64):
        batches, _ = simulate([request(answers=[tokens], decode=64, prefill=4, steps=4) for _ in range(100)])
        assert max(len(batch.sequences) for batch in batches) == largest


def test_the_scheduler_does_not_import_torch():
    check = "import sys, mmtool.core.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0

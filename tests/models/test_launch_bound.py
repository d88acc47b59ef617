"""What the engine does for a GPU, where calls cost more than arithmetic, run on a CPU that claims the same."""

from collections import Counter

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from mmtool import core
from mmtool.core.compute.backends.base import Backend
from mmtool.core.compute.backends.cpu import CpuBackend
from mmtool.core.compute.backends.gpu import CudaBackend
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.engine.runner import Runner
from mmtool.models.base.tuned import Tuned
from tests.helpers import SAMPLES
from tests.reference import Reference, answer_of

PROMPTS = ["Hi", "What is this?", "Say much more about the picture, please."]
BLOCKING = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}
"""Operators for which the host waits."""


@pytest.fixture(autouse=True)
def _like_a_gpu(monkeypatch):
    monkeypatch.setattr(CpuBackend, "is_launch_bound", True)
    monkeypatch.setattr(CpuBackend, "ops", Backend.ops)


def pictures(count):
    paths = sorted(SAMPLES.iterdir())
    return [Image.open(paths[n % len(paths)]).convert("RGB").resize((60 + 30 * n, 70)) for n in range(count)]


def caption(model, images, **options):
    options = {"prompt": PROMPTS, "max_new_tokens": 20, "detail": "high", "precision": "float32"} | options
    return list(map(answer_of, core.caption(images, None, model=model, **options).rows))


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm"])
def test_padded_prefills_and_steps_equal_generate(name, tiny_model, monkeypatch):
    lengths, prefill = [], Tuned.prefill

    def watched(self, prompts):
        lengths.append({len(prompt.ids) for prompt in prompts})
        return prefill(self, prompts)

    monkeypatch.setattr(Tuned, "prefill", watched)
    reference, images = Reference(tiny_model(name)), pictures(3)
    expected = [reference.answer(reference.inputs([image], text), 20) for image in images for text in PROMPTS]
    assert Counter(caption(tiny_model(name), images, batch_size=7)) == Counter(expected)
    assert max(map(len, lengths)) > 1, "prompts of unequal length should share a prefill"


def test_steps_take_few_shapes(tiny_model, monkeypatch):
    shapes, update = set(), SlotCache.update

    def watched(self, *arguments):
        keys, values = update(self, *arguments)
        shapes.add((len(keys), keys.shape[2]))
        return keys, values

    monkeypatch.setattr(SlotCache, "update", watched)
    caption(tiny_model("llava"), pictures(4), batch_size=12, max_new_tokens=40)
    assert {rows for rows, _ in shapes} <= {1, 2, 3, 4, 6, 8, 12}
    assert 1 <= len({width for _, width in shapes}) <= 3


def test_a_step_never_waits_and_its_calls_do_not_grow_with_its_rows(tiny_model, monkeypatch):
    calls, decode = {}, Runner._decode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            self.counts[operator.overloadpacket.__name__] += 1
            return operator(*arguments, **options or {})

    def counted(self):
        with Counting() as mode:
            mode.counts = calls[len(self._rows)] = Counter()
            decode(self)

    monkeypatch.setattr(Runner, "_decode", counted)
    for size in (2, 6):
        sampling = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2}
        prompts = [f"Question {number}" for number in range(6)]  # of one image, so that all arrive at once
        caption(tiny_model("qwen3_vl"), pictures(1), prompt=prompts, batch_size=size, max_new_tokens=4, **sampling)
    for counts in calls.values():
        counts["slice"] += counts.pop("alias", 0)  # which is what a slice of a whole tensor comes to
    assert calls[2] == calls[6]
    assert not BLOCKING & set(calls[6])


def test_a_sampled_caption_depends_on_the_seed_and_not_on_the_batch(tiny_model):
    def sampled(seed, size):
        return Counter(caption(tiny_model("llava"), pictures(2), temperature=3, seed=seed, batch_size=size))

    assert sampled(1, 1) == sampled(1, 5) != sampled(2, 5)


def test_cudnn_attention_is_switched_off(request):
    request.addfinalizer(lambda: torch.backends.cuda.enable_cudnn_sdp(True))
    CudaBackend(torch.device("cuda"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()

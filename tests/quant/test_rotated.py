"""The rotated scheme, against one written apart from the product, on transformers with a plain cache subclass."""

import json
import shutil
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import linalg, stats
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from mmtool.core.compute.backends import cpu
from mmtool.core.compute.backends.jit.targets import supported_targets
from mmtool.core.engine import quantized_cache
from mmtool.core.table import migrations
from mmtool.quant.cache import CalibratedCache
from mmtool.quant.data import joining
from tests.forcing import forced_logits, loaded_family
from tests.helpers import SAMPLES, SHARED, cli, footer, needs_avx2, needs_shared, rows
from tests.kv import OUT, assert_statistics_of, calibrate, report, write_ids
from tests.reference import Reference

LEVELS = torch.tensor([0.128, 0.388, 0.657, 0.942, 1.256, 1.618, 2.069, 2.733])
LEVELS = torch.cat([-LEVELS, LEVELS])
PHOTO = SAMPLES / "coffee.png"


def rounded(states, mean, scale, form):
    """(rows, heads, positions, size), as the cache gives it back."""
    size = states.shape[-1]
    block = max(n for n in (1, 2, 4, 8, 16, 32, 64) if size % n == 0)
    turn = torch.tensor(linalg.block_diag(*[linalg.hadamard(block)] * (size // block))).float() / block**0.5
    steps = (states - mean) / scale @ turn
    if form == "int8":
        norm = (steps.abs().amax(-1, True) / 127).half().float()
        steps = (steps / norm).round() * norm
    else:
        norm = steps.square().mean(-1, True).sqrt().half().float()
        steps = LEVELS[((steps / norm)[..., None] - LEVELS).abs().argmin(-1)] * norm
    return steps @ turn.T * scale + mean


@contextmanager
def tapped(model, tap, *, prompt_is_exact=False):
    """Yields a cache in which `tap(layer, which, states)` replaces values, and keys before the model's own RoPE."""
    attention = next(own for own in model.get_decoder().modules() if hasattr(own, "o_proj"))
    module, latest = sys.modules[type(attention).__module__], []
    apply = module.apply_rotary_pos_emb

    def remembering(queries, keys, *arguments, **options):
        latest[:] = keys, lambda own: apply(queries, own, *arguments, **options)[1]
        return apply(queries, keys, *arguments, **options)

    class Tapped(DynamicCache):
        def update(self, keys, values, layer, *arguments, **options):
            stored = [latest[1](tap(layer, "k", latest[0])), tap(layer, "v", values).clone()]
            if is_prompt := keys.shape[2] > 1:
                stored[0][:, :, 0], stored[1][:, :, 0] = keys[:, :, 0], values[:, :, 0]
            seen = super().update(*stored, layer, *arguments, **options)
            return (keys, values) if is_prompt and prompt_is_exact else seen

    with torch.no_grad(), patch.object(module, "apply_rotary_pos_emb", remembering):
        yield Tapped(config=model.config)


def independent_kl(model, seen, unseen, form):
    """For each unseen sample, by position."""
    kept = defaultdict(list)
    for ids in seen:
        with tapped(model, lambda *given: kept[given[:2]].append(given[2][0, :, 1:]) or given[2]) as cache:
            model(torch.tensor([ids]), cache=cache)
    joined = {key: torch.cat(parts, dim=1) for key, parts in kept.items()}
    fitted = {key: (own.mean(1, True), own.std(1, correction=0, keepdim=True).sqrt()) for key, own in joined.items()}
    found = []
    for ids in map(torch.tensor, unseen):
        with tapped(model, lambda layer, which, states: rounded(states, *fitted[layer, which], form)) as cache:
            other = model(ids[None], cache=cache).logits[0].log_softmax(-1)
        with torch.no_grad():
            exact = model(ids[None]).logits[0].log_softmax(-1)
        found.append((exact.exp() * (exact - other)).sum(-1).numpy())
    return found


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "qwen3_next", "cohere", "glm4"])
@pytest.mark.slow
def test_the_reports_kl_equals_an_independent_one(tiny_model, name, monkeypatch):
    """The cache keeps RoPE's angles in float16. Given such angles, both sides round every value the same way."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    rotary = type(model.model.rotary_emb)
    forward = rotary.forward
    monkeypatch.setattr(
        rotary, "forward", lambda *given, **named: tuple(t.half().float() for t in forward(*given, **named))
    )
    seen, unseen = write_ids("seen.jsonl", [40, 40, 33]), write_ids("unseen.jsonl", [60, 60, 60, 60], seed=1)
    calibrate(tiny_model(name), "seen.jsonl", "--eval", "unseen.jsonl", "--format", "int4")
    found = report()
    *alone, joined = independent_kl(model, seen, [*unseen, [token for ids in unseen for token in ids]], "int4")
    assert (found["kl"], found["kl_joined"]) == pytest.approx((np.concatenate(alone).mean(), joined.mean()), rel=0.005)
    means = np.mean(alone, axis=1)
    interval = stats.t.interval(0.95, 3, means.mean(), stats.sem(means))
    assert found["kl_interval"] == pytest.approx([max(0, interval[0]), interval[1]], abs=0.02 * found["kl"])
    last = found["kl_by_position"][-1]
    assert (last["start"], last["stop"], last["kl"]) == (128, 240, pytest.approx(joined[128:].mean(), rel=0.01))
    assert found["format_version"] == footer(OUT / "scales.parquet")["format_version"] == 2


@needs_shared
@pytest.mark.slow
def test_smollm_holds_its_targets_and_agrees_with_the_independent_kl():
    name, data = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED / "data/kv"
    seen, unseen = (json.loads((data / f"{own}-ids.json").read_text())["input_ids"] for own in ("calib", "eval"))
    calibrate(
        name,
        data / "calib-ids.json",
        "--samples",
        4,
        "--eval",
        data / "eval-ids.json",
        "--eval-samples",
        2,
        "--format",
        "int4",
    )
    expected = independent_kl(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), seen[:4], unseen[:2], "int4"
    )
    assert report()["kl"] == pytest.approx(np.concatenate(expected).mean(), rel=0.15)
    assert (report()["kl"] <= 0.02, report()["kl_joined"] <= 0.025, report()["bits_per_value"] <= 4.5) == (True,) * 3


@pytest.mark.parametrize(
    ("name", "ropes"),
    [
        ("deepseek_v3", ["none", "halves/halves"]),
        ("gptj", ["unknown", "none"]),
        ("gpt2", ["none", "none"]),
        ("gemma3n_text", ["halves/halves", "none"]),
    ],
)
def test_other_ways_with_positions_hold_past_the_calibration_length(tiny_model, name, ropes):
    write_ids("seen.jsonl", [12] * 20), write_ids("unseen.jsonl", [12] * 16, seed=1)
    result = calibrate(tiny_model(name), "seen.jsonl", "--eval", "unseen.jsonl", "--format", "int8")
    assert [rows(OUT / "scales.parquet")[0][f"{letter}_rope"] for letter in "kv"] == ropes
    assert ("unknown kind" in result.stderr) == (name == "gptj")
    assert 0 < report()["kl_joined"] < 0.002


@pytest.mark.parametrize("name", ["smolvlm_wide", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava_partial_rope"])
@pytest.mark.slow
def test_caption_uses_the_arithmetic_that_was_scored(tiny_model, name):
    calibrate(tiny_model(name), SAMPLES, "--format", "int4", "--no-eval", "--max-new-tokens", 4, "--detail", "high")
    family, tokens = loaded_family(tiny_model(name), "float32"), torch.arange(20, 44).view(2, 12)
    family.image_size = type(family)(family.checkpoint, "high").image_size
    exact, found = (forced_logits(family, PHOTO, tokens, cache)[0] for cache in (None, CalibratedCache(OUT)))
    scales, reference = {row["layer"]: row for row in rows(OUT / "scales.parquet")}, Reference(tiny_model(name))

    def tap(layer, which, states):
        parts = (torch.tensor(scales[layer][f"{which}_{part}"]).view(2, 1, -1) for part in ("zero", "scale"))
        return rounded(states, *parts, "int4")

    with tapped(reference.model, tap, prompt_is_exact=True) as cache:
        steps = [reference.model(**reference.inputs([Image.open(PHOTO)], "What is this?"), cache=cache).logits[0, -1]]
        steps += [reference.model(input_ids=token.view(1, 1), cache=cache).logits[0, -1] for token in tokens[0]]
    assert (found - torch.stack(steps)).norm() < 0.3 * (found - exact).norm()


@needs_avx2
@pytest.mark.parametrize(
    "flags", [["fp8"], ["int8"], ["int4"], ["int8", "--symmetric"], ["int4", "--asymmetric"]], ids=str
)
@pytest.mark.slow
def test_the_kernels_equal_plain_torch(tiny_model, flags, monkeypatch, caplog):
    calibrate(tiny_model("smolvlm_wide"), SAMPLES, "--format", *flags, "--no-eval", "--max-new-tokens", 4)
    family, tokens = loaded_family(tiny_model("smolvlm_wide"), "float32"), torch.arange(20, 80).view(3, 20)
    for layer in family._fused._layers[1:]:
        object.__setattr__(layer.heads, "window", 24)  # the first token leaves it midway
    exact, results, calls, attend = forced_logits(family, PHOTO, tokens), [], [], cpu.attend_in_codes
    monkeypatch.setattr(cpu, "attend_in_codes", lambda *arguments: calls.append(1) or attend(*arguments))
    for targets in [(), *((target,) for target in supported_targets())]:
        monkeypatch.setattr(cpu, "supported_targets", lambda own=targets: own)
        results.append(forced_logits(family, PHOTO, tokens, CalibratedCache(OUT)))
    assert len(calls) >= 60 * (len(results) - 1)
    for found in results[1:]:
        assert (found - results[0]).norm() < 0.2 * (exact - results[0]).norm()
    monkeypatch.setattr(cpu, "attend_in_codes", lambda *arguments: -attend(*arguments))
    monkeypatch.setattr(quantized_cache.log, "warning", calls.append)
    assert torch.equal(forced_logits(family, PHOTO, tokens, CalibratedCache(OUT)), results[0])
    assert "is wrong here" in calls[-1]


def test_compare_scores_all_formats_in_one_run_and_recommends_by_the_stated_kl(tiny_model):
    write_ids("ids.jsonl", [30] * 20)
    messages = calibrate(tiny_model("llama"), "ids.jsonl", "--compare").stderr
    compared = {own["format"]: own for own in report()["comparison"]}
    assert {name: own["engines"] for name, own in compared.items()} == {
        "fp8": ["vllm", "sglang"],
        "int8": [],
        "int4": [],
    }
    assert "KL at positions" in messages
    assert "cost most in int4" in messages
    for limit, best in (
        (10, "int4"),
        (1.01 * max(compared["int8"]["kl"], compared["int8"]["kl_joined"]), "int8"),
        (1e-12, None),
    ):
        assert "already finished" in calibrate(tiny_model("llama"), "ids.jsonl", "--compare", "--max-kl", limit).stderr
        assert report()["recommended"] == best
    calibrate(tiny_model("llama"), "ids.jsonl", "--format", "int4", "-o", "alone")
    assert json.loads(Path("alone/report.json").read_text())["kl"] == compared["int4"]["kl"]
    assert CalibratedCache(OUT / compared["int4"]["scales"]).setting == CalibratedCache("alone").setting


@pytest.mark.parametrize(("name", "is_joined"), [("smolvlm", True), ("qwen3_vl", True), ("gemma3", False)])
def test_images_are_joined_or_the_report_says_that_they_were_too_short(tiny_model, name, is_joined):
    held_out = [
        word for photo in ("chelsea.png", "astronaut.png", "rocket.jpg") for word in ("--eval", SAMPLES / photo)
    ]
    result = calibrate(tiny_model(name), PHOTO, *held_out, "--format", "int8", "--max-new-tokens", 5, "-q")
    assert (report()["kl_joined"] is not None, report()["scored_past_calibration"]) == (is_joined, is_joined)
    assert ("too short" in result.stderr) != is_joined
    assert (report()["kl_joined"] or 0) < 0.002


def test_joining_keeps_one_start_token_and_stops_at_the_length():
    assert joining.joined_ids([[1, 5, 6], [1, 7, 8], [1, 9], [1, 4]], 4, [1]) == ([1, 5, 6, 7], [0, 0, 0, 1])


def test_an_older_calibration_goes_on_in_its_scheme_and_warns_past_its_length(tiny_model, monkeypatch):
    job = tiny_model("smolvlm"), PHOTO, "--format", "int8", "--no-eval", "--max-new-tokens", 30
    calibrate(*job, "--granularity", "channel")
    older = {name: value for name, value in report().items() if name not in ("compare", "calibrated_length")}
    (OUT / "report.json").write_text(json.dumps(older))
    assert "already finished" in calibrate(*job).stderr
    assert (report()["granularity"], report()["format_version"]) == ("channel", 1)
    caption = "caption", PHOTO, "-m", tiny_model("smolvlm"), "--kv-cache", OUT, "-qo", "-", "--max-new-tokens", 30
    assert "do not hold" not in cli(*caption, "-p", "Hi", status=(0, 3)).stderr
    assert cli(*caption, "-p", "Say more. " * 12, status=(0, 3)).stderr.count("do not hold") == 1
    calibrate(*job, "--overwrite")
    monkeypatch.setattr(migrations, "ROTATED_CACHE_FORMAT", 1)  # as the first release has it
    assert "Upgrade mmtool" in cli(*caption, status=2).stderr


def test_a_latent_has_one_scale_and_shared_layers_get_their_sources(tiny_model):
    calibrate(tiny_model("deepseek_v3"), "--no-eval", "--export", "vllm")
    for row in rows(OUT / "scales.parquet"):
        largest = max(max(own["absmax"]) for own in rows(OUT / "stats.parquet") if own["layer"] == row["layer"])
        assert row["k_scale"] == row["v_scale"] == [pytest.approx(largest / 448)]
    assert report()["cache_bytes_per_token"] == 3 * (32 + 8)
    calibrate(tiny_model("gemma3n_text"), "--no-eval", "--export", "vllm", "--overwrite")
    scales = rows(OUT / "scales.parquet")
    assert [row["shares_layer"] for row in scales] == [None, None, None, 1, 2]
    assert [row["k_scale"] for row in scales[3:]] == [row["k_scale"] for row in scales[1:3]]
    assert "model.layers.4.self_attn.k_scale" in (OUT / "vllm/model.safetensors.index.json").read_text()


TOOLS_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<turn>{{ m.role }}{{ m.tool_call_id }}:"
    "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}"
    "{% endfor %}{% endfor %}{% endif %}{{ CONTENT }}{% endfor %}"
)


@pytest.mark.parametrize("content", ["m.content", "'' + m.content"])
def test_chats_with_tools_go_through_the_template(tiny_model, content):
    model = shutil.copytree(tiny_model("llama"), Path("model"))
    (model / "chat_template.jinja").write_text(TOOLS_TEMPLATE.replace("CONTENT", content))
    tools = [{"type": "function", "function": {"name": "sum", "parameters": {}}}]
    call = {"type": "function", "function": {"name": "sum", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "Add "}, {"type": "text", "text": "one."}]
    turns = [
        {"role": "user", "content": parts, "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "x7"},
    ]
    Path("chat.jsonl").write_text(json.dumps({"messages": turns, "tools": json.dumps(tools)}))
    calibrate(model, "chat.jsonl", "--no-eval")
    text = json.dumps(tools) + "<turn>user:Add one.<turn>assistant:a=1<turn>toolx7:2"
    ids = AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, return_tensors="pt").input_ids
    assert_statistics_of(AutoModelForCausalLM.from_pretrained(model), [{"input_ids": ids}])

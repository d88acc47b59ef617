import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mmtool.quant import calibrate_kv
from mmtool.quant.streaming.replay import Replayer
from tests.helpers import SAMPLES, SHARED, cli, needs_shared, rows
from tests.kv import OUT, assert_statistics_of, calibrate, report, tapped_logits, write_ids
from tests.reference import Reference


def as_inputs(lists):
    return [{"input_ids": torch.tensor([ids])} for ids in lists]


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "gemma3_text", "gemma2", "gpt2", "lfm2", "qwen3_next", "deepseek_v3", "gemma3n_text"]
)
@pytest.mark.slow
def test_statistics_and_damage_equal_a_whole_forward_pass(tiny_model, name):
    seen, unseen = write_ids("seen.jsonl", [40, 7, 40, 33]), write_ids("unseen.jsonl", [30, 30, 9], seed=1)
    calibrate(tiny_model(name), "seen.jsonl", "--eval", "unseen.jsonl")
    model = AutoModelForCausalLM.from_pretrained(tiny_model(name))
    assert_statistics_of(model, as_inputs(seen))
    scales = {row["layer"]: row for row in rows(OUT / "scales.parquet")}
    assert list(scales) == ([1] if name in ("lfm2", "qwen3_next") else list(range(model.config.num_hidden_layers)))

    def log_probabilities(scale_of):
        def tap(layer, which, states):
            scale = scale_of and scale_of(layer, which)
            return (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale if scale else states

        return [tapped_logits(model, inputs, tap).log_softmax(-1) for inputs in as_inputs(unseen)]

    exact, found = log_probabilities(None), report()
    loss = torch.cat([-own[range(len(ids) - 1), ids[1:]] for own, ids in zip(exact, unseen, strict=True)]).mean()
    assert found["exact_perplexity"] == pytest.approx(float(loss.exp()), rel=1e-3)
    for scores, scale_of in (
        (found, lambda n, which: scales[n][f"{which[0]}_scale"][0]),
        (found["scale_one"], lambda *_: 1),
    ):
        p, q = torch.cat(exact), torch.cat(log_probabilities(scale_of))
        assert scores["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.05)
        assert scores["top1_agreement"] == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).float().mean()), abs=0.03)


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "smolvlm", "idefics3", "llava_next"])
@pytest.mark.slow
def test_images_count_with_their_prompt_and_the_models_own_answer(tiny_model, name):
    paths = [SAMPLES / "coffee.png", SAMPLES / "chelsea.png"]
    calibrate(
        tiny_model(name),
        *paths,
        "--eval",
        SAMPLES / "astronaut.png",
        "-p",
        "Hi",
        "--max-new-tokens",
        6,
        "--detail",
        "high",
    )
    reference, all_inputs = Reference(tiny_model(name)), []
    for path in paths:
        inputs = dict(reference.inputs([Image.open(path)], "Hi"))
        shape, ids = inputs["input_ids"].shape, reference.model.generate(**inputs, max_new_tokens=6, do_sample=False)
        ids = ids[:, :-1] if int(ids[0, -1]) in reference.model.generation_config.eos_token_id else ids
        padding = (0, ids.shape[1] - shape[1])
        inputs |= {k: torch.nn.functional.pad(v, padding) for k, v in inputs.items() if v.shape == shape}
        all_inputs.append(inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    assert_statistics_of(reference.model, all_inputs)
    assert 0 < report()["scored_positions"] <= 7


@pytest.mark.slow
@needs_shared
def test_tarsier_on_the_packaged_samples():
    folder = next(path.parent for path in sorted((SHARED / "checkpoints/tarsier").rglob("config.json")))
    assert "needs your own data" in calibrate(folder, "--max-new-tokens", 3).stderr
    assert report()["calibration"]["samples"] == 10
    assert "no longer runs Tarsier" in calibrate(folder, "--export", "vllm", status=2).stderr


@needs_shared
@pytest.mark.slow
def test_fp8_scales_equal_llm_compressors(monkeypatch):
    monkeypatch.setattr("mmtool.quant.calibration.joined_length", lambda *_: 0)  # test_rotated.py checks the joined KL
    result = calibrate(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        SHARED / "data/kv/calib-ids.json",
        "--eval",
        SHARED / "data/kv/eval-ids.json",
    )
    theirs = json.loads((SHARED / "data/kv/llmcompressor-smollm2-fp8.json").read_text())["runs"]["tensor_static_minmax"]
    for name in ("k_scale", "v_scale"):
        assert [row[name][0] for row in rows(OUT / "scales.parquet")] == pytest.approx(theirs[name], rel=1e-4)
    assert (report()["kl"], report()["scale_one"]["kl"]) == pytest.approx((0.0056, 0.0051), abs=6e-4)
    assert report()["exact_perplexity"] == pytest.approx(32.03, abs=0.01)
    assert "gains nothing" in result.stderr


def test_every_source_gives_the_tokens_that_it_holds(tiny_model):
    model, text = tiny_model("llama"), "Café </s> au lait"
    ids = AutoTokenizer.from_pretrained(model)(text, split_special_tokens=True).input_ids
    Path("a.jsonl").write_bytes(json.dumps({"Text": text}).encode("utf-16"))
    Path("b.json").write_text(json.dumps({"input_ids": [[0, 0, *ids]], "attention_mask": [[0, 0, *[1] * len(ids)]]}))
    pq.write_table(pa.table({"body": [text]}), "c.parquet")
    network = AutoModelForCausalLM.from_pretrained(model)
    for source in ["a.jsonl"], ["b.json"], ["c.parquet", "--text-column", "body"]:
        calibrate(model, *source, "--no-eval", "--overwrite")
        assert_statistics_of(network, as_inputs([ids]))
    assert "--text-column" in calibrate(model, "c.parquet", "--overwrite", status=2).stderr
    Path("d.txt").write_text("".join(f"line {n}\r\n" for n in range(100)), encoding="utf-8-sig")
    calibrate(model, "d.txt", "--seq-len", 50, "--samples", 9, "--eval-samples", 2, "--overwrite")
    assert (report()["calibration"], report()["held_out"]) == (
        {"samples": 9, "tokens": 450},
        {"samples": 2, "tokens": 100},
    )


def test_bad_rows_are_reported_and_held_out_samples_are_unseen(tiny_model):
    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    Path("a.jsonl").write_text(f'{json.dumps(chat)}\n{{broken\n{{"input_ids": [1, 99999]}}\n{json.dumps(chat)}\n')
    assert "Left out 2 bad inputs" in calibrate(tiny_model("llava"), "a.jsonl", "--no-eval", status=3).stderr
    assert report()["calibration"]["tokens"] == len("user:Hello") + 2
    assert "none can be held out" in calibrate(tiny_model("llava"), "a.jsonl", "-o", "b", status=2).stderr
    assert "No unseen" in calibrate(tiny_model("llava"), "a.jsonl", "--eval", "a.jsonl", "-o", "b", status=2).stderr


@pytest.mark.parametrize(("value", "message"), [(0.0, "scale of zero"), (float("nan"), "not finite")])
def test_a_useless_scale_is_an_error(tiny_model, value, message):
    shutil.copytree(tiny_model("llama"), "model")
    weights = {name: tensor.clone() for name, tensor in load_file("model/model.safetensors").items()}
    weights["model.layers.1.self_attn.v_proj.weight"].fill_(value)
    save_file(weights, "model/model.safetensors")
    assert message in calibrate("model", status=1).stderr
    assert not (OUT / "scales.parquet").exists()


def test_what_cannot_be_calibrated_is_refused_by_name(tiny_model, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    assert "(mamba) cannot be calibrated" in calibrate(tiny_model("mamba"), status=1).stderr
    forward = LlamaDecoderLayer.forward

    def leaky(self, hidden, **options):  # one layer leaves something behind for the next
        options["position_embeddings"][0].mul_(0.5)
        return forward(self, hidden, **options)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", leaky)
    assert "depends on more than the layer before it" in calibrate(tiny_model("llama"), status=1).stderr


def test_one_layer_is_held_and_a_stopped_run_goes_on(tiny_model, monkeypatch):
    write_ids("ids.jsonl", [20] * 8)
    expected, run, ran = calibrate_kv("ids.jsonl", "whole", model=tiny_model("llama")), Replayer.run, []

    def watched(self, index, call, *arguments):
        held = [n for n, layer in enumerate(self._streamed.layers) if not next(layer.parameters()).is_meta]
        assert held == [index]
        ran.append(index)
        if index == 2 and ran.count(2) == 1:
            raise KeyboardInterrupt
        if len(call["input_ids"]) > 4:
            raise torch.OutOfMemoryError
        return run(self, index, call, *arguments)

    monkeypatch.setattr(Replayer, "run", watched)
    assert "ran out of memory" in calibrate(tiny_model("llama"), "ids.jsonl", status=130).stderr
    assert "--format was" in calibrate(tiny_model("llama"), "ids.jsonl", "--format", "int8", status=2).stderr
    before = len(ran)
    calibrate(tiny_model("llama"), "ids.jsonl")
    assert set(ran[before:]) == {2}
    assert report()["kl"] == pytest.approx(expected["kl"], rel=0.02)
    assert sorted(path.name for path in OUT.iterdir()) == [
        "ranges.png",
        "report.json",
        "scales.parquet",
        "stats.parquet",
    ]
    assert "already finished" in calibrate(tiny_model("llama"), "ids.jsonl").stderr


@pytest.mark.parametrize("flags", [["--format", "int4"], ["--format", "int8", "--granularity", "head", "--no-eval"]])
def test_settings_that_are_left_out_are_the_folders(tiny_model, flags):
    calibrate(tiny_model("llama"), "--samples", 3, "--seq-len", 16, *flags)
    first = report()
    assert "already finished" in cli("calibrate-kv", "-o", OUT).stderr
    assert report() == first
    assert "--format was" in cli("calibrate-kv", "-o", OUT, "--format", "fp8", status=2).stderr

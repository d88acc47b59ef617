import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText, LlamaConfig

from mmtool import core
from mmtool.core import profile
from mmtool.core.compute.backends import host
from mmtool.core.compute.memory import MemoryModel
from mmtool.core.engine.kv_cache import SlotCache
from mmtool.core.engine.memory import EngineMemory
from mmtool.core.tasks.profile.meters import decoding_seconds
from mmtool.core.tasks.profile.result import Profile
from mmtool.models.base.tuned import Tuned
from tests import tiny
from tests.helpers import (
    SAMPLES,
    SHARED,
    captions,
    cli,
    finish,
    footer,
    json_rows,
    needs_shared,
    paint,
    paint_folder,
    rows,
    start,
)
from tests.scenes import FLOOD, SPAIN


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "llava_next"])
@pytest.mark.parametrize("sources", [[], [SAMPLES]])
@pytest.mark.slow
def test_the_table_and_the_command_that_it_recommends(tiny_model, name, sources):
    result = cli(
        "profile", *sources, "-m", tiny_model(name), "--max-new-tokens", 6, "-p", "It's?", "--trace", "trace.json"
    )
    table, found = rows("profile.parquet"), footer("profile.parquet")["profile"]
    assert all(row["measured_peak_bytes"] > 1e8 and row["items_per_second"] > 0 for row in table)
    (chosen,) = [row for row in table if row["recommended"]]
    assert list(found["stages"]) == ["read", "decode", "vision", "prefill", "generate", "write"]
    assert (found["items"], found["job_seconds"] is not None) == ((4, True) if sources else (None, False))
    assert "the bottleneck" in result.stderr
    assert {"load", "vision pass"} <= {
        event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]
    }
    words = shlex.split(found["command"].replace("SOURCE", str(SAMPLES)))
    assert words[-2:] == ["--batch-size", str(chosen["batch_size"])]
    cli(*words[1:])
    assert {row["prompt"] for row in rows()} == {"It's?"}


@pytest.mark.slow
def test_the_prediction_is_a_little_above_the_peak_that_the_kv_cache_sets(tiny_model):
    """In a process of its own. The largest batch's cache takes 0.8 GB, about as much as the imports."""
    model = shutil.copytree(tiny_model("llava"), Path("model"))
    config, _ = tiny.llava(LlamaConfig(**tiny.TEXT | {"head_dim": 256}))
    AutoModelForImageTextToText.from_config(config).save_pretrained(model)
    finish(start("profile", "-m", model, "--max-new-tokens", 1000, "--precision", "float32"))
    table = rows("profile.parquet")
    assert [row["batch_size"] for row in table] == [1, 2, 4, 8, 16, 32, 64]
    measured, predicted = ([row[f"{kind}_peak_bytes"] for row in table] for kind in ("measured", "predicted"))
    assert measured[-1] - measured[0] > 7e8
    assert predicted[-1] - predicted[0] == pytest.approx(measured[-1] - measured[0], rel=0.15)
    assert all(0 <= high - low < 3e8 for high, low in zip(predicted, measured, strict=True))


def test_the_context_bounds_the_cache_whatever_the_token_limit(tiny_model):
    huge, whole = (
        profile((), None, model=tiny_model("llava"), estimate=True, max_new_tokens=tokens, batch_size=4)
        for tokens in (10**9, 2048)
    )
    assert huge.largest == whole.largest
    assert huge.rows[0]["predicted_peak_bytes"] == pytest.approx(whole.rows[0]["predicted_peak_bytes"], rel=0.05)
    cli("caption", SAMPLES, "-m", tiny_model("llava"), "--max-new-tokens", 10**9, "--limit", 1)
    assert rows()[0]["error"] is None


def test_the_advised_command_has_the_jobs_flags():
    keywords = {"bands": [3, 12], "cloud_mask": False, "aoi": (1.5, 2, 3, 4), "threshold": "otsu", "coords": False}
    advised = core.profile((), None, model="mndwi", estimate=True, **keywords).command
    assert "--model mndwi --bands 3,12 --no-cloud-mask --aoi 1.5,2,3,4 --threshold otsu --no-coords --batch" in advised


def test_the_largest_real_item_is_used(tiny_model):
    for name, size in {"a": (60, 60), "b": (150, 150), "c": (100, 60)}.items():
        paint(f"in/{name}.png", 1, size)
    assert profile("in", None, model=tiny_model("qwen3_vl"), estimate=True).largest.startswith("in/b.png")


@needs_shared
def test_tarsier_7b_is_estimated_with_no_weights_and_no_gpu():
    source = next(path.parent for path in sorted((SHARED / "checkpoints/tarsier").rglob("config.json")))
    shutil.copytree(source, "model", ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
    config = json.loads(Path("model/config.json").read_text())
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "vocab_size": 32064,
        "head_dim": 128,
    }
    config["text_config"] |= sizes | {"num_attention_heads": 32, "num_key_value_heads": 32}
    Path("model/config.json").write_text(json.dumps(config))
    flags = ("profile", "--estimate", "-m", "model", "--frames", 8, "--device", "cuda", "--precision", "bfloat16")
    assert "It does not fit" in cli(*flags, "--memory", "12GiB").stderr
    result = cli(*flags, "--memory", "24GiB")
    assert "Estimate" in result.stderr
    assert "It fits" in result.stderr
    found = footer("profile.parquet")["profile"]
    assert found["memory"]["weights"] == pytest.approx(2 * 6.76e9, rel=0.01)
    assert found["kv_bytes_per_token"] == {"bfloat16": 524288, "fp8": 262144, "int8": 266240, "int4": 135168}
    assert {row["measured_peak_bytes"] for row in rows("profile.parquet")} == {None}


@needs_shared
def test_segmentation_models():
    table = json_rows(cli("profile", SPAIN, "-m", FLOOD, "--tile", 128, "-o", "-").stdout)
    assert table[0]["job_seconds"] > 0
    assert "mmtool segment SOURCE --model mndwi" in cli("profile", "-m", "mndwi").stderr
    assert "--model was" in cli("profile", "-m", "ndwi", status=2).stderr
    assert "--prompt does not apply" in cli("profile", "-m", "mndwi", "-p", "Hi", status=2).stderr


def test_what_does_not_fit_is_never_loaded(swatch):
    paint_folder(1)
    assert "It does not fit" in cli("profile", "-m", swatch.folder, "--memory", "50MiB").stderr
    assert "--memory is 50.0 MiB" in swatch.caption("photos", "--memory", "50MiB", status=1).stderr
    assert swatch.loads == 0


def test_a_larger_item_shrinks_only_its_own_batch_and_an_outsize_one_fails_alone(tiny_model, monkeypatch):
    for number, side in enumerate([56, 56, 130, 56, 160, 56, 56, 56, 56]):
        paint(f"in/{number}.png", number * 40, (side, side))
    command = ("caption", "in", "-m", tiny_model("qwen3_vl"), "-p", "", "--max-new-tokens", 8, "--temperature", 1)
    command += ("--schema", "schema.json")
    Path("schema.json").write_text('{"type": "string", "maxLength": 1}')  # so that no answer is empty
    cli(*command, "-o", "free.parquet")
    slots, admit = [], SlotCache.admit
    budget = host.used_memory() + (1 << 30)
    sizes = {16: budget // 2, 25: budget + 1}
    monkeypatch.setattr(SlotCache, "admit", lambda *arguments: (slots.append(arguments[2]), admit(*arguments))[1])
    monkeypatch.setattr(
        EngineMemory, "model", lambda self, p: MemoryModel(0, sizes.get(self.family.positions(p.visual), 1))
    )
    cli(*command, "--memory", budget, status=3)
    assert 2 in slots
    assert slots[-1] == 64, "the batch grows again once the large item has left"
    assert captions() == captions("free.parquet") | {"in/4.png": None}


def test_out_of_memory_halves_the_batch_and_loses_nothing(tiny_model, monkeypatch):
    paint_folder(9)
    paint("photos/0004.png", 4, (160, 160))
    command = ("caption", "photos", "-m", tiny_model("qwen3_vl"), "--max-new-tokens", 8, "--temperature", 1)
    cli(*command, "-o", "free.parquet")
    step, encode = Tuned.step, Tuned.encode

    def small_step(self, tokens, *more):
        if len(tokens) > 3:
            raise torch.OutOfMemoryError
        return step(self, tokens, *more)

    def small_tower(self, visuals):
        if any(self.positions(visual) > 20 for visual in visuals):
            torch.empty(1 << 60, dtype=torch.uint8)
        encode(self, visuals)

    monkeypatch.setattr(Tuned, "step", small_step)
    monkeypatch.setattr(Tuned, "encode", small_tower)
    assert "on this item alone" in cli(*command, "--batch-size", 8, status=3).stderr
    assert captions() == captions("free.parquet") | {"photos/0004.png": None}


def test_the_smallest_batch_within_five_percent_is_recommended():
    found = Profile("m", "float32", "cpu", False, budget=100)
    for batch, peak, speed in (1, 10, 1.0), (2, 20, 1.91), (4, 40, 2.0), (8, 101, 9.0):
        found.add(batch, peak)["items_per_second"] = speed
    assert found.recommend(64)["batch_size"] == 2


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20), st.integers(1, 8), *[st.integers(1, 4)] * 2)
def test_the_schedule_takes_every_step_once(lengths, batch, group, steps):
    assert decoding_seconds(lengths, len(lengths), batch, group, steps, float) == pytest.approx(sum(lengths))


@pytest.mark.slow
def test_auto_replaces_a_profile_of_any_precision(swatch):
    cli("profile", "-m", swatch.folder, "--precision", "float16", "--batch-size", 1)
    assert "--precision was" in cli("profile", "-m", swatch.folder, "--precision", "float32", status=2).stderr
    cli("profile", "-m", swatch.folder, "--batch-size", 1)
    assert footer("profile.parquet")["precision"] == "float32"


def test_a_profile_never_replaces_a_jobs_table(swatch):
    paint("a.png", 1)
    swatch.caption("a.png")
    assert "holds captions" in cli("profile", "-m", "mndwi", "-o", "captions.parquet", "--overwrite", status=2).stderr
    assert rows()[0]["caption"] == "#000001"

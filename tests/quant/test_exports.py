import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.helpers import rows
from tests.kv import OUT, calibrate


@pytest.mark.parametrize(
    ("name", "granularity"),
    [("llama", "tensor"), ("llama", "head"), ("smolvlm", "tensor"), ("llava", "tensor"), ("qwen3_vl", "head")],
)
def test_compressed_tensors_loads_the_vllm_folder(tiny_model, name, granularity):
    original = tiny_model(name) / "model.safetensors"
    before = original.read_bytes()
    calibrate(tiny_model(name), "--no-eval", "--max-new-tokens", 2, "--granularity", granularity, "--export", "vllm")
    loader = AutoModelForCausalLM if name == "llama" else AutoModelForImageTextToText
    layers = loader.from_pretrained(OUT / "vllm").get_decoder().layers
    for row in rows(OUT / "scales.parquet"):
        for scale in ("k_scale", "v_scale"):
            assert getattr(layers[row["layer"]].self_attn, scale).flatten().tolist() == row[scale]
    assert torch.equal(
        layers[0].mlp.up_proj.weight,
        loader.from_pretrained(tiny_model(name)).get_decoder().layers[0].mlp.up_proj.weight,
    )
    names = json.loads((OUT / "vllm/model.safetensors.index.json").read_text())["weight_map"]
    assert sum(key.endswith("k_scale") and key.replace("k_scale", "k_proj.weight") in names for key in names) == 3
    assert original.read_bytes() == before


def test_gpt2s_scales_have_the_name_that_vllm_keeps(tiny_model):
    calibrate(tiny_model("gpt2"), "--no-eval", "--export", "vllm")
    assert "transformer.h.0.attn.attn.k_scale" in load_file(OUT / "vllm/model-00002-of-00002.safetensors")


def test_each_rank_gets_its_own_heads(tiny_model):
    calibrate(tiny_model("llama"), "--no-eval")
    calibrate(tiny_model("llama"), "--no-eval", "--export", "sglang", "--tensor-parallel", 2)
    calibrate(
        tiny_model("llama"),
        "--no-eval",
        "--format",
        "int8",
        "--export",
        "aphrodite",
        "--tensor-parallel",
        2,
        "-o",
        "old",
    )
    document = json.loads((OUT / "sglang/kv_cache_scales.json").read_text())
    assert (document["model_type"], document["kv_cache"]["dtype"]) == ("llama", "float8_e4m3fn")
    for layer, rank in np.ndindex(3, 2):
        own = [row for row in rows(OUT / "stats.parquet") if (row["layer"], row["head"]) == (layer, rank)]
        largest = max(max(row["absmax"]) for row in own)
        assert document["kv_cache"]["scaling_factor"][str(rank)][str(layer)] == pytest.approx(largest / 448)
        ends = [(min(row["min"]), max(row["max"])) for row in own]
        expected = [number for low, high in ends for number in ((high - low) / 255, (high + low) / 2)]
        found = np.fromfile(f"old/aphrodite/layers.{layer}.past_kv_scale.{rank}.weight", np.float32)
        assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("llama", ["vllm", "--format", "int4"], "cannot load int4"),
        ("llama", ["sglang", "--granularity", "head"], "fp8 per tensor"),
        ("llama", ["aphrodite", "--format", "int8", "--symmetric"], "asymmetric"),
        ("llama", ["sglang", "--tensor-parallel", 3], "does not divide"),
        ("gpt2", ["sglang"], "no scales file for gpt2"),
        ("qwen3", ["aphrodite", "--format", "int8"], "only Llama"),
    ],
)
def test_what_an_engine_cannot_load_is_refused_first(tiny_model, name, flags, message):
    assert message in calibrate(tiny_model(name), "--export", *flags, status=2).stderr
    assert not OUT.exists()

"""Quantized weights and adapters, against the plain checkpoints that their own libraries make of them."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, GptOssConfig, Mxfp4Config

from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.loading.weights import StoredWeights
from tests import tiny
from tests.captioning import caption
from tests.helpers import SAMPLES, captions, cli, footer, needs_avx2
from tests.kv import assert_statistics_of, calibrate, write_ids

pytestmark = pytest.mark.slow

FP8 = torch.float8_e4m3fn
UNREAD = "bitsandbytes", "rotations"
COMPRESSED = {
    "FP8 by channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "FP8 by block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 16]}),
    "W8A8": ("int-quantized", {"strategy": "channel"}),
    "W8A16": ("pack-quantized", {"strategy": "tensor"}),
    "W4A16": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16}),
    "W4A16 with zero points": ("pack-quantized", {"num_bits": 4, "group_size": 16, "symmetric": False}),
}


def block_maxima(weight, rows, columns):
    return torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]


def by_compressed_tensors(name):
    layout, stated = COMPRESSED[name]
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**stated))
    weights, compressor = scheme.weights, BaseCompressor.get_value_from_registry(layout)

    def quantize(weight):
        block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, 16), "block": (16, 16)}
        scale = block_maxima(weight, *block[weights.strategy]) / (448 if "FP8" in name else 2 ** (weights.num_bits - 1))
        zero = {} if weights.symmetric else {"weight_zero_point": torch.randint(-2, 3, scale.shape, dtype=torch.int8)}
        stored = compressor.compress({"weight": weight, "weight_scale": scale.squeeze(0), **zero}, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": {"targets": ["Linear"], "weights": stated}}
    return quantize, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def in_blocks(weight):
    """The `fp8` method. The last block of a row is short."""
    scale = block_maxima(weight, 32, 32) / 448
    spread = scale.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(FP8)
    return {"weight": codes, "weight_scale_inv": scale}, codes.float() * spread


def by_tensor(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(FP8)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def reordered(weight):
    """GPTQ's activation ordering: each column names its group. Eight codes share a word, the first in its low bits."""
    groups = torch.randperm(weight.shape[1]) // 16
    scale = torch.stack([weight[:, groups == group].abs().amax(1) / 7 for group in range(weight.shape[1] // 16)], 1)
    codes = (weight / scale[:, groups]).round()
    words = ((codes.long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).to(torch.int32)
    facts = {"weight_shape": torch.tensor(weight.shape), "weight_g_idx": groups.int()}
    return {"weight_packed": words, "weight_scale": scale, **facts}, codes * scale[:, groups]


SCHEMES = {
    **{name: by_compressed_tensors(name) for name in COMPRESSED},
    "W4A16 reordered": (reordered, by_compressed_tensors("W4A16")[1]),
    "fp8 method": (in_blocks, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "ModelOpt": (by_tensor, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "older ModelOpt": (by_tensor, None),
}


def in_fp4(kind):
    """A weight of random codes. The first of a byte's two is in its low bits."""

    def quantize(weight):
        codes, group = torch.randint(16, weight.shape), 16
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
        packed, shape = (codes[:, ::2] | codes[:, 1::2] << 4).byte(), (len(weight), weight.shape[1] // group)
        if kind == "MXFP4":
            powers = torch.randint(120, 123, shape, dtype=torch.uint8)
            scale, stored = 2.0 ** (powers.float() - 127), {"weight_packed": packed, "weight_scale": powers}
        else:
            scale, stored = (small := (torch.rand(shape) + 1).to(FP8)).float() / 64, {"weight_scale": small}
            stored |= {"weight_packed": packed, "weight_global_scale": torch.tensor([64.0])} if kind == "NVFP4" else {}
            stored |= {"weight": packed, "weight_scale_2": torch.tensor(1 / 64)} if kind == "ModelOpt" else {}
        return stored, values * scale.repeat_interleave(group, 1)

    return quantize


def in_words(kind):
    """AutoAWQ interleaves eight outputs in a word. GPTQ packs and reorders inputs, and stores zeros less one."""

    def words(codes, order=range(8)):
        return (codes.unflatten(1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(2).to(torch.int32)

    def quantize(weight):
        outputs, inputs = weight.shape
        codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(1, 16, (inputs // 16, outputs))
        scales, groups = (torch.rand(zeros.shape) / 50).half(), torch.arange(inputs) // 16
        if kind == "awq":
            stored = {
                name: words(own, (0, 2, 4, 6, 1, 3, 5, 7)) for name, own in [("qweight", codes), ("qzeros", zeros)]
            }
        else:
            groups = groups[torch.randperm(inputs)]
            stored = {"qweight": words(codes.T).T, "qzeros": words(zeros - 1), "g_idx": groups.int()}
        return stored | {"scales": scales}, ((codes - zeros[groups]) * scales.float()[groups]).T.contiguous()

    return quantize


LAYERWISE = {
    **{name: (in_words(name), {"quant_method": name, "bits": 4, "group_size": 16}) for name in ("awq", "gptq")},
    **{
        name: (in_fp4(name), {"quant_method": "compressed-tensors", "format": f"{name.lower()}-pack-quantized"})
        for name in ("NVFP4", "MXFP4")
    },
    "ModelOpt NVFP4": (in_fp4("ModelOpt"), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def change_json(path, **more):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | more))


def save_twins(model, scheme):
    """Into ./quantized and ./twin."""
    torch.manual_seed(0)
    (quantize, stated), plain = (SCHEMES | LAYERWISE)[scheme], load_file(model / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if "vision" not in name and name.endswith("proj.weight")]:
        parts, plain[name] = quantize(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
    for folder, tensors in ("quantized", stored), ("twin", plain):
        save_file(tensors, shutil.copytree(model, Path(folder)) / "model.safetensors")
    if stated:
        change_json("quantized/config.json", quantization_config=stated)
    else:
        Path("quantized/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    return plain


def scales_of(model):
    job = "-m", model, "--no-eval", "--samples", 2, "--max-new-tokens", 3, "--precision", "float32"
    cli("calibrate-kv", SAMPLES, *job, "-o", f"{model}-kv")
    return torch.tensor(pq.read_table(f"{model}-kv/scales.parquet")["k_scale"].to_pylist())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_weights_equal_their_twins(scheme, tiny_model, pictures):
    plain = save_twins(tiny_model("llava"), scheme)
    weights = StoredWeights(ModelChoice("quantized").find())
    assert all(torch.equal(weights.read(name), tensor) for name, tensor in plain.items())
    assert caption("quantized", pictures)[0] == caption("twin", pictures)[0]


def test_every_command_and_path_reads_them(tiny_model, pictures):
    save_twins(tiny_model("llava_next"), "W4A16")
    for precision in "float32", "bfloat16":
        job = pictures, "--limit", 2, "--precision", precision
        assert caption("quantized", *job)[0] == caption("twin", *job)[0]
    assert torch.equal(scales_of("quantized"), scales_of("twin"))
    cli("profile", "-m", "quantized", "--batch-size", 1, "--max-new-tokens", 2)


@pytest.mark.parametrize("scheme", ["W4A16", "FP8 by channel", "fp8 method", "ModelOpt", "older ModelOpt"])
def test_the_vllm_export_keeps_the_weights_scheme_and_replaces_old_cache_scales(scheme, tiny_model):
    plain = save_twins(tiny_model("llama"), scheme)
    stored = load_file("quantized/model.safetensors") | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(9.0)}
    save_file({name: tensor.clone() for name, tensor in stored.items()}, "quantized/model.safetensors")
    job = "calibrate-kv", "-m", "quantized", "--no-eval", "--export", "vllm"
    cli(*job, "-o", "kv")
    exported = StoredWeights(ModelChoice("kv/vllm").find())
    assert all(torch.equal(exported.read(name), tensor) for name, tensor in plain.items())
    scales = [exported.read(name).item() for name in sorted(exported.names) if name.endswith("k_scale")]
    assert scales == [own[0] for own in pq.read_table("kv/scales.parquet")["k_scale"].to_pylist()]
    stated = json.loads(Path("kv/vllm/config.json").read_text()).get("quantization_config", {})
    assert stated.items() >= (SCHEMES[scheme][1] or {}).items()
    if is_compressed := scheme in COMPRESSED:
        assert stated["kv_cache_scheme"]["num_bits"] == 8
    elif "ModelOpt" in scheme:
        stated = stated or json.loads(Path("kv/vllm/hf_quant_config.json").read_text())["quantization"]
        assert stated["kv_cache_quant_algo"] == "FP8"
    cli(*job, "-o", "heads", "--granularity", "head", status=0 if is_compressed else 2)
    assert Path("heads").exists() == is_compressed


@pytest.mark.parametrize("scheme", LAYERWISE)
def test_what_people_serve_calibrates_as_its_twin_and_is_exported_untouched(scheme, tiny_model):
    save_twins(tiny_model("llava"), scheme)
    assert torch.equal(scales_of("quantized"), scales_of("twin"))
    takes_scales = scheme not in ("awq", "gptq")
    job = "calibrate-kv", SAMPLES, "-m", "quantized", "-o", "quantized-kv", "--export", "vllm"
    assert ("scale of 1" not in cli(*job, status=0 if takes_scales else 2).stderr) == takes_scales
    for path in [Path("quantized-kv/vllm/model-00001-of-00002.safetensors")] * takes_scales:
        assert path.read_bytes() == Path("quantized/model.safetensors").read_bytes()


def test_gpt_oss_calibrates_as_transformers_reads_it():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 4, "num_hidden_layers": 2, "head_dim": 16}
    config = GptOssConfig(**sizes, vocab_size=tiny.VOCABULARY, num_attention_heads=4, num_key_value_heads=2)
    tiny.random_model(AutoModelForCausalLM, config).save_pretrained("model")
    stored = load_file("model/model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file({name: tensor.clone() for name, tensor in stored.items()}, "model/model.safetensors")
    change_json("model/config.json", quantization_config={"quant_method": "mxfp4"})
    ids = write_ids("ids.jsonl", [20] * 3)
    calibrate("./model", "ids.jsonl", "--no-eval")
    model = AutoModelForCausalLM.from_pretrained("model", quantization_config=Mxfp4Config(dequantize=True)).float()
    assert_statistics_of(model, [{"input_ids": torch.tensor([row])} for row in ids])


@needs_avx2
def test_they_take_the_int8_path_too(tiny_model, pictures):
    save_twins(tiny_model("llava"), "fp8 method")
    job = pictures, "--precision", "int8"
    assert caption("quantized", *job)[0] == caption("twin", *job)[0]


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "gptq"}, "GPTQ"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}}, "rotations"),
    ],
)
def test_other_schemes_are_refused_by_name_before_the_weights_are_needed(stated, name, tiny_model):
    shutil.copytree(tiny_model("llava"), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    change_json("model/config.json", quantization_config=stated)
    for command in ("caption", SAMPLES), ("profile", "--estimate"), *[("calibrate-kv",)] * (name in UNREAD):
        message = " ".join(cli(*command, "-m", "model", status=1).stderr.split())
        assert name in message
        assert "Name the unquantized model" in message


def test_codes_without_their_scale_are_refused(tiny_model):
    save_twins(tiny_model("llava"), "W8A8")
    stored = load_file("quantized/model.safetensors")
    save_file(
        {key: value.clone() for key, value in stored.items() if "scale" not in key}, "quantized/model.safetensors"
    )
    assert "no scale" in cli("caption", SAMPLES, "-m", "quantized", status=1).stderr


def save_adapter(base, seed=0, **options):
    """Into ./adapter, and merged by PEFT into ./merged."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    model.merge_and_unload().save_pretrained("merged")
    AutoProcessor.from_pretrained(base).save_pretrained("merged")


ADAPTERS = {
    "plain": {},
    "rsLoRA, with patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"down_proj": 3}},
    "DoRA": {"use_dora": True},
    "whole modules and biases": {"modules_to_save": ["multi_modal_projector", "lm_head"], "bias": "all"},
    "tables and convolutions": {"target_modules": ["embed_tokens", "lm_head", "patch_embedding"]},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_equals_the_merged_model_on_the_tuned_path(kind, tiny_model, pictures):
    save_adapter(tiny_model("llava"), **ADAPTERS[kind])
    found, messages = caption("adapter", pictures)
    assert found == caption("merged", pictures)[0] != caption(tiny_model("llava"), pictures)[0]
    assert "falls back" not in messages
    assert torch.allclose(scales_of("adapter"), scales_of("merged"), rtol=1e-4)


def test_an_adapter_in_an_older_layout_and_without_the_tower(tiny_model, pictures):
    save_adapter(tiny_model("llava"))
    renamed = {
        key.replace("model.model.language_model", "model.language_model.model").replace(
            "model.model.vision_tower", "model.vision_tower.vision_model"
        ): tensor
        for key, tensor in load_file("adapter/adapter_model.safetensors").items()
    }
    Path("adapter/adapter_model.safetensors").rename("unused")
    torch.save(renamed, "adapter/adapter_model.bin")
    expected = caption("merged", pictures)[0]
    assert caption("adapter", pictures, "--save-features", "features.parquet")[0] == expected
    assert caption("adapter", "features.parquet")[0] == expected


def test_resume_checks_the_adapter_and_its_base(tiny_model, pictures):
    base = shutil.copytree(tiny_model("llava"), Path("base").absolute())
    save_adapter(base)
    Path("schema.json").write_text('{"type": "boolean"}')  # so that no answer is empty
    job = "caption", pictures, "-m", "adapter", "--schema", "schema.json", "--limit"
    cli(*job, 1)
    assert "1 already done" in cli(*job, 2).stderr
    assert footer()["model"] == str(Path("adapter").absolute())
    original = Path("base/generation_config.json").read_text()
    change_json("base/generation_config.json", repetition_penalty=2.0)
    assert "--revision was" in cli(*job, 3, status=2).stderr
    Path("base/generation_config.json").write_text(original)
    save_adapter(base, seed=1)
    assert "--revision was" in cli(*job, 3, status=2).stderr
    assert len(captions()) == 2


def test_an_adapter_that_cannot_be_merged_says_why(tiny_model):
    def message():
        return " ".join(cli("caption", SAMPLES, "-m", "adapter", "-o", "-", status=(1, 2)).stderr.split())

    save_adapter(tiny_model("llava"))
    change_json("adapter/adapter_config.json", base_model_name_or_path=str(tiny_model("smolvlm")))
    assert "its base model has no tensor" in message()
    change_json("adapter/adapter_config.json", base_model_name_or_path="/trainer/disk/model")
    assert "change base_model_name_or_path" in message()
    change_json(
        "adapter/adapter_config.json", base_model_name_or_path=str(tiny_model("llava")), init_lora_weights="pissa"
    )
    assert "begun with pissa" in message()
    model = AutoModelForImageTextToText.from_pretrained(tiny_model("llava"))
    get_peft_model(model, IA3Config(target_modules=["k_proj"], feedforward_modules=[])).save_pretrained("adapter")
    assert "of the type IA3" in message()

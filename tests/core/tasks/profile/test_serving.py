"""Sizing a deployment, against the bytes that tiny models of each kind really hold."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

from mmtool.core import MmtoolError, profile
from mmtool.core.loading.checkpoint import Checkpoint
from tests.core.tasks.profile.start_up_logs import LOGS, estimated
from tests.helpers import cli, footer, needs_shared, rows
from tests.kv import OUT, calibrate
from tests.models.test_weights import save_twins

GPU = {"estimate": True, "device": "cuda", "memory": "80GiB"}
GIB = 1 << 30


def config_alone(model):
    Path("config").mkdir()
    return Path(shutil.copy(Path(model, "config.json"), "config")).parent


def llama_8b(**more):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    tf.LlamaConfig(**sizes, max_position_embeddings=131072, **more).save_pretrained("8b")
    return "./8b"


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "gpt2",
        "gemma3_text",
        "deepseek_v3",
        "gemma3n_text",
        "qwen3_next",
        "lfm2",
        "mamba",
        "qwen3_vl",
        "qwen3_5",
    ],
)
def test_weights_and_cache_equal_what_the_model_holds(tiny_model, name):
    found = profile(
        (), None, model=config_alone(tiny_model(name)), context=50, concurrency=3, precision="float32", **GPU
    )
    loader = tf.AutoModelForImageTextToText if name in ("qwen3_vl", "qwen3_5") else tf.AutoModelForCausalLM
    model = loader.from_pretrained(tiny_model(name))
    with torch.no_grad():
        model(input_ids=torch.full((3, 50), 20), cache=(cache := tf.DynamicCache(config=model.config)), use_cache=True)
    held = sum(
        own.nbytes
        for layer in cache.layers
        for own in tree_leaves(vars(layer))
        if torch.is_tensor(own) and own.ndim > 1
    )
    # Between steps, transformers lets go of the oldest token of a window, which the next step does not see.
    held += sum(2 * layer.keys[:, :, 0].nbytes for layer in cache.layers if getattr(layer, "is_sliding", False))
    assert found.memory["cache"] == held > 0
    assert found.memory["weights"] == sum(own.nbytes for own in model.parameters())


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "fp8 method", "older ModelOpt"])
def test_quantized_weights_count_as_stored(tiny_model, scheme):
    save_twins(tiny_model("llama"), scheme)
    stored = sum(own.nbytes for own in load_file("quantized/model.safetensors").values())
    for tolerance in 0, 0.06:  # from the file, and then from the config
        found = profile((), None, model="./quantized", precision="float32", **GPU)
        assert found.memory["weights"] == pytest.approx(stored, rel=tolerance)
        Path("quantized/model.safetensors").unlink(missing_ok=True)


def test_what_mmtool_cannot_load_can_still_be_sized():
    model = llama_8b(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    matrices, others = 32 * 218_103_808, 2 * 128256 * 4096 + 65 * 4096
    assert profile((), None, model=model, **GPU).memory["weights"] == matrices * (4 + 20 / 128) / 8 + 2 * others


def test_the_limits_are_the_largest_that_fit():
    found = profile((), None, model=llama_8b(), context=8192, concurrency=32, **GPU)
    assert (found.memory["cache"], found.memory["weights"]) == (32 * GIB, 2 * 8_030_261_248)
    assert found.deployment["formats"]["fp8"]["cache_bytes"] == 16 * GIB
    for step in 0, 1:
        more = {"context": 8192, "concurrency": found.deployment["most_sequences"] + step}
        longer = {"context": found.deployment["longest_context"] + step, "concurrency": 32}
        assert [profile((), None, model="./8b", **job, **GPU).rows[-1]["fits"] for job in (more, longer)] == [
            not step
        ] * 2


def test_ranks_divide_heads_until_they_must_repeat_them(tiny_model):
    caches = [
        profile((), None, model=llama_8b(), context=8192, tensor_parallel=n, **GPU).memory["cache"]
        for n in (1, 2, 8, 16)
    ]
    assert caches == [GIB, GIB // 2, GIB // 8, GIB // 8]
    latent = [
        profile((), None, model=tiny_model("deepseek_v3"), tensor_parallel=n, **GPU).memory["cache"] for n in (1, 2)
    ]
    assert latent[0] == latent[1]
    job = "profile", "-m", "./8b", "--estimate"
    assert "does not divide" in cli(*job, "--tensor-parallel", 3, status=2).stderr
    assert "does not apply" in cli(*job, "--frames", 3, status=2).stderr


def test_the_command_and_its_table():
    job = "--estimate", "--device", "cuda", "--memory", "24GiB", "--concurrency", 5, "--kv-cache", "fp8"
    messages = " ".join(
        cli("profile", "-m", llama_8b(), *job, "--context", 200_000, "--tensor-parallel", 2).stderr.split()
    )
    for words in (
        "not start",
        "limit of 131072",
        "starts it: --max-model-len 131072",
        "--max-num-seqs 5",
        "--kv-cache-dtype fp8",
    ):
        assert words in messages
    assert [row["batch_size"] for row in rows("profile.parquet")] == [1, 2, 4, 5]
    assert footer("profile.parquet")["profile"]["deployment"]["layers"] == {"full attention": 32}


def test_a_calibration_stands_for_vllms_format_of_its_bits(tiny_model):
    calibrate(tiny_model("gpt2"), "--no-eval", "--format", "int4")
    by_folder, by_name = (profile((), None, model=tiny_model("gpt2"), kv_cache=kv, **GPU) for kv in (OUT, "int4"))
    assert (by_folder.deployment, "int4_per_token_head" in by_folder.command) == (by_name.deployment, True)


@pytest.mark.parametrize("name", ["llama", "gemma3n_text", "qwen3_next", "deepseek_v3", "llava"])
def test_without_estimate_the_model_runs(tiny_model, name):
    found = profile((), None, model=tiny_model(name), context=40, concurrency=3)
    assert not found.is_estimate
    assert all(row["measured_peak_bytes"] and row["items_per_second"] > 0 for row in found.rows)


def test_only_a_schemes_targets_are_quantized_and_its_cache_scheme_counts():
    group = {"targets": ["re:.*down_proj"], "weights": {"num_bits": 4, "group_size": 128}}
    scheme = {"config_groups": {"a": group}, "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    model = llama_8b(quantization_config={"quant_method": "compressed-tensors", **scheme})
    found, down = profile((), None, model=model, context=8192, **GPU), 32 * 4096 * 14336
    assert found.memory["weights"] == 2 * (8_030_261_248 - down) + down * (4 + 16 / 128) / 8
    assert (found.memory["cache"], "--kv-cache-dtype fp8" in found.command) == (GIB / 2, True)


def test_ranks_repeat_what_they_cannot_divide():
    keys_and_values, norms = 32 * 2 * 4096 * 1024, 65 * 4096
    expected = 2 * (norms + keys_and_values // 8 + (8_030_261_248 - norms - keys_and_values) // 16)
    assert profile((), None, model=llama_8b(), tensor_parallel=16, **GPU).memory["weights"] == expected


@pytest.mark.parametrize(
    ("config", "flags", "status", "words"),
    [
        (tf.RwkvConfig, [], 1, "recurrent state"),
        (tf.RecurrentGemmaConfig, [], 1, "recurrent state"),
        (tf.MptConfig, ["--context", 8192], 0, "limit of 2048"),
        (tf.BloomConfig, ["--kv-cache", "fp8_e5m2"], 2, "int8, int4"),
    ],
)
def test_what_cannot_be_sized_is_named(config, flags, status, words):
    config(num_hidden_layers=3).save_pretrained("model")
    result = cli(
        "profile", "-m", "./model", "--estimate", "--device", "cuda", "--memory", "8GiB", *flags, status=status
    )
    assert words in " ".join(result.stderr.split())


@needs_shared
@pytest.mark.parametrize("number", range(8))
def test_public_start_up_logs(number):
    log = json.loads(LOGS.read_text())[number]
    found, logged = estimated(log), log["logged"]
    assert found.deployment["starts"] == logged.get("starts", True)
    assert abs(found.deployment["kv_cache_bytes"] / GIB - logged["available_kv_gib"]) < 0.05 * log["gpu_gib"]
    if "weights_gib" in logged:
        assert found.memory["weights"] / GIB == pytest.approx(logged["weights_gib"], rel=0.03)


@pytest.mark.parametrize(
    ("gpu", "flags", "reason", "change"),
    [
        ("L4", "", "131,072 tokens needs 16.00 GiB", "--max-model-len"),
        ("L40S", "--gpu-memory-utilization=0.6", "needs 16.00 GiB", "--gpu-memory-utilization 0.7"),
        ("H100", "-tp 3", "32 attention heads", "--tensor-parallel-size 2"),
        ("H100", "--max_num_seqs 64 --max-num-batched-tokens 32", "each sequence", "--max-num-batched-tokens 64"),
        ("H100", "--no-enable-chunked-prefill --max-num-batched-tokens 8K", "(131072)", "--max-num-batched-tokens"),
        ("H100", "--kv-cache-memory-bytes 1G", "room for 1.00 GiB", "--kv-cache-memory-bytes"),
        ("H100", "--kv-cache-memory-bytes 61G", "it lacks", "--kv-cache-memory-bytes 64"),
        ("H100", "-ep", "mixture of experts", "--no-enable-expert-parallel"),
        ("H100", "--block-size 7", "multiple of 16", "--block-size 16"),
        ("T4", "--dtype bfloat16 --max-model-len 2k", "no bfloat16", "--dtype float16 --tensor-parallel-size 2"),
    ],
)
def test_the_change_that_is_advised_starts_it(gpu, flags, reason, change):
    facts = profile((), None, model=llama_8b(), gpu=gpu, vllm_args=flags).deployment
    assert (facts["starts"], reason in facts["reason"], facts["change"][: len(change)]) == (False, True, change)
    assert profile((), None, model="./8b", gpu=gpu, vllm_args=f"{flags} {facts['change']}").deployment["starts"]


@pytest.mark.parametrize(
    ("config", "gpu", "flags", "reason"),
    [
        (tf.DeepseekV32Config, "A100", "-tp 8 -pp 4", "no kernel for sparse latent attention"),
        (tf.Gemma3TextConfig, "H100", "--dtype half", "overflows in float16"),
    ],
)
def test_what_a_model_does_not_run_with(config, gpu, flags, reason):
    config(num_hidden_layers=4).save_pretrained("model")
    assert reason in profile((), None, model="./model", gpu=gpu, vllm_args=flags).deployment["reason"]


def test_without_bfloat16_it_is_float16_but_for_the_models_that_overflow():
    tf.Gemma3TextConfig(num_hidden_layers=2, dtype="bfloat16").save_pretrained("gemma")
    found = [profile((), None, model=model, gpu="T4").precision for model in (llama_8b(dtype="bfloat16"), "./gemma")]
    assert found == ["float16", "float32"]


def test_ranks_cannot_share_a_group_of_weights_and_the_checkpoint_names_its_method():
    model = llama_8b(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 2048})
    assert "the 7 groups" in profile((), None, model=model, gpu="H100", vllm_args="-tp 2").deployment["reason"]
    assert profile((), None, model=model, gpu="H100", vllm_args="-q awq_marlin").deployment["starts"]
    cli("profile", "-m", model, "--gpu", "H100", "--vllm-args", "-q fp8", status=2)
    cli("profile", "-m", llama_8b(), "--gpu", "H100", "--vllm-args", "-q awq", status=2)


def test_layers_that_skip_the_quantized_cache_keep_16_bits():
    flags = "--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0 1 2 3"
    found = profile((), None, model=llama_8b(), gpu="H100", vllm_args=flags)
    assert (found.kv_bytes_per_token["fp8"], flags in found.command) == ((28 + 2 * 4) * 2 * 1024, True)


def test_other_flags_are_named_and_their_values_are_kept_nowhere():
    flags = "vllm serve --api-key SECRET --cpu-offload-gb=4 --max-model-len auto"
    said = cli("profile", "-m", llama_8b(), "--gpu", "nvidia l4", "--vllm-args", flags).stderr
    stored = footer("profile.parquet")
    assert ("--api-key, --cpu-offload-gb" in said, "SECRET" in said + str(stored)) == (True, False)
    assert stored["profile"]["deployment"]["max_concurrency"] == 1
    for wrong in ["--vllm-args", "--max-num-seqs many"], ["--gpu", "H1000"], ["--gpu", "L4", "--memory", "8GiB"]:
        cli("profile", "-m", "./8b", "--estimate", *wrong, status=2)


def test_the_fewest_cards_serve_the_load_and_half_as_many_do_not():
    job = {"model": llama_8b(), "gpu": "L4", "context": 32768, "concurrency": 16}
    formats = profile((), None, **job).deployment["formats"]
    assert [formats[name]["fewest_gpus"] for name in ("bfloat16", "fp8", "int4")] == [8, 4, 2]
    assert [profile((), None, **job, kv_cache="fp8", tensor_parallel=n).deployment["fits"] for n in (2, 4)] == [0, 1]


def test_a_config_with_code_of_its_own_is_read_without_it_or_refused_by_name(tiny_model):
    expected = profile((), None, model=(folder := config_alone(tiny_model("deepseek_v3"))), **GPU).memory
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoConfig": "no.Such"}}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    found = profile((), None, model=folder, concurrency=1, **GPU)
    assert (found.memory, found.command.endswith("--trust-remote-code")) == (expected, True)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "novel", "architectures": ["Novel"]}))
    with pytest.raises(MmtoolError, match="of the type novel"):
        profile((), None, model=folder, concurrency=1, **GPU)


def test_the_hubs_headers_give_the_weights_and_none_is_downloaded(monkeypatch):
    monkeypatch.setattr(Checkpoint, "with_weights", lambda _: pytest.fail("the weights were fetched"))
    found = profile((), None, model="HuggingFaceTB/SmolLM2-135M-Instruct", gpu="H100")
    assert (found.memory["weights"], found.deployment["weights_from"]) == (2 * 134_515_008, "safetensors headers")

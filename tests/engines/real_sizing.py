"""`profile`'s commands and figures, and `calibrate-kv`'s emulated caches, against vLLM's own code."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmtool.core import profile
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.tasks.profile.serving.model import ServedModel
from mmtool.quant.formats import UNSCALED_FP8
from mmtool.quant.vllm_caches import VllmCache
from tests.core.tasks.profile.start_up_logs import LOGS
from tests.helpers import ROOT, needs_shared

VLLM = ROOT / ".peers/vllm"
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def in_vllm(script, *arguments):
    environment = os.environ | PRIVATE | {"VLLM_TARGET_DEVICE": "cpu"}
    subprocess.run([VLLM / "bin/python", Path(__file__).with_name(script), *arguments], env=environment, check=True)


@needs_shared
def test_vllm_accepts_every_command_and_sets_aside_as_much_for_a_sequence():
    jobs = []
    for log in json.loads(LOGS.read_text()):
        if (stated := log["config"].get("quantization_config", {})).get("quant_algo") == "MIXED_PRECISION":
            stated["quantized_layers"] = {
                "lm_head": {"quant_algo": "NVFP4", "group_size": 16}
            }  # the log's copy lacks it
        (folder := Path(log["model"])).mkdir(), (folder / "config.json").write_text(json.dumps(log["config"]))
        model = ServedModel(ModelChoice(folder).find(), torch.bfloat16)
        asked = profile((), None, model=folder, gpu="H100", context=32768, concurrency=16).deployment
        own = profile((), None, model=folder, gpu="L40S", vllm_args="--no-async-scheduling").deployment
        commands = {sizing["fewest_gpus_command"] for sizing in asked["formats"].values()}
        for command in sorted((commands | {asked["vllm_command"], own["vllm_command"]}) - {None}):
            facts = profile((), None, model=folder, gpu="B200", vllm_args=command).deployment
            kind = None if facts["kv_cache"] == "bfloat16" else facts["kv_cache"]
            pools = [pool for layer in model.layers for pool in model.pools(layer, kind, facts["tensor_parallel"])]
            is_plain = facts["starts"] and "pipeline" not in command and not model.is_compressed
            is_plain &= not any(pool.state_bytes for pool in pools)
            ours = facts["kv_cache_bytes"] * facts["context"] / facts["kv_cache_tokens"] if is_plain else 0
            pools = [(pool.token_bytes, pool.window) for pool in pools] * is_plain
            jobs.append({"command": command, "pools": pools, "ours": ours})
    Path("jobs.json").write_text(json.dumps(jobs)), in_vllm("inside_vllm.py", "jobs.json")
    answers = dict(zip((job["command"] for job in jobs), json.loads(Path("jobs.json").read_text()), strict=True))
    print(f"\n{len(jobs)} commands, of which {sum(bool(job['ours']) for job in jobs)} with their cache")  # noqa: T201
    assert [
        (job["command"], job["ours"], answers[job["command"]])
        for job in jobs
        if answers[job["command"]] != pytest.approx(job["ours"], rel=0.01)
    ] == []


@pytest.mark.parametrize("mebibytes", [45, 46])
def test_a_real_start_on_either_side_of_the_limit(mebibytes):
    """A sequence of 2,048 tokens takes 45 MiB, and vLLM never uses its first block."""
    flags = f"--max-model-len 2048 --kv-cache-memory-bytes {mebibytes}M --block-size 32 --enforce-eager"
    facts = profile((), None, model=SMOLLM, gpu="H100", vllm_args=flags).deployment
    command = [VLLM / "vllm", "serve", SMOLLM, *flags.split(), "--gpu-memory-utilization", "0.1"]
    command += ["--uds", "vllm.sock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        line = next(line for line in process.stdout if re.search("KV cache size|To serve at least one", line))
        process.terminate(), process.communicate()
    tokens = re.search(r"size: ([\d,]+) tokens", line)
    assert facts["starts"] == bool(tokens) == (mebibytes == 46)
    assert not tokens or facts["kv_cache_tokens"] == pytest.approx(int(tokens[1].replace(",", "")), abs=32)


@pytest.mark.parametrize("size", [64, 96])
def test_the_emulated_caches_give_back_what_vllms_own_code_does(size):
    states = torch.randn(16, 2, size) * torch.randn(size).exp() + torch.randn(size)
    states[0] = 0
    save_file({"states": states}, "states.safetensors"), in_vllm("vllm_kernels.py", "states.safetensors")
    for name, expected in load_file("states.safetensors").items():
        found = VllmCache(name).restored(0, 0, states, UNSCALED_FP8)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=name)

"""`--engine`, on executables that stand in for the real ones. `make engines` runs those."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from mmtool import core
from tests.helpers import captions, cli, finish, footer, json_rows, paint, paint_folder, rows, start, wait_until


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    Path("bin").mkdir(), Path("gguf").mkdir()
    for program in "vllm", "llama-server":
        Path("bin", program).write_text(
            f'#!/bin/sh\nexec {sys.executable} {Path(__file__).with_name("stand_in.py")} "$@"'
        )
        Path("bin", program).chmod(0o755)
    for name in "Tiny-Q4_K_M", "mmproj-Tiny-Q8_0", "mmproj-Tiny-f16":
        Path(f"gguf/{name}.gguf").write_text(name)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")


LLAMA = "caption", "photos", "-m", "gguf/Tiny-Q4_K_M.gguf", "--engine", "llama.cpp"


def starts():
    return json_rows(Path("starts.jsonl").read_text()) if Path("starts.jsonl").exists() else []


def value(words, flag):
    text = words[words.index(flag) + 1]
    return json.loads(text) if text.startswith("{") else text


def all_have_ended():
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(is_alive(pid) for one in starts() for pid in one["pids"])


def test_vllm_starts_only_when_needed_with_the_jobs_flags_and_profile_prints_the_same(tiny_model):
    expected = paint_folder(3)
    job = "photos", "-m", tiny_model("smolvlm"), "--engine", "vllm", "--precision", "float32", "--batch-size", 8
    job += "--device", "cuda:2,3", "--engine-args", "--enforce-eager --x '$(touch ran); b'"
    cli("caption", *job)
    ((words, environment, _),) = (one.values() for one in starts())
    assert (captions(), Path("ran").exists(), words[-6:-2]) == (
        expected,
        False,
        ["--x", "$(touch ran); b", "--host", "127.0.0.1"],
    )
    wanted = {"--dtype": "float32", "--max-num-seqs": "8", "--tensor-parallel-size": "2"}
    wanted |= {"--mm-processor-kwargs": {"do_image_splitting": False}, "--max-model-len": "512"}
    assert ({flag: value(words, flag) for flag in wanted}, value(words, "--limit-mm-per-prompt")["image"]) == (
        wanted,
        1,
    )
    assert [environment[name] for name in ("CUDA_VISIBLE_DEVICES", "VLLM_NO_USAGE_STATS")] == ["2,3", "1"]
    assert environment["VLLM_API_KEY"] not in str([words, footer()])
    assert [footer()[name] for name in ("engine", "engine_version", "precision")] == ["vllm", "1.2.3", "float32"]
    assert shlex.split(cli("profile", *job).stdout) == ["CUDA_VISIBLE_DEVICES=2,3", "vllm", *words[:-4]]
    assert ("Nothing to do" in cli("caption", "photos").stderr, len(starts())) == (True, 1)
    paint("photos/new.png", 9), cli("caption", "photos")
    assert (value(starts()[1]["words"], "--dtype"), "--x" in starts()[1]["words"]) == ("float32", False)
    assert "--engine was" in cli("caption", "photos", "--engine", "mmtool", status=2).stderr
    wait_until(all_have_ended)


def test_videos_adapters_quantized_weights_and_calibrations_reach_vllms_command(tiny_model):
    def command(*sources, **keywords):
        return shlex.split(core.profile(sources, engine="vllm", **keywords).engine_command)

    paint_folder(1), Path("photos/a.mp4").touch(), shutil.copytree(tiny_model("qwen2_5_vl"), "awq")
    config = json.loads(Path("awq/config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    Path("awq/config.json").write_text(json.dumps(config))
    assert "--engine vllm" in cli("caption", "photos", "-m", "awq", status=1).stderr
    words = command("photos", model="awq", frames=5, max_pixels=10_000)
    assert value(words, "--limit-mm-per-prompt")["image"] == 5
    assert value(words, "--mm-processor-kwargs")["size"]["longest_edge"] == 10_000
    Path("lora").mkdir(), Path("lora/adapter_config.json").write_text('{"base_model_name_or_path": "awq", "r": 24}')
    words = command(model="lora")
    assert (Path(words[2]).name, value(words, "--max-lora-rank"), "adapter=" in value(words, "--lora-modules")) == (
        "awq",
        "32",
        True,
    )
    cli(
        "calibrate-kv",
        "photos/0000.png",
        "-m",
        (model := tiny_model("llava")),
        "--no-eval",
        "--export",
        "vllm",
        "-o",
        "kv",
    )
    words = command(model=model, kv_cache="kv")
    assert (words[2], value(words, "--kv-cache-dtype")) == ("kv/vllm", "fp8")


def test_llama_cpp_gets_the_model_and_its_most_exact_projector():
    expected = paint_folder(2)
    assert "-m gguf --engine llama.cpp" in cli("caption", "photos", "-m", "gguf", status=1).stderr
    cli("caption", "photos", "-m", "gguf", "--engine", "llama.cpp")
    assert (captions(), Path(value(starts()[0]["words"], "--mmproj")).name) == (expected, "mmproj-Tiny-f16.gguf")
    Path("gguf/Tiny-Q4_K_M.gguf").write_text("other weights")
    assert "other settings" in cli("caption", "photos", status=2).stderr
    for path in Path("gguf").glob("mmproj*"):
        path.unlink()
    assert "no mmproj" in cli(*LLAMA, "--overwrite", status=2).stderr


def test_an_engine_that_is_absent_or_fails_says_why(monkeypatch):
    paint_folder(1)
    message = " ".join(cli(*LLAMA, "--engine-args=--too-large", status=1).stderr.split())
    assert "did not start: ValueError: No room for the cache." in message
    assert "root cause" in Path(message.rpartition("Its log is ")[2].removesuffix(".")).read_text()
    wait_until(all_have_ended)
    monkeypatch.setenv("PATH", "")
    assert "brew install" in cli(*LLAMA, status=2).stderr


@pytest.mark.parametrize(("poison", "failed"), [("#000005 once", []), ("#000005", ["photos/0005.png"])])
def test_a_dead_engine_is_started_again_and_only_its_killer_fails(poison, failed):
    expected = paint_folder(12)
    Path("poison").write_text(poison)
    assert "died (RuntimeError: CUDA error" in cli(*LLAMA, status=3 * len(failed)).stderr
    assert (captions(), len(starts())) == (expected | dict.fromkeys(failed), 2 + len(failed))
    assert all("llama.cpp died twice" in row["error"] for row in rows() if row["error"])
    wait_until(all_have_ended)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_ends_with_mmtool_and_the_same_command_finishes(number):
    expected, _ = paint_folder(6), Path("stall").touch()
    process = start(*LLAMA)
    wait_until(lambda: starts() and list(Path().glob(".*journal*")))
    process.send_signal(number), finish(process, status=130 if number == signal.SIGINT else -number)
    wait_until(all_have_ended)
    os.remove("stall"), cli(*LLAMA)
    assert captions() == expected


def test_each_shard_has_an_engine_of_its_own():
    expected = paint_folder(8)
    for process in [start(*LLAMA, "-o", "out/", "--shard", f"{index}/2") for index in range(2)]:
        finish(process)
    assert (captions("out"), len({value(one["words"], "--port") for one in starts()})) == (expected, 2)


def test_a_model_that_needs_its_own_code_is_refused_with_the_command_that_runs_it():
    paint_folder(1), Path("phi").mkdir()
    config = {"model_type": "phi3_v", "auto_map": {"AutoModelForCausalLM": "x.Y"}, "vocab_size": 9, "img_processor": {}}
    Path("phi/config.json").write_text(json.dumps(config))
    advice = shlex.split(cli("caption", "photos", "-m", "phi", status=1).stderr.rpartition("mmtool caption SOURCE")[2])
    cli("caption", "photos", *advice)
    assert {"--trust-remote-code", "auto"} <= set(starts()[0]["words"])

"""The real vLLM and llama.cpp, with SmolVLM-256M. `make engines` builds both, and runs this."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from mmtool import core
from tests.helpers import (
    ROOT,
    SAMPLES,
    SHARED,
    captions,
    cli,
    finish,
    footer,
    needs_shared,
    rows,
    start_afresh,
    wait_until,
)

SMOLVLM, PEERS = "HuggingFaceTB/SmolVLM-256M-Instruct", ROOT / ".peers"
ON_A_CPU = "--enforce-eager --kv-cache-memory-bytes 500000000 --gpu-memory-utilization 0.1 --skip-mm-profiling"
VLLM = "-m", SMOLVLM, "--engine", "vllm", "--engine-args", ON_A_CPU, "--batch-size", 4
ENGINES = {
    "vllm": (*VLLM, "--precision", "float32"),
    "llama.cpp": ("-m", PEERS / "llama.cpp/model", "--engine", "llama.cpp", "--batch-size", 2, "--device", "cpu"),
}
both = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture(autouse=True)
def _on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{PEERS}/vllm:{os.environ['PATH']}:{PEERS}/llama.cpp/bin")
    monkeypatch.delenv("OMP_NUM_THREADS")


def say(text):
    sys.stdout.write(f"\n{text}\n")


@needs_shared
def test_vllms_captions_in_float32_equal_our_own(two_threads):
    job = "caption", SHARED / "data/photos", "--limit", 20, "--max-new-tokens", 48
    cli(*job, *ENGINES["vllm"]), cli(*job, "-m", SMOLVLM, "--precision", "float32", "-o", "own.parquet")
    differing = {
        path: (text, captions()[path]) for path, text in captions("own.parquet").items() if text != captions()[path]
    }
    say(f"vLLM {footer()['engine_version']}: {20 - len(differing)} of 20 are equal. {differing}")
    assert len(differing) <= 2


@both
def test_choices_get_a_label_and_only_measured_shares(engine):
    job = "caption", SAMPLES / "chelsea.png", SAMPLES / "coffee.png", "-p", "What is the main subject?"
    cli(*job, *ENGINES[engine], "--choices", "cat,coffee,vehicle")
    say({row["caption"]: row["probabilities"] for row in rows()})
    assert [text for _, text in sorted(captions().items())] == ["cat", "coffee"]
    assert not any(0 in (row["probabilities"] or {}).values() for row in rows())


@both
def test_a_schema(engine):
    schema = {"type": "object", "properties": {"is_a_cat": {"type": "boolean"}}, "required": ["is_a_cat"]}
    cli("caption", SAMPLES / "chelsea.png", "-p", "Is this a cat?", "--schema", json.dumps(schema), *ENGINES[engine])
    assert rows()[0]["is_a_cat"] in (True, False)


@both
def test_a_killed_engine_is_started_again_and_a_killed_run_leaves_none_and_resumes(engine):
    shutil.copytree(SAMPLES, "photos")
    job = "caption", "photos", *ENGINES[engine], "--batch-size", 1, "--max-new-tokens", 24

    def done():
        try:
            return core.show("captions.parquet")["counts"]["rows"]
        except core.MmtoolError:
            assert process.poll() is None, process.stderr.read()
            return 0

    process = start_afresh(*job)
    wait_until(done)
    (watchdog,) = (child for child in psutil.Process(process.pid).children() if "watchdog" in str(child.cmdline()))
    everyone, before = watchdog.children(recursive=True), done()
    everyone[-1].kill()
    wait_until(lambda: not watchdog.is_running() or watchdog.status() == psutil.STATUS_ZOMBIE)
    wait_until(lambda: done() > before + 1 or process.poll() is not None)
    everyone += psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert "Starting it again" in finish(process, status=-signal.SIGKILL)[1]
    wait_until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in everyone))
    say(cli(*job).stderr)
    assert (len(rows()), "cat" in captions()["photos/chelsea.png"].lower()) == (4, True)


@pytest.mark.skipif(
    "avx512bw" not in Path("/proc/cpuinfo").read_text(), reason="vLLM's fp8 cache needs AVX-512 on a CPU"
)
def test_a_calibrated_fp8_cache():
    cli("calibrate-kv", SAMPLES, "-m", SMOLVLM, "--no-eval", "--export", "vllm", "-o", "kv")
    cli("caption", SAMPLES / "chelsea.png", *VLLM, "--kv-cache", "kv")
    assert "cat" in rows()[0]["caption"].lower()


def test_vllm_loads_the_export_of_a_calibration():
    """With a 16-bit cache, which every CPU build has."""
    cli("calibrate-kv", SAMPLES, "-m", SMOLVLM, "--no-eval", "--export", "vllm", "-o", "kv")
    flags = "--engine-args", f"{ON_A_CPU} --kv-cache-dtype bfloat16"
    cli("caption", SAMPLES / "chelsea.png", *VLLM, "--kv-cache", "kv", "--max-new-tokens", 16, *flags)
    assert "cat" in rows()[0]["caption"].lower()

"""Every command on the pretend GPU, whole and split, against the same command on the CPU."""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from mmtool.core import profile
from mmtool.core.compute.backends import host
from mmtool.core.compute.backends.devices import place_replicas
from mmtool.core.compute.backends.gpu import MpsBackend
from mmtool.core.compute.backends.portable import e4m3_codes_by_arithmetic
from mmtool.core.compute.hardware import Hardware, PrecisionTraits, resolve_precision
from mmtool.core.compute.out_of_memory import is_out_of_memory
from tests import forking, pretend
from tests.captioning import caption
from tests.core.media.test_video import film
from tests.helpers import SAMPLES, SHARED, cli, footer, needs_shared, rows
from tests.scenes import PRITHVI, counts, read, write

pytestmark = pytest.mark.slow

FAMILIES = ["llava", "joycaption", "qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm"]
FAMILIES += ["llava_scaled_rope", "llava_next", "qwen3_5_plain", "florence2"]


def run_there(folder, function, arguments):
    os.chdir(folder)
    pretend.seen.update(operators=set(), devices=set(), largest=0)
    result = function(*arguments)
    lacking = pretend.without_mps_kernel(pretend.seen["operators"])
    assert not lacking, f"MPS has no kernel for {lacking}"
    return result, pretend.seen


def messages(*arguments):
    return cli(*arguments, "--debug", status=(0, 3)).stderr


@pytest.fixture(scope="module")
def on_device():
    """Calls a function in the process that has the device. Gives its result, and what the device saw."""
    with ProcessPoolExecutor(1, forking.context, pretend.install) as pool:
        yield lambda function, *arguments: pool.submit(run_there, Path.cwd(), function, arguments).result(300)


def add_across_devices():
    return torch.ones(2, device="pretend:0") + torch.ones(2, device="pretend:1")


def take():
    torch.ones(2, device="pretend:0").take(torch.tensor([0], device="pretend:0"))


def test_the_device_catches_what_it_should(on_device):
    with pytest.raises(AssertionError, match="got tensors on"):
        on_device(add_across_devices)
    with pytest.raises(AssertionError, match="take"):
        on_device(take)


@pytest.mark.parametrize("name", FAMILIES)
def test_captions_equal_the_cpus_on_one_device_and_split(name, tiny_model, pictures, on_device):
    film("a.mp4", 6)
    sources = [f"{pictures}/0.png", f"{pictures}/1.png", *([] if name in ("joycaption", "florence2") else ["a.mp4"])]
    job = tiny_model(name), *sources, "--frames", 2, "--max-new-tokens", 5, "--repetition-penalty", 1.3, "--debug"
    expected = caption(*job)[0]
    for device, used in ("cuda:1", {"pretend:1"}), ("cuda:0,1", {"pretend:0", "pretend:1"}):
        (found, _), seen = on_device(caption, *job, "--device", device)
        assert found == expected
        assert seen["devices"] - {"cpu"} == used


@needs_shared
def test_tarsier_is_split(on_device):
    job = SHARED / "checkpoints/tarsier/tarsier-tiny", SAMPLES / "rocket.jpg", "--max-new-tokens", 5
    assert on_device(caption, *job, "--device", "cuda:1,0")[0][0] == caption(*job)[0]


def test_the_sampler_and_a_schema(tiny_model, pictures, on_device):
    Path("schema.json").write_text('{"properties": {"a": {"type": "boolean"}}, "required": ["a"]}')
    job = tiny_model("llava"), pictures, "--max-new-tokens", 16, "--device", "cuda:0"
    assert on_device(caption, *job, "--schema", "schema.json")[0][0] == caption(*job[:-2], "--schema", "schema.json")[0]
    sampled = [on_device(caption, *job, "--temperature", 3, "--top-p", 0.9, "--seed", seed)[0][0] for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_calibration_and_its_cache(kind, tiny_model, pictures, on_device):
    job = "calibrate-kv", pictures, "-m", tiny_model("llava"), "--format", kind, "--max-new-tokens", 2
    cli(*job, "--precision", "float32", "-o", "cpu")
    on_device(messages, *job, "--precision", "float32", "-o", "gpu", "--device", "cuda:0")
    scales = [pq.read_table(f"{own}/scales.parquet")["k_scale"].to_pylist() for own in ("cpu", "gpu")]
    np.testing.assert_allclose(*scales, rtol=1e-4)
    job = tiny_model("llava"), pictures, "--limit", 2, "--kv-cache", "cpu", "--max-new-tokens", 6
    assert on_device(caption, *job, "--device", "cuda:0,1")[0][0] == caption(*job)[0]


@needs_shared
@pytest.mark.parametrize("model", [PRITHVI / "a-flood-upernet", PRITHVI / "b-burnscars-unet", "mndwi"])
def test_segment(model, on_device):
    job = "segment", write("a.tif", counts(6, 90, 100)), "-m", model, "--precision", "float32", "--tile", 128
    cli(*job, "-o", "cpu.parquet", "--masks", "cpu")
    _, seen = on_device(messages, *job, "-o", "gpu.parquet", "--masks", "gpu", "--device", "cuda:0")
    masks = [read(rows(f"{own}.parquet")[0]["mask_path"]) for own in ("cpu", "gpu")]
    assert (masks[0] == masks[1]).mean() > 0.999
    assert model == "mndwi" or "pretend:0" in seen["devices"]


def test_a_small_job_takes_a_small_cache_and_profile_runs(tiny_model, pictures, on_device):
    job = "-m", tiny_model("llava"), "--max-new-tokens", 1000, "--schema", "schema.json", "--device", "cuda:0,1"
    Path("schema.json").write_text('{"type": "boolean"}')
    _, seen = on_device(messages, "caption", pictures, "--limit", 3, *job)
    assert footer()["precision"] == "float16"  # the device claims to be older than Ampere
    assert seen["largest"] <= 4 * 1088 * 2 * 12 * 2  # slots x positions x heads x head size x bytes
    assert "Peak at batch 2" in on_device(messages, "profile", *job, "--batch-size", 2)[0]


def test_gemma_3_gets_float32_before_ampere(tiny_model, pictures, on_device):
    on_device(messages, "caption", pictures, "-m", tiny_model("gemma3"), "--max-new-tokens", 1, "--device", "cuda:0")
    assert footer()["precision"] == "float32"


def test_an_estimate_gives_each_devices_share(tiny_model):
    def estimate(device):
        return profile((), None, model=tiny_model("llava"), estimate=True, device=device, memory="8GiB", batch_size=4)

    whole, split = estimate("cuda"), estimate("cuda:0,1")
    assert [own["device"] for own in split.devices] == ["cuda:0", "cuda:1"]
    for name, total in {"layers": 3, "weights": whole.memory["weights"]}.items():
        assert sum(own[name] for own in split.devices) == total
    assert sum(own["kv_bytes_per_token"] for own in split.devices) == whole.kv_bytes_per_token["bfloat16"]
    peaks = [own["predicted_peak_bytes"] for own in split.devices]
    assert max(peaks) <= split.rows[0]["predicted_peak_bytes"] < whole.rows[0]["predicted_peak_bytes"]


def test_several_devices_are_refused_where_they_cannot_be_used(tiny_model, swatch):
    assert "Name one --device" in cli("calibrate-kv", "--device", "cuda:0,1", status=2).stderr
    assert "--shard" in cli("segment", write("a.tif", counts()), "--device", "cuda:0,1", status=2).stderr
    assert "twice" in swatch.caption(SAMPLES, "--device", "cuda:0,0", status=2).stderr


def test_a_clusters_older_gpus_get_float16():
    def precision(kind, traits):
        placed = place_replicas("auto", {"node": {"CPU": 4, "GPU": 1, f"accelerator_type:{kind}": 1}})
        hardware = Hardware("cuda", on_remote_gpus=True, remote_bfloat16=placed.has_bfloat16)
        return resolve_precision(hardware, None, lambda: traits)

    plain, gemma = PrecisionTraits(), PrecisionTraits(overflows_float16=True)
    assert [precision("A100", plain), precision("T4", plain), precision("T4", gemma)] == [
        "bfloat16",
        "float16",
        "float32",
    ]


def test_mps_keeps_to_metals_limit(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 3000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1000)
    assert MpsBackend(torch.device("mps")).free_memory() == 2000


def test_mps_empties_its_caches_when_they_have_grown(monkeypatch):
    held, emptied = [1 << 30], []
    monkeypatch.setattr(host, "used_memory", lambda: 0)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: held[0])
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1 << 29)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(held.pop()) or held.append(1 << 30))
    backend = MpsBackend(torch.device("cpu"))
    for _ in range(7):
        backend.send(torch.ones(1))
        held[0] += 1 << 30
    assert (emptied, backend.peak_memory()) == ([4 << 30] * 2, 4 << 30)


def test_auto_never_runs_a_bfloat16_checkpoint_in_float16(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    traits = [PrecisionTraits.of(config) for config in ({"text_config": {"dtype": "bfloat16"}}, {"dtype": "float16"})]
    assert [resolve_precision(Hardware("mps"), None, lambda one=one: one) for one in traits] == ["bfloat16", "float16"]
    assert resolve_precision(Hardware("mps", "float16"), None, lambda: traits[0]) == "float16"


@pytest.mark.parametrize("text", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling", "Invalid buffer size: 18 GB"])
def test_a_librarys_failure_to_allocate_is_out_of_memory(text):
    assert (is_out_of_memory(RuntimeError(text)), is_out_of_memory(RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED"))) == (
        True,
        False,
    )


def test_transformers_is_never_left_to_fetch_kernels(tiny_model, monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.PreTrainedModel.set_use_kernels", lambda _, wanted, *__: asked.append(wanted))
    cli("caption", SAMPLES / "coffee.png", "-m", tiny_model("llava"), "--max-new-tokens", 1)
    assert asked == [False]


def test_fp8_by_arithmetic_equals_torchs_for_every_half_precision_value():
    values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.float16).float()
    values = values[values.abs() <= 448]
    values = torch.cat([values, values.nextafter(torch.tensor(0.0))])  # the ties, and just beside them
    assert torch.equal(e4m3_codes_by_arithmetic(values), values.to(torch.float8_e4m3fn).view(torch.int8))

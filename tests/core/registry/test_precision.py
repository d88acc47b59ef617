"""`auto` takes a reduced precision only for a checkpoint that is measured to be accurate in it."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmtool.core.compute.backends import cpu
from mmtool.core.compute.backends.base import STREAMED
from mmtool.core.compute.runtime import Runtime
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry import precision
from mmtool.core.registry.family import Family
from mmtool.core.registry.registry import registry
from mmtool.models.base import samples
from mmtool.models.base.tuned import Tuned
from mmtool.models.prithvi.family import Prithvi
from tests.helpers import SAMPLES, cli, footer, needs_avx2, needs_shared, rows
from tests.reference import Reference
from tests.scenes import FLOOD, SPAIN, segment_one

pytestmark = needs_avx2
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def proofs(monkeypatch):
    """Tiny models are proved too, and afresh. Gives the precisions that were measured."""
    measured, measure = [], precision.measure_divergence
    monkeypatch.setattr(precision, "FEWEST_BYTES", 0)
    monkeypatch.setattr(precision, "_METHOD", str(Path.cwd()))
    monkeypatch.setattr(
        precision, "measure_divergence", lambda *given: measured.append(given[2].precision) or measure(*given)
    )
    return measured


def with_outliers(model, factor):
    """The same function, in which one channel of each MLP is `factor` times as large and its weights as small."""
    folder = shutil.copytree(ModelChoice(model).find().with_weights(), Path(f"outliers-{factor}"))
    weights = load_file(folder / "model.safetensors")
    for name in (name for name in weights if name.endswith("up_proj.weight")):
        weights[name][::64] *= factor
        weights[name.replace("up_proj", "down_proj")][:, ::64] /= factor
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_the_verdict_is_measured_once_printed_once_and_recorded(tiny_model, proofs, monkeypatch):
    monkeypatch.setattr(Tuned, "kl_limit", 0.1)  # a tiny random model's answers are sensitive
    job = "caption", SAMPLES, "-m", tiny_model("smolvlm_wide"), "--max-new-tokens", 2
    messages = cli(*job, "--limit", 1).stderr
    kl = footer()["int8_kl"]
    assert (footer()["precision"], 0 < kl < 0.1) == ("int8", True)
    assert f"Its KL is {kl:g}: int8 is within" in messages
    assert "KL" not in cli(*job).stderr + cli(*job, "-o", "other.parquet", "--detail", "high", "-p", "Hi").stderr
    assert (footer()["int8_kl"], footer("other.parquet")["int8_kl"], len(rows()), proofs) == (kl, kl, 4, ["int8"])


@pytest.mark.slow
def test_real_weights_pass_and_the_same_function_with_planted_outliers_fails():
    job = "caption", SAMPLES / "chelsea.png", "--max-new-tokens", 8, "--device", "cpu"
    cli(*job, "-m", SMOLVLM, "-o", "plain.parquet")
    messages = cli(*job, "-m", with_outliers(SMOLVLM, 4096)).stderr
    assert "int8 is not used" in messages
    assert "float32 on cpu, as int8 failed its proof" in messages
    assert footer("plain.parquet")["int8_kl"] < Tuned.kl_limit < footer()["int8_kl"]
    assert (footer("plain.parquet")["precision"], footer()["precision"]) == ("int8", "float32")
    assert "cat" in rows()[0]["caption"].lower()


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen3_vl", "llava_partial_rope"])
@torch.inference_mode()
def test_the_streamed_reference_gives_transformers_logits(tiny_model, name):
    checkpoint = ModelChoice(tiny_model(name)).find()
    family = registry.family_for(checkpoint, Family).with_defaults(checkpoint)
    family.load(Runtime(torch.device("cpu"), "float32", kernels=STREAMED))
    answer, reference = torch.arange(20, 26), Reference(tiny_model(name))
    found = family.predict_samples([torch.nn.functional.one_hot(answer)] * 6)[0]
    inputs = reference.inputs([samples.sample_photo("coffee.png")], "Write a short caption for this image.")
    output = reference.model(**inputs, use_cache=True)
    expected = [output.logits[0, -1]]
    expected += [reference.model(input_ids=token.view(1, 1), cache=output.cache).logits[0, -1] for token in answer[:-1]]
    torch.testing.assert_close(found, torch.stack(expected), atol=2e-3, rtol=1e-3)


def test_a_model_off_the_tuned_path_or_too_small_to_gain_stays_in_float32(tiny_model, proofs, monkeypatch):
    cli("caption", SAMPLES, "-m", tiny_model("llava_scaled_rope"), "--max-new-tokens", 1, "-o", "scaled.parquet")
    monkeypatch.setattr(precision, "FEWEST_BYTES", 4 << 20)
    cli("caption", SAMPLES, "-m", tiny_model("llava"), "--max-new-tokens", 1)
    for made in footer(), footer("scaled.parquet"):
        assert (made["precision"], "int8_kl" in made) == ("float32", False)
    assert proofs == ["int8"]


def test_a_proof_keeps_to_the_budget_and_an_estimate_runs_none(tiny_model, proofs):
    model = "-m", tiny_model("smolvlm_wide")
    assert "Loading the model needs" in cli("caption", SAMPLES, *model, "--memory", "100MiB", status=1).stderr
    assert "This assumes" in cli("profile", *model, "--estimate", "-o", "-").stderr
    assert "It does not fit" in cli("profile", *model, "--memory", "100MiB", "-o", "-").stderr
    assert proofs == []


@needs_shared
@pytest.mark.parametrize(
    ("limit", "expected", "measured"), [(1, "int8", ["int8"]), (0, "float32", ["int8", "bfloat16"])]
)
def test_prithvi_is_proved_on_its_class_probabilities(proofs, limit, expected, measured, monkeypatch):
    monkeypatch.setattr(Prithvi, "kl_limit", limit)
    monkeypatch.setattr(cpu, "bfloat16_unit", lambda: "AVX-512")
    segment_one(SPAIN, "--tile", 224, model=FLOOD)
    made = footer("segments.parquet")
    assert (made["precision"], proofs, made["int8_kl"] > 0) == (expected, measured, True)

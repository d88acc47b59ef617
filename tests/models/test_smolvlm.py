"""SmolVLM with its real weights."""

from pathlib import Path

import av
import pytest
import torch
from PIL import Image

from mmtool.core.compute.hardware import Hardware
from mmtool.core.flags.caption import DEFAULT_PROMPT
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry import precision
from mmtool.models.idefics3 import Idefics3
from tests.core.media.test_video import video_answer
from tests.helpers import SAMPLES, SMOLVLM, cli, footer, needs_avx2, rows
from tests.reference import Reference, answer_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference():
    return Reference(SMOLVLM)


def test_float32_equals_transformers(reference):
    path = SAMPLES / "chelsea.png"
    result = cli("caption", path, "-m", SMOLVLM, "--precision", "float32", "--max-new-tokens", 24, "--no-stop-on-loop")
    inputs = reference.inputs([Image.open(path)], DEFAULT_PROMPT, do_image_splitting=False)
    assert answer_of(rows()[0]) == reference.answer(inputs, 24)
    assert "cat" in rows()[0]["caption"]
    assert "falls back" not in result.stderr
    assert len(footer()["revision"]) == 40


def test_high_detail_is_the_models_own_tiling(reference):
    image = Image.open(SAMPLES / "coffee.png")
    family = Idefics3(ModelChoice(SMOLVLM).find(), "high")
    visual, expected = family.process_images([image]), reference.inputs([image], "Hi")
    assert visual.pixels["pixel_values"].shape[1] == 13
    assert visual.pixels["pixel_values"].equal(expected["pixel_values"])
    assert family.prompt(visual, "Hi", None).ids == expected["input_ids"][0].tolist()


def test_a_video_in_float32_equals_transformers():
    model = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=1, width=320, height=240)
        for name in ["chelsea.png"] * 35 + ["rocket.jpg"] * 35:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(SAMPLES / name).resize((320, 240)))))
        container.mux(stream.encode())
    cli("caption", "a.mp4", "-m", model, "--precision", "float32", "--frames", 2, "-p", "Go", "--max-new-tokens", 12)
    assert answer_of(rows()[0]) == video_answer(Reference(model), "a.mp4", [0, 69], 12)


@needs_avx2
def test_a_boolean_schema_keeps_the_plain_answer():
    Path("schema.json").write_text('{"type": "boolean"}')
    job = "-m", SMOLVLM, "-p", "Is there an animal in this photo?", "--schema", "schema.json"
    cli("caption", SAMPLES / "chelsea.png", SAMPLES / "coffee.png", *job)
    assert [row["answer"] for row in rows()] == [True, False]


@needs_avx2
def test_auto_picks_int8():
    cli("caption", SAMPLES / "chelsea.png", "-m", SMOLVLM, "--device", "cpu", "--max-new-tokens", 12)
    assert footer()["precision"] == "int8"
    assert "cat" in rows()[0]["caption"]


@needs_avx2
def test_a_float32_output_stays_float32_where_auto_would_pick_int8(tiny_model, monkeypatch):
    monkeypatch.setattr(precision, "_divergence", lambda *_: 0.0)
    command = (
        "caption",
        SAMPLES / "chelsea.png",
        "-m",
        tiny_model("smolvlm"),
        "--device",
        "cpu",
        "--max-new-tokens",
        2,
    )
    assert "(int8 on cpu)" in cli(*command, "-o", "auto.parquet").stderr
    Path("empty.jpg").touch()
    cli("caption", "empty.jpg", *command[2:], "--precision", "float32", status=3)
    assert "(float32 on cpu)" in cli(*command).stderr


@needs_avx2
@pytest.mark.usefixtures("two_threads")
@torch.inference_mode()
def test_features_do_not_depend_on_the_images_that_are_encoded_beside_them(tiny_model):
    family = Idefics3(ModelChoice(tiny_model("smolvlm_wide")).find(), "low")
    family.load(Hardware("cpu", "int8").runtime("int8"))
    assert family.lanes(family.runtime) == 2
    images = [Image.open(SAMPLES / name).convert("RGB") for name in ("chelsea.png", "coffee.png")]
    alone, *together = (family.process_images([image]) for image in [images[0], *images])
    family.encode([alone])
    family.encode(together)
    assert torch.equal(alone.features, together[0].features)
    assert not torch.equal(alone.features, together[1].features)

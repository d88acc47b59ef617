"""`--max-pixels` and `--detail low`, on the image processors of transformers."""

import pytest
import transformers as tf
from PIL import Image

from mmtool.core import profile
from mmtool.models.base.image_size import ImageSize
from mmtool.quant import calibrate_kv
from tests.captioning import caption
from tests.helpers import cli
from tests.reference import Reference

CAP = 600 * 600
VARYING = {
    "Qwen2VL": {},
    "Glm4v": {},
    "Idefics3": {},
    "GotOcr2": {"crop_to_patches": True},
    "Cohere2Vision": {},
    "Llama4": {},
    "Lfm2Vl": {},
    "MiniCPMV4_6": {},
    "Gemma4": {},
    "PerceptionLM": {},
    "Pixtral": {},
    "LlavaNext": {},
    "Molmo2": {},
}


def processor_of(name, **options):
    return getattr(tf, f"{name}ImageProcessor")(**options)


def pixels_seen(processor, size):
    made = processor([size.fitted(Image.new("RGB", (1600, 1200)))], return_tensors="pt", **size.options)
    return made["pixel_values"].numel() // (3 * getattr(processor, "temporal_patch_size", 1))


@pytest.mark.parametrize("name", VARYING)
def test_max_pixels_caps_every_processor_that_can_vary(name):
    processor = processor_of(name, **VARYING[name])
    capped = ImageSize().capped(processor, CAP)
    assert pixels_seen(processor, capped) < pixels_seen(processor, ImageSize())
    assert pixels_seen(processor, capped) <= CAP + 512 * 512  # a thumbnail may come on top


@pytest.mark.parametrize(
    ("name", "warns"), [("MiniCPMV4_6", False), ("CLIP", False), ("Pixtral", True), ("Mllama", True), ("Llama4", True)]
)
def test_low_detail_warns_where_it_can_do_nothing(name, warns, caplog):
    size = ImageSize.for_detail(processor := processor_of(name), "low")
    assert ("cannot be switched off" in caplog.text) == warns
    assert (pixels_seen(processor, size) < pixels_seen(processor, ImageSize())) == (name == "MiniCPMV4_6")


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5_plain"])
def test_capped_captions_equal_generate(name, tiny_model, pictures):
    reference, options = Reference(tiny_model(name)), {"size": {"shortest_edge": 56 * 56, "longest_edge": 6000}}
    found, _ = caption(tiny_model(name), f"{pictures}/3.png", "--max-pixels", 6000, "--max-new-tokens", 12)
    ((path, prompt),) = found
    inputs = reference.inputs([Image.open(path)], prompt, **options)
    assert inputs["input_ids"].shape[1] < reference.inputs([Image.open(path)], prompt)["input_ids"].shape[1]
    assert found[path, prompt] == reference.answer(inputs, 12)


def test_profile_and_calibrate_kv_take_it_too(tiny_model, pictures):
    def sizes(**cap):
        options = {"model": tiny_model("qwen3_vl"), "max_new_tokens": 1, **cap}
        report = calibrate_kv(f"{pictures}/3.png", f"kv{len(cap)}", no_eval=True, **options)
        return report["calibration"]["tokens"], profile((), None, estimate=True, **options).memory["prefill"]

    assert all(capped < whole for capped, whole in zip(sizes(max_pixels=4096), sizes(), strict=True))


def test_a_cap_that_changes_nothing_says_so(tiny_model, pictures):
    assert "--max-pixels changes nothing" in caption(tiny_model("llava"), pictures, "--max-pixels", 4096)[1]
    assert "width x height" in cli("caption", pictures, "--max-pixels", 1024, status=2).stderr

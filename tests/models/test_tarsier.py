"""Against the outputs of the authors' own code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mmtool.core import CaptionFamily, ImageFeatures, caption
from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.media.images import padded
from mmtool.core.registry.registry import registry
from tests.helpers import SHARED, cli, json_rows, needs_shared

pytestmark = needs_shared

FIXTURES = SHARED / "checkpoints/tarsier"
CLIP = FIXTURES / "tarsier-tiny"
CASES = ["one_image", "other_image", "two_images", "two_images_swapped", "one_image_padded"]


def loaded(folder):
    checkpoint = ModelChoice(folder).find()
    family = registry.family_for(checkpoint, CaptionFamily)(checkpoint, "low")
    family.load(Hardware("cpu").runtime("float32"))
    return family


def expected(folder, name):
    arrays = np.load(folder / "expected.npz")
    case = json.loads((folder / "expected.json").read_text())["cases"][name]
    return case | {key.split("__")[1]: arrays[key] for key in arrays if key.startswith(f"{name}__")}


def changed(**changes):
    folder = Path(shutil.copytree(CLIP, "model", copy_function=shutil.copyfile))
    folder.chmod(0o755)
    (folder / "config.json").write_text(json.dumps(json.loads((CLIP / "config.json").read_text()) | changes))
    return folder


@torch.inference_mode()
def features_of(family, images):
    visual = registry.process(family, images)
    family.encode([visual])
    return visual


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("model", ["tarsier-tiny", "tarsier-tiny-siglip"])
def test_logits_tokens_and_text_match_the_authors(model, name):
    folder = FIXTURES / model
    case, family = expected(folder, name), loaded(folder)
    text = case["prompt"].partition("\n")[2].removesuffix(" ASSISTANT: ")
    paths = [str(folder / image) for image in case["images"]]
    images = [Image.open(path) for path in paths]
    pads = case["square"] != "stretch"
    visual = features_of(family, [padded(image, family.mean_colour) for image in images] if pads else images)
    with torch.inference_mode():
        prompt = family.prompt(visual, text, None)
        logits = family.prefill([prompt]).logits[0]
    assert len(prompt.ids) == case["merged_length"]
    assert np.abs(logits.numpy() - case["last_logits"]).max() <= 1e-4

    Path("list.jsonl").write_text(json.dumps({"images": paths}))
    options = ["-p", text, "--max-new-tokens", 12, "--precision", "float32", *["--pad"] * pads]
    result = cli("caption", "list.jsonl", "-m", folder, "-o", "-", *options)
    assert json_rows(result.stdout)[0]["caption"] == case["greedy_text"]
    assert "falls back" not in result.stderr

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(family), "detokenize", lambda _, tokens: json.dumps(list(tokens)))
        row = caption([images], None, model=folder, prompt=text, max_new_tokens=12, pad=pads, precision="float32").rows[
            0
        ]
    assert json.loads(row["caption"]) == case["greedy_tokens"].tolist()


@pytest.mark.parametrize("name", ["one_image", "two_images"])
def test_the_api_takes_the_authors_tensors(name):
    case = expected(CLIP, name)
    text = case["prompt"].partition("\n")[2].removesuffix(" ASSISTANT: ")
    projected = torch.tensor(case["projected"])
    inputs = [torch.tensor(case["pixel_values"]), projected, projected.flatten(0, 1), ImageFeatures(case["projected"])]
    summary = caption(inputs, None, model=CLIP, prompt=text, max_new_tokens=12, precision="float32")
    assert [row["caption"] for row in summary.rows] == [case["greedy_text"]] * 4


def test_the_tower_is_cut_after_the_layer_that_is_read():
    assert len(loaded(CLIP).model.model.vision_tower.encoder.layers) == 2


@pytest.mark.parametrize("bias", [True, False])
def test_several_layers_and_either_projector_match_llava(bias):
    from transformers import LlavaForConditionalGeneration

    folder = changed(vision_feature_layer=[-3, -1], multimodal_projector_bias=bias)
    weights = load_file(CLIP / "model.safetensors")
    weights["multi_modal_projector.linear_1.weight"] = (
        torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) / 8
    )
    kept = {name: value for name, value in weights.items() if bias or not ("projector" in name and "bias" in name)}
    save_file(kept, folder / "model.safetensors")
    pixels = torch.tensor(expected(CLIP, "one_image")["pixel_values"])
    theirs = LlavaForConditionalGeneration.from_pretrained(folder).model.get_image_features(pixels).pooler_output[0]
    assert torch.allclose(features_of(loaded(folder), [Image.open(CLIP / "image_a.png")]).features, theirs, atol=1e-4)


def test_several_layers_with_a_narrow_projector_read_the_deepest():
    features = features_of(loaded(changed(vision_feature_layer=[1, -2])), [Image.open(CLIP / "image_a.png")]).features
    assert np.abs(features.numpy() - expected(CLIP, "one_image")["projected"][0]).max() <= 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vision_feature_select_strategy": "full"}, "37 features, which do not fit its 6 x 6 grid"),
        ({"text_config": {"model_type": "qwen2_vl"}}, "is a Tarsier2 model"),
        ({"image_new_idx": 32003}, "needs a token id for image_new_idx"),
        ({"vision_feature_layer": -9}, "its tower has 3 layers"),
    ],
)
def test_checkpoints_that_cannot_be_right_are_refused(changes, message):
    assert message in cli("caption", CLIP / "image_a.png", "-m", changed(**changes), status=1).stderr

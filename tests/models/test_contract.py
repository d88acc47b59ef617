"""What every vision-language family must do, checked against transformers."""

import shutil
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from mmtool import core
from mmtool.core import CaptionFamily
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.registry import registry
from mmtool.core.run.prefetch import Prefetcher
from mmtool.models.idefics3 import _SideBySide
from tests.captioning import SIZES, caption
from tests.forcing import loaded_family
from tests.helpers import cli, json_rows, needs_avx2
from tests.reference import Reference, answer_of

TUNED = ["llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm"]
FALLING_BACK = ["llava_next", "llava_scaled_rope"]
PROMPTS = ["What is this?", "Say much more about the picture, please."]


def family_of(model, detail):
    checkpoint = ModelChoice(model).find()
    return registry.family_for(checkpoint, CaptionFamily)(checkpoint, detail)


@pytest.mark.parametrize("name", TUNED + FALLING_BACK)
@pytest.mark.slow
def test_captions_equal_generate_at_any_batch_size(name, tiny_model, pictures):
    reference = Reference(tiny_model(name))
    expected = {
        (str(path), prompt): reference.answer(reference.inputs([Image.open(path)], prompt), 30)
        for path in Path(pictures).iterdir()
        for prompt in PROMPTS
    }
    assert len({answer[0] for answer in expected.values()}) > len(SIZES), "the captions should tell the inputs apart"
    assert len({answer[2] for answer in expected.values()}) > 1, "slots should be freed at different times"
    for size in (1, 3, "auto"):
        arguments = (pictures, "-p", PROMPTS[0], "-p", PROMPTS[1], "--detail", "high", "--batch-size", size)
        found, messages = caption(tiny_model(name), *arguments)
        assert found == expected
        assert ("falls back to batched `generate`" in messages) == (name in FALLING_BACK)


@pytest.mark.parametrize("name", ["llava", "llava_next"])
def test_system_prompt_and_repetition_penalty_equal_generate(name, tiny_model, pictures):
    reference = Reference(tiny_model(name))
    found, _ = caption(tiny_model(name), pictures, "--system", "Be brief.", "--repetition-penalty", 1.7)
    assert len(found) == len(SIZES)
    for (path, prompt), answer in found.items():
        inputs = reference.inputs([Image.open(path)], prompt, "Be brief.")
        assert answer == reference.answer(inputs, 30, repetition_penalty=1.7)


@pytest.mark.parametrize("name", ["qwen3_vl", "llava_next"])
def test_a_sampled_caption_depends_on_the_seed_and_not_on_order_or_batch(name, tiny_model, pictures):
    paths = sorted(Path(pictures).iterdir())
    sampling = ("--temperature", 3, "--top-p", 0.9, "--seed")
    first, _ = caption(tiny_model(name), *paths, *sampling, 1)
    assert caption(tiny_model(name), *reversed(paths), "--batch-size", 2, *sampling, 1)[0] == first
    assert caption(tiny_model(name), *paths, *sampling, 2)[0] != first


@pytest.mark.parametrize("name", TUNED)
def test_the_dummy_input_is_the_worst_case(name, tiny_model):
    family = family_of(tiny_model(name), "high")

    def positions(image):
        return family.positions(registry.process(family, [image]))

    assert (
        0 < max(positions(Image.new("RGB", size)) for size in [*SIZES, (2000, 1500)]) <= positions(family.dummy_input())
    )


@pytest.mark.parametrize("name", TUNED)
def test_text_that_spells_a_control_token_stays_text(name, tiny_model):
    family = family_of(tiny_model(name), "low")
    visual = registry.process(family, [Image.new("RGB", (60, 60))])
    text = "Is <image><boi> or </s><turn> written here?"
    prompt, usual = family.prompt(visual, text, None), family.prompt(visual, "x", None)
    controls = set(family.processor.tokenizer.added_tokens_decoder)
    assert [i for i in prompt.ids if i in controls] == [i for i in usual.ids if i in controls]
    assert text in family.detokenize(prompt.ids)


@pytest.mark.parametrize("name", TUNED)
def test_half_precision_runs(name, tiny_model, pictures):
    found, _ = caption(tiny_model(name), pictures, "--precision", "bfloat16", "--max-new-tokens", 4)
    assert len(found) == len(SIZES)


def test_several_prompts_share_one_vision_pass(tiny_model, pictures, monkeypatch):
    from transformers import LlavaModel

    seen, original = [], LlavaModel.get_image_features

    def counting(self, pixel_values, **options):
        seen.append(len(pixel_values))
        return original(self, pixel_values=pixel_values, **options)

    monkeypatch.setattr(LlavaModel, "get_image_features", counting)
    found, _ = caption(tiny_model("llava"), pictures, "-p", "a", "-p", "b", "-p", "c", "--batch-size", 2)
    assert (len(found), sum(seen)) == (3 * len(SIZES), len(SIZES))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.slow
def test_each_core_encodes_an_image_of_its_own(tiny_model, pictures, monkeypatch):
    threads, through = [], _SideBySide._through

    def watched(self, *arguments):
        threads.append(threading.current_thread())
        return through(self, *arguments)

    monkeypatch.setattr(_SideBySide, "_through", watched)
    alone, _ = caption(tiny_model("smolvlm"), pictures, "--batch-size", 1)
    assert set(threads) == {threading.current_thread()}
    pop = Prefetcher._pop
    monkeypatch.setattr(Prefetcher, "_pop", lambda self, _: pop(self, 60))  # as if decoding were always ahead
    threads.clear()
    assert caption(tiny_model("smolvlm"), pictures, "--batch-size", 2)[0] == alone
    assert [thread is threading.current_thread() for thread in threads] == [False] * 4 + [True]


def test_a_prompt_past_the_context_is_reported_with_the_numbers(tiny_model, pictures):
    result = cli("caption", pictures, "-m", tiny_model("llava"), "-o", "-", "-p", "x" * 3000, "--limit", 1, status=3)
    assert "takes 3,034 positions and the model's context is 2,048" in json_rows(result.stdout)[0]["error"]


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "llava_scaled_rope"])
@pytest.mark.slow
def test_float32_is_exact_whatever_the_files_hold_and_the_config_claims(name, stored, tiny_model, pictures):
    model = shutil.copytree(tiny_model(name), Path("model"))
    weights = load_file(model / "model.safetensors")
    save_file(
        {key: value.to(getattr(torch, stored), copy=True) for key, value in weights.items()},
        model / "model.safetensors",
    )
    (model / "config.json").write_text((model / "config.json").read_text().replace('"float32"', '"bfloat16"'))
    reference = Reference(model)
    for (path, prompt), answer in caption(model, pictures, "--detail", "high", "--limit", 2)[0].items():
        assert answer == reference.answer(reference.inputs([Image.open(path)], prompt), 30)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_several_images_after_a_long_shared_prefix_equal_generate(name, tiny_model, pictures):
    """The prefix is longer than Gemma's sliding window. The second item takes it from the prefix cache."""
    groups = [[Image.open(f"{pictures}/{number}.png") for number in numbers] for numbers in ([0, 1], [2], [3, 4, 0])]
    options = {
        "prompt": "Hi",
        "system": "Be brief. " * 4,
        "max_new_tokens": 12,
        "detail": "high",
        "precision": "float32",
    }
    found, reference = (
        core.caption(groups, None, model=tiny_model(name), batch_size=1, **options).rows,
        Reference(tiny_model(name)),
    )
    assert list(map(answer_of, found)) == [
        reference.answer(reference.inputs(own, "Hi", options["system"]), 12) for own in groups
    ]


def test_constants_are_not_rounded_to_the_type_of_the_files(tiny_model):
    model = shutil.copytree(tiny_model("gemma3"), Path("model"))
    weights = load_file(model / "model.safetensors")
    save_file({key: value.bfloat16() for key, value in weights.items()}, model / "model.safetensors")
    (model / "generation_config.json").write_text('{"min_new_tokens": 1}')
    family = loaded_family(model, "float32")
    assert family.fallback_reason
    assert float(family.model.get_input_embeddings().embed_scale) == pytest.approx(48**0.5, rel=1e-6)


@needs_avx2
@pytest.mark.usefixtures("two_threads")
@pytest.mark.slow
def test_int8_captions_do_not_depend_on_the_batch(tiny_model, pictures):
    command = (
        tiny_model("smolvlm_wide"),
        pictures,
        "-p",
        "a",
        "-p",
        "Longer?",
        "--precision",
        "int8",
        "--temperature",
        1,
    )
    assert caption(*command, "--batch-size", 1)[0] == caption(*command, "--batch-size", 3)[0] == caption(*command)[0]

"""`--choices` and `logprob`, against a plain forward pass of transformers for each spelling."""

import math
from pathlib import Path

import pytest
import torch
from PIL import Image

from mmtool.core.engine import scoring
from mmtool.models.base import tuned
from mmtool.models.layers.decoder import FusedDecoder
from tests.captioning import caption_rows
from tests.reference import Reference

PROMPTS = ["Is it so?", "Is it red, or is it not?"]
FORMS = {"no": ["no", "No", "NO"], "no go": ["no go", "No go", "No Go"], "A": ["A", "a"]}


def logprobs(reference, inputs, tokens):
    count, inputs = len(tokens), dict(inputs)
    added = {"input_ids": tokens, "attention_mask": [1] * count}
    for name in [name for name, value in inputs.items() if value.shape == inputs["input_ids"].shape]:
        inputs[name] = torch.cat([inputs[name], torch.tensor([added.get(name, [0] * count)])], dim=1)
    with torch.inference_mode():
        logits = reference.model(**inputs).logits[0, -count - 1 : -1]
    return logits.double().log_softmax(-1)[range(count), tokens]


def masses(reference, path, prompt):
    inputs, tokenizer = reference.inputs([Image.open(path)], prompt), reference.processor.tokenizer
    found = {
        text: math.exp(logprobs(reference, inputs, tokenizer.encode(text, add_special_tokens=False)).sum())
        for forms in FORMS.values()
        for form in forms
        for text in (form, f" {form}")
    }
    total = {choice: sum(found[form] + found[f" {form}"] for form in forms) for choice, forms in FORMS.items()}
    return total | {"no": total["no"] - total["no go"]}


def labels(model, path):
    return caption_rows(
        model, path, "-p", PROMPTS[0], "-p", PROMPTS[1], "--choices", ",".join(FORMS), "--detail", "high"
    )


@pytest.mark.parametrize("name", ["llava", "qwen3_vl", "gemma3", "smolvlm", "llava_partial_rope", "llava_next"])
def test_probabilities_equal_transformers(name, tiny_model, pictures, monkeypatch):
    monkeypatch.setattr(tuned, "_TREE_PATHS", 50)
    reference, (found, messages) = Reference(tiny_model(name)), labels(tiny_model(name), f"{pictures}/0.png")
    assert [row["prompt"] for row in found] == PROMPTS
    for row in found:
        expected = masses(reference, row["path"], row["prompt"])
        total = sum(expected.values())
        assert row["probabilities"] == pytest.approx(
            {own: mass / total for own, mass in expected.items()}, rel=5e-3, abs=0
        )
        assert row["caption"] == max(expected, key=expected.get)
        assert (row["probability"], row["coverage"]) == pytest.approx(
            (max(row["probabilities"].values()), total), rel=5e-3
        )
    assert "the choices together hold under 25%" in " ".join(messages.split())


def test_an_image_is_encoded_and_prefilled_once_for_all_questions(tiny_model, pictures, monkeypatch):
    calls = []
    for owner, name in (tuned.Tuned, "encode_images"), (FusedDecoder, "prefill"), (scoring.Scorer, "_by_forcing"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real, name=name: calls.append(name) or real(*given))
    labels(tiny_model("llava"), f"{pictures}/0.png")
    assert calls == ["encode_images", "prefill"]


@pytest.mark.parametrize("name", ["qwen3_vl", "llava_next"])
def test_logprob_is_the_mean_for_a_token_before_any_penalty(name, tiny_model, pictures):
    reference = Reference(tiny_model(name))
    found = [row for row in caption_rows(tiny_model(name), pictures, "--repetition-penalty", 1.5)[0] if row["caption"]]
    assert found
    for row in found:
        inputs = reference.inputs([Image.open(Path(row["path"]))], row["prompt"])
        tokens = reference.tokens(inputs, 30, repetition_penalty=1.5)[: row["tokens"]]
        assert row["logprob"] == pytest.approx(float(logprobs(reference, inputs, tokens).mean()), abs=1e-3)

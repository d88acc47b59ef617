"""Templates that take a string, processors that add the image token, thinking, and stop tokens."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoTokenizer

from tests import tiny
from tests.captioning import caption, caption_rows
from tests.helpers import cli, footer, json_rows
from tests.reference import Reference


def test_joycaption_takes_the_tuned_path(tiny_model, pictures):
    reference = Reference(tiny_model("joycaption"))
    found, messages = caption(tiny_model("joycaption"), pictures, "-p", "Describe.", "--system", "You caption.")
    turns = [{"role": "system", "content": "You caption."}, {"role": "user", "content": "Describe."}]
    text = reference.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert found == {key: reference.answer(reference.bare_inputs(Image.open(key[0]), text), 30) for key in found}
    assert len(set(found.values())) > 1
    assert "falls back" not in messages


def test_a_processor_that_adds_the_image_token_gets_no_second_one(tiny_model, pictures):
    reference = Reference(tiny_model("blip2"))
    reference.model.language_model.generation_config = reference.model.generation_config
    found, _ = caption(tiny_model("blip2"), pictures, "-p", "Question: what? Answer:")
    assert found == {key: reference.answer(reference.bare_inputs(Image.open(key[0]), key[1]), 30) for key in found}
    assert len(found) == 5


@pytest.mark.slow
def test_florence_2_equals_generate_in_a_batch_of_unequal_tasks(tiny_model, pictures):
    reference, tasks = Reference(tiny_model("florence2")), ["<CAPTION>", "<OD>", "<REGION_TO_CATEGORY><loc_1><loc_2>"]
    found, messages = caption(tiny_model("florence2"), pictures, *(word for task in tasks for word in ("-p", task)))
    assert len(found) == 15
    for (path, task), (text, finish, _) in found.items():
        tokens = reference.tokens(reference.bare_inputs(Image.open(path), task), 30)
        tokens = tokens[:-1] if finish != "length" else tokens
        shown = [token for token in tokens if token >= len(tiny.CONTROLS)]  # the places of boxes included
        assert (text or "") == reference.processor.tokenizer.decode(shown).strip()
    assert any("<loc_" in (text or "") for text, _, _ in found.values())
    assert "knows tasks" not in messages


def test_florence_2_is_told_its_task(tiny_model, pictures):
    model, job = tiny_model("florence2"), (pictures, "--limit", 1)
    assert list(caption(model, *job)[0].values()) == list(caption(model, *job, "-p", "<CAPTION>")[0].values())
    assert "knows tasks, not instructions" in caption(model, *job, "-p", "Describe it.")[1]
    result = cli("caption", *job, "-m", model, "-p", "<CAPTION> briefly", "-o", "-", status=3)
    assert "must be the whole prompt" in result.stdout


def thought_and_answer(reference, path, limit, **switch):
    """None for the answer where the reasoning did not end."""
    content = [{"type": "image"}, {"type": "text", "text": "Why?"}]
    turns = [{"role": "user", "content": content}]
    text = reference.processor.apply_chat_template(turns, add_generation_prompt=True, **switch)
    tokens = reference.tokens(reference.bare_inputs(Image.open(path), text), limit)
    tokens = tokens[:-1] if tokens[-1] in reference.model.generation_config.eos_token_id else tokens
    words = reference.processor.tokenizer
    thought, closed, answer = words.decode([one for one in tokens if one >= len(tiny.CONTROLS)]).partition("</think>")
    return thought.strip().removeprefix("<think>").strip() or None, answer.strip() if closed else None


@pytest.mark.parametrize(("name", "flags"), [("qwen3_5", ["--think"]), ("qwen3_vl_thinking", [])])
def test_reasoning_has_its_own_column_and_no_answer_is_an_error(name, flags, tiny_model, pictures):
    reference, outcomes = Reference(tiny_model(name)), set()
    for limit in 2, 40:
        job = "-p", "Why?", "--max-new-tokens", limit, "--precision", "float32", "--detail", "high", "--sidecar", ".txt"
        result = cli("caption", pictures, "-m", tiny_model(name), "-o", "-", *job, *flags, status=(0, 3))
        for row in json_rows(result.stdout):
            thought, answer = thought_and_answer(reference, row["path"], limit)
            assert (row["reasoning"], row["caption"]) == ((thought, answer) if answer else (None, None))
            sidecar = Path(row["path"]).with_suffix(".txt")
            assert sidecar.exists() == bool(answer)
            sidecar.unlink(missing_ok=True)
            outcomes.add(row["error"] or bool(row["reasoning"]))
    assert {
        True,
        "the model was still thinking at the token limit; raise --max-new-tokens, with --redo",
    } <= outcomes


def test_thinking_is_off_unless_it_is_asked_for(tiny_model, pictures):
    reference, job = Reference(tiny_model("qwen3_5")), (pictures, "-p", "Why?", "--detail", "high")
    found, _ = caption_rows(tiny_model("qwen3_5"), *job, "--max-new-tokens", 1)
    assert [row["caption"] for row in found] == [
        thought_and_answer(reference, row["path"], 1, enable_thinking=False)[0] for row in found
    ]
    assert "--think changes nothing" in caption(tiny_model("llava"), pictures, "--think", "--limit", 1)[1]
    cli("caption", *job, "-m", tiny_model("qwen3_5"), "--max-new-tokens", 1, status=(0, 3))
    assert footer()["think"] is False


def test_a_schema_binds_only_after_the_reasoning(tiny_model, pictures):
    Path("schema.json").write_text('{"enum": ["red", "green"]}')
    job = "caption", pictures, "-m", tiny_model("qwen3_vl_thinking"), "-o", "-", "--max-new-tokens", 60
    free, bound = (json_rows(cli(*job, *more, status=(0, 3)).stdout) for more in ([], ["--schema", "schema.json"]))
    thoughts = {row["path"]: row["reasoning"] for row in free if row["reasoning"]}
    assert thoughts
    assert thoughts.items() <= {row["path"]: row["reasoning"] for row in bound}.items()
    assert {row["answer"] for row in bound if row["path"] in thoughts} <= {"red", "green"}


def test_the_tokenizers_stop_token_counts_beside_the_generation_configs(tiny_model, pictures):
    model = shutil.copytree(tiny_model("llava"), Path("model"))
    stated = json.loads((model / "generation_config.json").read_text())
    plain, tokenizer = caption(model, pictures, "-p", "?")[0], AutoTokenizer.from_pretrained(model)
    letter = tokenizer.convert_tokens_to_ids(max((text or "" for text, *_ in plain.values()), key=len)[-1])
    (model / "generation_config.json").write_text(
        json.dumps(stated | {"eos_token_id": [*stated["eos_token_id"], letter]})
    )
    assert (expected := caption(model, pictures, "-p", "?")[0]) != plain, "that token should end some answer"
    (model / "generation_config.json").write_text(json.dumps(stated))
    words = json.loads((model / "tokenizer_config.json").read_text())
    words["eos_token"] = tokenizer.convert_ids_to_tokens(letter)
    (model / "tokenizer_config.json").write_text(json.dumps(words))
    assert caption(model, pictures, "-p", "?")[0] == expected


def test_gemma_3_is_never_in_float16(tiny_model, pictures):
    job = "-m", tiny_model("gemma3"), "--precision", "float16", "--max-new-tokens", 2
    assert "overflows" in cli("caption", pictures, *job, status=(0, 3)).stderr
    cli("calibrate-kv", pictures, *job, "--no-eval")
    assert footer()["precision"] == footer("kv-calibration/scales.parquet")["precision"] == "float32"

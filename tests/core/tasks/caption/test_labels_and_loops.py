import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmtool.core.engine.loops import is_looping, without_loop
from mmtool.core.tasks.caption.labels import parse_choices
from mmtool.core.tasks.caption.results import repetition
from mmtool.core.tasks.caption.server.choices import measured_label
from mmtool.core.tasks.caption.server.dialect import parse_completion
from tests.helpers import captions, footer, paint, paint_folder, rows


def test_the_label_is_spelt_as_the_user_did_and_the_job_resumes(swatch):
    paint("a.png", 0xAB), paint("b.png", 0xCD)
    job = ".", "--choices", "#0000AB, #0000cd"
    assert "coverage" not in swatch.caption(*job).stderr
    assert captions() == {"a.png": "#0000AB", "b.png": "#0000cd"}
    assert rows()[0]["probabilities"] == pytest.approx({"#0000AB": 1, "#0000cd": 0})
    assert footer()["choices"] == ["#0000AB", "#0000cd"]
    assert "Nothing to do" in swatch.caption(*job).stderr
    assert "--choices was" in swatch.caption(".", "--choices", "a,b", status=2).stderr


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("c.txt", "café\nhot dog, cold\n".encode()),
        ("c.txt", "café \r\n\r\nhot dog, cold".encode("utf-16")),
        ("c.csv", 'café, "hot dog, cold"\r\n'.encode("utf-8-sig")),
        ("c.json", '["café",\n "hot dog, cold"]'.encode()),
    ],
)
def test_a_file_of_choices_as_people_save_it(name, data):
    Path(name).write_bytes(data)
    assert parse_choices(name) == ("café", "hot dog, cold")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.txt"], "two or more"),
        (["yes,Yes"], "twice"),
        ([",".join(map(str, range(1001)))], "limit of 1,000"),
        (["a,b", "--temperature", 1], "--temperature does not apply"),
    ],
)
def test_wrong_choices(swatch, words, message):
    paint("a.png", 1)
    assert message in swatch.caption("a.png", "--choices", *words, status=2).stderr
    assert not swatch.loads


def completion(*steps):
    """Each step lists its tokens with their probabilities, the chosen one first."""
    listed = [[{"token": token, "logprob": math.log(p)} for token, p in step.items()] for step in steps]
    content = [top[0] | {"top_logprobs": top} for top in listed]
    message = {"content": "".join(own["token"] for own in content)}
    return parse_completion({"choices": [{"message": message, "logprobs": {"content": content}}]})


def test_a_servers_spellings_are_added_up_along_its_answer():
    answer = completion(
        {" Red": 0.5, "blue": 0.2, " Blu": 0.1, "None": 0.1, "N": 0.1}, {" car": 0.6, ".": 0.3, "dish": 0.1}
    )
    row = measured_label(answer, ["red", "red car", "Blue", "no"])
    assert row["probabilities"] == pytest.approx({"red": 0.2, "red car": 0.4, "Blue": 0.4, "no": None})
    assert row["coverage"] == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("text", "share"),
    [
        ("a cat", 0),
        ("A cat sat on a mat.", 0),
        ("The cat sat. The cat sat.", 1 / 4),
        ("no " * 12, 0.9),
        ("猫が猫が猫が", 0.5),
    ],
)
def test_repetition(text, share):
    assert repetition(text) == pytest.approx(share)


@given(st.integers(0, 30), st.integers(1, 60), st.booleans())
def test_a_loop_in_prose_is_cut_to_one_round_wherever_it_began_and_ended(lead, words, is_cut):
    start, cycle = "".join(f"a{n}. " for n in range(lead)), " ".join(f"word{n}" for n in range(words)) + ". "
    text = (start + cycle * 40)[: -words - 1]
    assert (is_looping(text), is_looping(start + cycle * 2)) == (True, False)
    assert without_loop(text, is_cut=is_cut) == (start + cycle).strip()


@pytest.mark.parametrize(
    "text",
    [
        "| a | b |\n|---|---|\n" + "| yes |  |\n" * 60,
        "<table>" + "<tr><td>none</td></tr>" * 60,
        '{"people": [' + '{"kind": "adult"}, ' * 60,
        '{"kinds": [' + '"adult", ' * 60,
        "[" + "0, " * 200,
        "".join(f"{n}. Seat {n} is empty.\n" for n in range(60)),
    ],
)
def test_tables_json_and_counted_lists_are_never_loops(text):
    assert not any(is_looping(text[:end]) for end in range(len(text)))
    assert (without_loop(text, is_cut=False), without_loop(text, is_cut=True)) == (None, None)


@pytest.mark.parametrize(
    ("text", "cut"),
    [
        ("Seen:\n" + "- a car\n" * 60, "Seen:\n- a car"),
        ("1. A dog.\n" + "".join(f"{n}. A red apple.\n" for n in range(2, 60)), "1. A dog.\n2. A red apple."),
        ("".join(f"**{n}.** A car\n" for n in range(9, 120)) + "**12", "**9.** A car"),
        ("Hi" + "!" * 400, "Hi!"),
        ("Seats: " + "empty, " * 40, "Seats: empty"),
    ],
)
def test_lists_and_marks_are_a_loop_only_if_the_model_never_leaves_them(text, cut):
    assert (is_looping(text), without_loop(text, is_cut=False), without_loop(text, is_cut=True)) == (False, None, cut)


def test_a_loop_is_ended_and_cut_by_default_and_a_table_resumes_as_it_was_made(swatch):
    paint_folder(2)
    job = "photos", "-p", "say  and one cat, and one dog", "-p", "say " + " and a cat" * 50, "--max-new-tokens", 600
    swatch.caption(*job, "-o", "raw.parquet", "--limit", 1, "--no-stop-on-loop")
    swatch.caption(*job, "-o", "raw.parquet")
    messages = swatch.caption(*job).stderr
    assert ("Ended 2 captions" in messages, "--max-new-tokens" in messages) == (True, False)
    (sound, looping), (same, ended) = rows("raw.parquet")[2:], rows()[2:]
    assert (looping["finish"], looping["tokens"], same) == ("stop", 507, sound)
    assert (ended["finish"], ended["caption"], ended["tokens"]) == ("loop", "#000001 and a cat", 17)

"""Each export is checked by loading it with `datasets`."""

import os
import shutil
from pathlib import Path

import pytest
from datasets import load_dataset
from PIL import Image

from mmtool import core
from mmtool.core.tasks.caption.sidecars import Wording
from mmtool.core.tasks.export import api, webdataset
from tests.helpers import cli, pack, paint, paint_folder


@pytest.fixture(autouse=True)
def _without_clip(request, monkeypatch):
    if "tokens" not in request.node.name:
        monkeypatch.setattr(api, "token_limit", lambda *_: None)


def export(*arguments, table="captions.parquet", status=0):
    return " ".join(cli("export", table, *arguments, status=status).stderr.split())


def loaded(kind, folder):
    return load_dataset(kind, data_dir=str(Path(folder).absolute()), split="train", cache_dir="cache")


def colour(image):
    return "#" + bytes(image.convert("RGB").getpixel((0, 0))).hex()


def sidecars():
    return [path.read_text() for path in sorted(Path("photos").glob("*.txt"))]


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_all_outputs_together_from_another_folder_without_the_model(swatch, monkeypatch, ending):
    paint_folder(3), paint('photos/sub/é, "x".png', 9)
    Path("photos/bad.png").touch()
    swatch.caption("photos", "-p", 'say , "so"\nNA', status=3)
    shutil.rmtree(swatch.folder)
    monkeypatch.setattr(webdataset, "SHARD_SAMPLES", 2)
    monkeypatch.chdir("photos")
    outputs = "--sidecar", ".txt", "--metadata", f"metadata.{ending}", "--webdataset", "../wds", "--report", "../r.html"
    messages = export(*outputs, "--where", "path != 'photos/0001.png'", "--keep", "tokens", table="../captions.parquet")
    monkeypatch.chdir("..")
    assert "Left out 1 error row" in messages
    assert "3 sidecars with more than one line" in messages
    expected = {own: f'{own}, "so"\nNA' for own in ("#000000", "#000002", "#000009")}
    assert {colour(row["image"]): row["text"] for row in loaded("imagefolder", "photos")} == expected
    assert {colour(row["png"]): row["txt"] for row in loaded("webdataset", "wds")} == expected
    assert loaded("webdataset", "wds")[0]["json"] == {"path": "photos/0000.png", "tokens": 16}
    assert sidecars() == list(expected.values())[:2]
    assert "3 captioned, 1 failed" in Path("r.html").read_text()
    export("--webdataset", "wds", "--where", "path = 'photos/0001.png'")
    assert sorted(os.listdir("wds")) == [".mmtool-written", "00000.tar"]


def test_members_and_mixed_formats_make_one_webdataset(swatch):
    pack(2, 2)
    Image.new("RGB", (8, 8), "white").save("white.jpg")
    swatch.caption("shards", "white.jpg")
    assert "4 encoded again" in export("--webdataset", "wds")
    found = loaded("webdataset", "wds")
    assert [row["txt"] for row in found] == ["#000000", "#000001", "#000002", "#000003", "#ffffff"]
    assert {row["jpg"].size for row in found} == {(8, 6), (8, 8)}
    assert Path("white.jpg").read_bytes() in Path("wds/00000.tar").read_bytes()
    assert "converted" not in export("--webdataset", "wds", "--where", "path LIKE 'shards%'")
    assert [colour(row["png"]) for row in loaded("webdataset", "wds")] == [f"#00000{n}" for n in range(4)]
    assert "4 captions could not be exported" in export("--sidecar", ".txt", status=3)


def test_a_sidecar_follows_the_table_and_the_flags_until_the_user_edits_it(swatch):
    paint_folder(2)
    swatch.caption("photos", "-p", "say \n\nB", "-p", "say !")
    table = Path("captions.parquet").read_bytes()
    assert "Choose a prompt" in export("--sidecar", ".txt", status=2)
    assert "fits 2 of" in export("--sidecar", ".txt", "-p", "say", status=2)
    export("--sidecar", ".txt", "-p", "!")
    Path("photos/0001.txt").write_text("mine")
    job = "--sidecar", ".txt", "-p", "B", "--single-line", "--prefix", "ohwx, ", "--suffix", "."
    assert "Kept 1 sidecar" in export(*job, "--overwrite")
    assert sidecars() == ["ohwx, #000000 B.", "mine"]
    assert "Warning" not in export(*job, "--overwrite-sidecars")
    assert (sidecars()[1], Path("captions.parquet").read_bytes()) == ("ohwx, #000001 B.", table)


def test_the_first_command_keeps_the_exported_wording_of_a_redone_row(swatch):
    paint_folder(2)
    swatch.caption("photos")
    cli("caption", "photos/0000.png", "--redo", "-p", "say !")
    export("--sidecar", ".txt", "--prefix", "x ")
    swatch.caption("photos", "--sidecar", ".txt")
    assert sidecars() == ["x #000000!", "x #000001"]
    assert "have sidecars already (1)" in export("--sidecar", ".txt", "--where", "made_with IS NULL")


def test_a_row_redone_with_a_new_prompt_stands_only_for_the_one_that_it_replaced(swatch):
    paint_folder(1)
    swatch.caption("photos", "-p", "say A", "-p", "say B")
    cli("caption", "photos", "--redo", "--where", "prompt = 'say B'", "-p", "say X")
    for prompt, text in {"say A": "#000000A", "say B": "#000000X", "say X": "#000000X"}.items():
        export("--sidecar", ".txt", "-p", prompt)
        assert sidecars() == [text]


def test_names_that_look_like_splits_get_advice_that_works(swatch):
    paint("d/train/a.png", 1), paint("d/test_tube.png", 2)
    swatch.caption("d")
    assert 'data_files="FOLDER/**"' in export("--metadata", "d/metadata.jsonl")
    found = load_dataset("imagefolder", data_files=f"{Path('d').absolute()}/**", split="train", cache_dir="cache")
    assert sorted(found["text"]) == ["#000001", "#000002"]


def test_a_changed_or_missing_image_gets_no_caption(swatch):
    paint_folder(3)
    swatch.caption("photos")
    paint("photos/0000.png", 7), os.remove("photos/0001.png"), os.utime("photos/0002.png", (1, 1))
    assert "0000.png: the image has changed" in export("--sidecar", ".txt", status=3)
    assert sidecars() == ["#000002"]


def test_no_export_replaces_a_source_a_hint_or_the_users_file(swatch):
    pack(1, 1), paint("photos/a.png", 1)
    os.rename("shards/000.tar", "shards/00000.tar")
    Path("photos/a.txt").write_text("hint"), Path("metadata.csv").write_text("mine")
    swatch.caption("shards", "photos", "-p", "{txt}")
    assert "also read by this run" in export("--webdataset", "shards", "--overwrite", status=2)
    assert "hint files" in export("--sidecar", ".TXT", "--overwrite-sidecars", status=2)
    assert "--overwrite" in export("--metadata", "metadata.csv", status=2)
    assert "put that above the images" in export(
        "--metadata", "out/metadata.csv", "--where", "path LIKE '%png'", status=3
    )
    assert (Path("metadata.csv").read_text(), sidecars(), Path("out").exists()) == ("mine", ["hint"], False)


@pytest.mark.parametrize(
    ("caption", "text"),
    [
        ("The image shows a cat.", "A cat."),
        ("In this image, we can see two dogs.", "Two dogs."),
        ("This is a photo of iPhones.", "iPhones."),
        ("The picture shows off a car.", "The picture shows off a car."),
        ("The image shows a cat and has a border.", "The image shows a cat and has a border."),
        ("Here's a short caption for the image:\n\nThe photo shows a bus.", "A bus."),
        ("Here is a sign: STOP", "Here is a sign: STOP"),
        ("The image is blurry.", "The image is blurry."),
        ("The image shows", "The image shows"),
        ("A sign. The image shows more.", "A sign. The image shows more."),
    ],
)
def test_strip_opening(caption, text):
    assert Wording(strip_opening=True)(caption) == text


def test_captions_past_a_limit_of_tokens_are_counted_as_exported(swatch, tiny_model):
    paint("a.png", 1)
    prompts = "-p", "say " + " cat" * 68, "-p", "say " + " cat" * 69
    swatch.caption("a.png", *prompts, "--max-new-tokens", 400, "--no-stop-on-loop")
    # For CLIP, "#" and each of the six digits is a token, and the start and the end make two more.
    assert "1 caption past 77 tokens of CLIP" in export("--metadata", "metadata.jsonl")
    named = {"tokenizer": str(tiny_model("smolvlm")), "max_tokens": 7 + 4 * 69 + 1}
    assert [core.export("captions.parquet", prefix=prefix, **named).too_long for prefix in ("", "abc")] == [0, 1]

"""`--folder`, `--text`, `--join` and XMP, checked with the programs that read them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from mmtool import core
from tests.helpers import captions, cli, paint, paint_folder

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool on PATH")


def export(*words, status=0):
    return cli("export", "captions.parquet", *words, status=status).stderr


def texts(folder="train"):
    return {path.stem: path.read_text() for path in Path(folder).glob("*.txt")}


def exiftool(*words):
    return subprocess.run(["exiftool", *words], capture_output=True, text=True, check=True).stdout


def test_a_folder_has_upright_readable_images_and_no_clash_of_names(swatch):
    paint("photos/a.png", 1, (300, 100)), paint("photos/sub/A.png", 2), paint("photos/sub/-x.y:z.png", 3)
    Image.new("RGB", (8, 8), "red").save("photos/a.tif")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.BodySerialNumber] = 6, "123"
    Image.new("RGB", (40, 20)).save("photos/turned.jpg", exif=exif)
    swatch.caption("photos"), export("--folder", "train", "--max-side", 60, "--prefix", "ohwx ")
    images = {path.name: Image.open(path) for path in Path("train").glob("[!.]*") if path.suffix != ".txt"}
    sizes = {"a.png": (60, 20), "a-2.jpg": (8, 8), "A-3.png": (8, 6), "x_y_z.png": (8, 6), "turned.jpg": (20, 40)}
    assert {name: image.size for name, image in images.items()} == sizes
    assert not any(image.getexif() for image in images.values())
    assert (texts()["A-3"], texts().keys()) == ("ohwx #000002", {Path(name).stem for name in sizes})


def test_a_later_export_keeps_the_folder_in_step_and_spares_what_it_did_not_write(swatch):
    paint_folder(3), swatch.caption("photos")
    paint("train/0001.jpg", 9), export("--folder", "train")
    cli("edit", "captions.parquet", "photos/0000.png", "--reject"), export("--folder", "train")
    assert (sorted(texts()), Path("train/0001.jpg").exists(), Path("train/0000.png").exists()) == (
        ["0001-2", "0002"],
        True,
        False,
    )
    Path("train/0002.txt").write_text("Mine")
    assert ("not as an export left it" in export("--folder", "train", status=2), texts()["0002"]) == (True, "Mine")
    assert "own images" in export("--folder", "photos", "--overwrite", status=2)
    assert sorted(os.listdir("photos")) == ["0000.png", "0001.png", "0002.png"]


@pytest.fixture
def labelled(swatch):
    """Alt texts, and a table in which image 0 passes both questions, 1 only the first, 2 none, and 3 has no answer."""
    paths = list(paint_folder(4))
    Path("list.jsonl").write_text("\n".join(json.dumps({"image": path, "alt": f"alt {path[-5]}"}) for path in paths))
    swatch.caption("list.jsonl", "--keep", "alt")
    swatch.caption(
        "list.jsonl", "--keep", "alt", "--limit", 3, "-p", "Unsafe?", "-p", "Blurred?", "-o", "labels.parquet"
    )
    for prompt, passing in ("Unsafe?", paths[:2]), ("Blurred?", paths[:1]):
        core.edit("labels.parquet", where=f"prompt = '{prompt}'", set="yes")
        core.edit("labels.parquet", passing, where=f"prompt = '{prompt}'", set="no")


def test_a_filter_on_several_questions_says_whether_one_or_all_must_hold(labelled):
    joined = "--join", "labels.parquet", "--where", "labels.caption = 'no'"
    own = "export", "labels.parquet", "--where", "caption = 'no'", "--text", "alt"
    assert "--match all" in export(*joined, "--folder", "train", status=2)
    assert "--match all" in cli(*own, "--folder", "train", status=2).stderr
    for match, numbers in ("all", "0"), ("any", "01"):
        export(*joined, "--match", match, "--folder", f"joined-{match}"), cli(*own, "--match", match, "--folder", match)
        assert texts(f"joined-{match}") == {f"000{n}": f"#00000{n}" for n in numbers}
        assert texts(match) == {f"000{n}": f"alt {n}" for n in numbers}
        assert len(cli("show", "captions.parquet", *joined, "--match", match, "--paths").stdout.split()) == len(numbers)
    assert "Changed 2 rows" in cli("edit", "captions.parquet", *joined, "--match", "any", "--reject").stderr


def test_joined_columns_reach_the_real_loaders(labelled):
    import datasets
    import webdataset

    assert "several values" in export("--join", "labels.parquet", "--keep", "labels.caption", "--folder", "x", status=2)
    chosen = (
        "--join",
        "labels.parquet",
        "--where",
        "labels.prompt = 'Unsafe?'",
        "--match",
        "any",
        "--keep",
        "labels.caption",
    )
    export(
        *chosen,
        "--text",
        "labels.alt",
        "--webdataset",
        "shards",
        "--metadata",
        "photos/metadata.jsonl",
        "--max-side",
        4,
    )
    expected = [("alt 0", "no"), ("alt 1", "no"), ("alt 2", "yes")]
    samples = list(webdataset.WebDataset("shards/00000.tar", shardshuffle=False).decode("pil"))
    assert [(sample["txt"], sample["json"]["labels.caption"]) for sample in samples] == expected
    assert {sample["png"].size for sample in samples} == {(4, 3)}
    loaded = datasets.load_dataset("imagefolder", data_dir="photos", split="train", cache_dir="cache")
    assert sorted((row["text"], row["labels.caption"]) for row in loaded) == expected


def test_another_columns_sidecars_are_no_edits_of_the_caption(labelled, swatch):
    (
        export("--sidecar", ".txt", "--text", "alt"),
        Path("photos/0000.txt").write_text("Better alt"),
        swatch.caption("list.jsonl"),
    )
    assert (texts("photos")["0001"], captions()["photos/0000.png"]) == ("alt 1", "#000000")


@needs_exiftool
def test_xmp_has_the_description_and_keeps_all_else(swatch):
    paint_folder(4), swatch.caption("photos"), core.edit("captions.parquet", "photos/0000.png", set='<a> & "é"\n猫')
    exiftool("-Rating=4", "-Subject=cat", "-Title=One\nTwo", "photos/0001.png.xmp")
    exiftool("-Rating=5", "photos/0001.xmp"), exiftool("-Description=Mine", "photos/0002.xmp")
    Path("photos/0003.xmp").write_text("no XML")
    messages = export("--sidecar", ".xmp")
    assert ("Kept 1 sidecar" in messages, "not an XMP file" in messages, Path("photos/0003.xmp").read_text()) == (
        True,
        True,
        "no XML",
    )
    files = "photos/0000.xmp", "photos/0001.png.xmp", "photos/0002.xmp"
    new, merged, persons = json.loads(exiftool("-json", "-XMP-dc:all", "-Rating", "-validate", *files))
    assert (new["Description"], new["Validate"], persons["Description"]) == ('<a> & "é"\n猫', "OK", "Mine")
    assert [merged[name] for name in ("Description", "Rating", "Subject", "Title")] == ["#000001", 4, "cat", "One\nTwo"]
    exiftool("-Rating=1", "photos/0000.xmp"), exiftool("-Description=Corrected", "photos/0001.png.xmp")
    swatch.caption("photos")
    assert list(map(captions().get, ["photos/0000.png", "photos/0001.png"])) == ['<a> & "é"\n猫', "Corrected"]


def test_labels_as_the_text_need_match_too_and_an_image_is_exported_once(swatch, tiny_model):
    paint_folder(2)
    cli("caption", "photos", "-m", tiny_model("llava"), "--choices", "yes,no", "-p", "Unsafe?", "-p", "Blurred?")
    core.edit("captions.parquet", where="prompt = 'Unsafe?'", set="no")
    core.edit("captions.parquet", where="prompt = 'Blurred?'", set="no")
    assert "--match all" in export("--where", "caption = 'no'", "--webdataset", "shards", status=2)
    assert "Wrote 2 samples" in export("--where", "caption = 'no'", "--match", "all", "--webdataset", "shards")


def test_images_that_share_a_stem_each_get_an_xmp_and_the_later_of_two_edits_wins(swatch):
    paint("photos/a.png", 1), paint("photos/a.webp", 2), swatch.caption("photos")
    export("--sidecar", ".xmp"), export("--sidecar", ".txt")
    assert "#000002" in Path("photos/a.webp.xmp").read_text()
    Path("photos/a.xmp").write_text(Path("photos/a.xmp").read_text().replace("#000001", "Earlier"))
    os.utime("photos/a.xmp", (0, 0)), Path("photos/a.txt").write_text("Later")
    assert ("'Earlier'" in swatch.caption("photos").stderr, captions()["photos/a.png"]) == (True, "Later")

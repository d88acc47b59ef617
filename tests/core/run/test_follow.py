"""Rows follow their files. `test_table_model.py` tries the same rules in random orders."""

import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from mmtool import core
from tests.helpers import captions, cli, footer, pack, paint, paint_folder, rows


def shown():
    return list(core.selected_paths("captions.parquet"))


def test_a_renamed_folder_keeps_its_rows_and_loses_what_was_deleted_meanwhile(swatch):
    paint_folder(3), swatch.caption("photos")
    cli("edit", "captions.parquet", "photos/0001.png", "--set", "Mine")
    os.remove("photos/0002.png"), os.rename("photos", "pictures")
    messages = swatch.caption("pictures").stderr
    assert ("Followed 2 images" in messages, "Marked 1 image as gone" in messages) == (True, True)
    assert captions() == {"pictures/0000.png": "#000000", "pictures/0001.png": "Mine", "photos/0002.png": "#000002"}
    assert (len(shown()), swatch.loads, "Nothing to do" in swatch.caption("pictures").stderr) == (2, 1, True)


def test_edits_follow_the_content_when_files_are_numbered_anew(swatch):
    paint_folder(3)
    for number in range(3):
        os.utime(f"photos/{number:04}.png", (number, number))
    swatch.caption("photos")
    cli("edit", "captions.parquet", "photos/0000.png", "--set", "The first")
    for number in 2, 1, 0:
        os.rename(f"photos/{number:04}.png", f"photos/{number + 1:04}.png")
    paint("photos/0000.png", 0xFF)
    swatch.caption("photos")
    assert [text for _, text in sorted(captions().items())] == ["#0000ff", "The first", "#000001", "#000002"]
    assert len(swatch.seen) == 4


def test_a_copy_gets_the_models_words_and_a_retouched_photo_keeps_the_persons(swatch):
    paint_folder(1), swatch.caption("photos")
    cli("edit", "captions.parquet", "photos", "--set", "Mine")
    shutil.copy2("photos/0000.png", "photos/copy.png"), swatch.caption("photos")
    assert captions() == {"photos/0000.png": "Mine", "photos/copy.png": "#000000"}
    os.remove("photos/copy.png"), Path("photos/0000.png").write_text("half saved")
    swatch.caption("photos", status=3)
    paint("photos/0000.png", 9), swatch.caption("photos")
    assert [(row["caption"], row["model_caption"]) for row in rows() if not row["gone"]] == [("Mine", "#000009")]


@pytest.mark.parametrize("run", [["photos", "--limit", 1], ["photos/0000.png"], ["photos/*.png"], ["other"]], ids=str)
def test_only_a_folder_that_was_read_to_its_end_loses_files(swatch, run):
    paint_folder(3), paint("other/a.png", 9), swatch.caption("photos", "other")
    os.remove("photos/0002.png"), swatch.caption(*run)
    assert len(shown()) == 4


def test_a_file_that_a_filter_leaves_out_or_that_may_not_be_seen_is_not_gone(swatch, monkeypatch):
    paths = list(paint_folder(3))
    Path("list.jsonl").write_text("\n".join(json.dumps({"image": path}) for path in paths))
    for source in "list.jsonl", "photos":
        swatch.caption(source), swatch.caption(source, "--exclude", "0001.png")
    status = os.stat

    def forbidding(path, **options):
        if str(path).endswith("0002.png"):
            raise PermissionError(13, "Permission denied")
        return status(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", forbidding)
        swatch.caption("photos")
    assert shown() == paths


def test_a_manifest_loses_the_rows_that_it_drops_and_those_of_deleted_files(swatch):
    lines = [json.dumps({"image": path}) + "\n" for path in paint_folder(3)]
    Path("list.jsonl").write_text("".join(lines)), swatch.caption("list.jsonl")
    (
        Path("list.jsonl").write_text("".join(lines[1:])),
        os.rename("photos/0002.png", "away"),
        swatch.caption("list.jsonl"),
    )
    assert shown() == ["photos/0001.png"]
    Path("list.jsonl").write_text("".join(lines)), os.rename("away", "photos/0002.png"), swatch.caption("list.jsonl")
    assert (len(shown()), len(rows()), swatch.loads) == (3, 3, 1)


def test_a_renamed_archive_keeps_its_rows(swatch):
    pack(1, 2), swatch.caption("shards/000.tar")
    os.rename("shards/000.tar", "new.tar"), swatch.caption("new.tar")
    assert (sorted(captions()), swatch.loads) == (["new.tar#0", "new.tar#1"], 1)


def test_shards_mark_what_is_gone(swatch):
    paint_folder(8)
    for removed in [], ["photos/0001.png", "photos/0006.png"]:
        list(map(os.remove, removed))
        for shard in "0/2", "1/2":
            swatch.caption("photos", "-o", "out/", "--shard", shard)
        assert (sorted(row["path"] for row in rows("out") if row["gone"]), len(rows("out"))) == (removed, 8)


def test_exif_is_added_to_a_finished_table_without_the_model_even_by_an_interrupted_run(swatch):
    paint_folder(2)
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:06 07:08:09"
    Image.new("RGB", (8, 8)).save("photos/z.jpg", exif=exif)
    swatch.caption("photos"), cli("edit", "captions.parquet", "photos/z.jpg", "--set", "Mine")
    swatch.caption("photos", "--exif", "--limit", 1), swatch.caption("photos")
    assert [(row["caption"], row["taken"]) for row in rows() if row["taken"]] == [
        ("Mine", datetime(2024, 5, 6, 7, 8, 9))
    ]
    assert ("Nothing to do" in swatch.caption("photos", "--exif").stderr, swatch.loads) == (True, 1)
    swatch.caption("photos/z.jpg", "--redo")
    assert ("Nothing to do" in swatch.caption("photos").stderr, sum(bool(row["taken"]) for row in rows())) == (True, 1)


def test_kept_columns_are_added_to_a_finished_table_without_the_model(swatch):
    lines = [json.dumps({"image": path, "a": n, "b": str(n), "taken": 1}) for n, path in enumerate(paint_folder(2))]
    Path("list.jsonl").write_text("\n".join(lines))
    for flags in [], ["--keep", "b"], ["--keep", "a", "--keep", "taken"]:
        swatch.caption("list.jsonl", *flags)
    assert (sorted((row["a"], row["b"]) for row in rows()), swatch.loads) == ([(0, "0"), (1, "1")], 1)
    assert footer()["keep"] == ["a", "b", "taken"]
    assert "other settings" in swatch.caption("list.jsonl", "--exif", status=2).stderr, (
        "its `taken` would be the user's"
    )


@pytest.mark.parametrize("flags", [[], ["--clip-seconds", 1]], ids=str)
def test_a_video_has_a_date_a_camera_and_a_position(swatch, flags):
    apple = {"creationdate": "2024-05-06T09:08:09+0200", "model": "iPhone 15", "location.ISO6709": "+52.5200+013.4050/"}
    tags = {"plain.mp4": {}, "apple.mov": {f"com.apple.quicktime.{name}": text for name, text in apple.items()}}
    for name, more in tags.items():
        with av.open(name, "w", options={"movflags": "use_metadata_tags"}) as video:
            video.metadata.update({"creation_time": "2024-05-06T07:08:09.000000Z", **more})
            stream = video.add_stream("mpeg4", rate=5, width=16, height=16)
            video.mux([*stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))), *stream.encode()])
    swatch.caption(*tags, "--exif", "--frames", 1, *flags)
    assert [(row["taken"].hour, row["camera"], row["latitude"]) for row in rows()] == [
        (7, None, None),
        (9, "iPhone 15", 52.52),
    ]


def test_a_sidecar_that_moves_with_its_image_onto_anothers_name_is_no_edit_of_that_one(swatch):
    paint_folder(2), os.utime("photos/0000.png", (0, 0)), swatch.caption("photos", "--sidecar", ".txt")
    cli("edit", "captions.parquet", "photos/0000.png", "--set", "Mine")
    os.rename("photos/0000.png", "held.png")
    for ending in ".png", ".txt":
        os.rename(f"photos/0001{ending}", f"photos/0000{ending}")
    assert "edited sidecars" not in swatch.caption("photos").stderr
    os.rename("held.png", "photos/back.png"), swatch.caption("photos")
    assert captions() == {"photos/0000.png": "#000001", "photos/back.png": "Mine"}


def test_a_projects_copy_never_reaches_into_the_original(swatch, monkeypatch):
    Path("original").mkdir(), monkeypatch.chdir("original")
    paint_folder(3), swatch.caption("photos", "--sidecar", ".txt")
    monkeypatch.chdir(shutil.copytree(".", "../copy"))
    os.remove("photos/0001.png"), os.rename("photos/0002.png", "photos/new.png"), swatch.caption("photos")
    assert (shown(), len(rows())) == (["photos/0000.png", "photos/new.png"], 3)
    core.edit("captions.parquet", where="true", set="Mine"), core.export("captions.parquet", sidecar=".txt")
    assert [path.read_text() for path in sorted(Path("../original/photos").glob("*.txt"))] == [
        f"#00000{number}" for number in range(3)
    ]


def test_a_run_says_when_an_edit_or_a_rejection_outlives_its_image_and_when_a_redo_replaces_one(swatch):
    paint_folder(2), swatch.caption("photos")
    core.edit("captions.parquet", "photos/0000.png", set="Mine")
    core.edit("captions.parquet", "photos/0001.png", reject=True)
    paint("photos/0000.png", 8, (9, 9)), paint("photos/0001.png", 9, (9, 9))
    messages = " ".join(swatch.caption("photos").stderr.split())
    assert "0000.png' has changed, and keeps its edit" in messages
    assert "0001.png' has changed, and stays rejected" in messages
    assert "which was 'Mine'" in " ".join(swatch.caption("photos/0000.png", "--redo").stderr.split())


def test_copies_exported_into_the_source_are_no_new_photos(swatch):
    paint_folder(2), swatch.caption("photos"), core.export("captions.parquet", folder="photos/train")
    assert ("exported folder" in swatch.caption("photos").stderr, len(rows())) == (True, 2)
    swatch.caption("photos/train", "-o", "train.parquet")
    assert len(rows("train.parquet")) == 2

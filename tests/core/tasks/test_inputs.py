"""Hint files, filters, EXIF tags and clips."""

import os
import shutil
import zipfile
from datetime import datetime
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from mmtool.core.media import clips
from tests.core.media.test_video import every_frame, film
from tests.helpers import captions, cli, paint, paint_folder, rows


def test_a_hint_is_part_of_its_image(swatch):
    paint("in/a.png", 1), paint("in/twin.png", 1), paint("in/b.c.png", 2)
    Path("in/a.tags").write_bytes("é {x}\r\n".encode("utf-16"))
    Path("in/twin.tags").write_text("other")
    job = "in", "-p", "say {tags}", "--sidecar", ".txt"
    swatch.caption(*job, status=3)
    assert [row["error"] for row in rows() if row["error"]] == ["the hint file in/b.c.tags is missing"]
    Path("in/b.c.tags").write_text("b"), Path("in/twin.tags").write_text("changed"), os.utime("in/a.tags", (1, 1))
    swatch.caption(*job)
    assert captions() == {"in/a.png": "#000001é {x}", "in/twin.png": "#000001changed", "in/b.c.png": "#000002b"}
    assert (len(swatch.seen), Path("in/twin.txt").read_text()) == (4, "#000001changed")
    assert "Nothing to do" in swatch.caption(*job).stderr
    assert "hint files" in swatch.caption(*job[:-1], "tags", status=2).stderr
    assert "such as in/a.tgas" in swatch.caption("in", "-p", "{tgas}", "-o", "-", status=2).stderr


def test_an_exported_metadata_file_hides_no_image_and_an_archive_may_lack_no_hint(swatch):
    paint_folder(2), Path("photos/0000.tags").write_text("a")
    Path("photos/metadata.jsonl").write_text('{"file_name": "0000.png", "text": "old"}')
    shutil.make_archive("all", "zip", "photos")
    swatch.caption("photos", "all.zip", "-p", "say {tags}", status=3)
    missing = "the hint file {}0001.tags is missing"
    found = sorted(row["error"] or row["caption"] for row in rows())
    assert found == ["#000000a", "#000000a", missing.format(""), missing.format("photos/")]


def test_a_hint_beside_a_manifests_questions(swatch):
    paint("a.png", 1)
    Path("list.csv").write_text("image,q\na.png,1\na.png,2\n")
    for text in "old", "newer":
        Path("a.tags").write_text(text)
        swatch.caption("list.csv", "-p", "say {q}{tags}")
    assert sorted(row["caption"][7:] for row in rows()) == ["1newer", "2newer"]


def test_filters_are_counted_and_are_no_settings(swatch):
    for number, name in enumerate(["a.png", "a-MaskLabel.png", "thumbs/b.png", "c.jpg"]):
        paint(f"in/{name}", number, (64, 64))
    paint("in/small.png", 9, (100, 63))
    with zipfile.ZipFile("more.zip", "w") as archive:
        archive.write("in/a.png", "d.png"), archive.write("in/a.png", "d-masklabel.png")
    filters = "--include", "*.{png,gif}", "--exclude", "*-masklabel.png", "--exclude", "thumbs", "--min-size", 64
    assert (
        "Skipped 5 files: 3 excluded, 1 not included, 1 too small" in swatch.caption("in", "more.zip", *filters).stderr
    )
    assert set(captions()) == {"in/a.png", "more.zip#d.png"}
    swatch.caption("in", "more.zip")
    assert len(captions()) == 7


def photo(path, gps, taken="2024:02:29 13:05:09"):
    exif = Image.Exif()
    exif.update({271: "NIKON CORPORATION", 272: "NIKON D90\0", 306: "2026:01:01 00:00:00"})
    exif[ExifTags.IFD.Exif], exif[ExifTags.IFD.GPSInfo] = {36867: taken}, dict(enumerate(gps, 1))
    Image.new("RGB", (64, 64)).save(path, exif=exif.tobytes())


def test_exif_gives_typed_columns_only_when_asked(swatch):
    for ending in "jpg", "heic", "png":
        photo(f"a.{ending}", ["S", (33.0, 51.0, 36.0), "W", (70.0, 30.0, IFDRational(0, 0))])
    photo("b.jpg", ["N", (0.0, 0.0, 0.0), "E", (0.0, 0.0, 0.0)], "0000:00:00 00:00:00")
    paint("c.png", 1)
    swatch.caption(".", "--exif", "-p", "{camera} at {taken}")
    found = [tuple(row[name] for name in ("taken", "camera", "latitude", "longitude", "prompt")) for row in rows()]
    whole = (
        datetime(2024, 2, 29, 13, 5, 9),
        "NIKON D90",
        pytest.approx(-33.86),
        -70.5,
        "NIKON D90 at 2024-02-29 13:05:09",
    )
    assert found == [*[whole] * 3, (None, "NIKON D90", None, None, "NIKON D90 at "), (None, None, None, None, " at ")]
    assert "latitude" not in swatch.caption("a.jpg", "-o", "-").stdout
    assert "add --exif" in swatch.caption("a.jpg", "-p", "{camera}", "-o", "-", status=2).stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.ts", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.mkv", {"pace": lambda number: number + 100}),
        ("open-gop.mp4", {"x264-params": "open-gop=1:bframes=5:b-adapt=0:scenecut=0"}),
    ],
)
def test_a_clips_frames_are_those_that_full_decoding_gives(name, options):
    film(name, **options)
    frames = every_frame(name)
    with open(name, "rb") as file:
        found = list(clips.clips_of(clips.duration_of(file), 6))
        assert [clip[:2] for clip in found] == [(0, 6), (6, 12), (12, 18), (18, 20)]
        for clip in found:
            numbers = [int(5 * (clip.start + share * (clip.end - clip.start))) for share in (0.25, 0.75)]
            assert [own.tobytes() for own in clips.read_clip(file, clip, 2, None).frames] == [
                frames[n].tobytes() for n in numbers
            ]


def stretches():
    return sorted((row["start"], row["end"]) for row in rows() if row["path"] == "a.mp4")


def test_clips_resume_by_stretch_and_follow_their_video(swatch):
    Path("a.mp4").write_text("damaged"), paint_folder(1)
    job = "a.mp4", "photos", "--clip-seconds", 6, "--frames", 2, "-p", "From {start} s"
    swatch.caption(*job, status=3)
    film("a.mp4")
    swatch.caption(*job, "--limit", 2)
    swatch.caption(*job)
    assert (stretches(), len(swatch.seen)) == ([(0, 6), (6, 12), (12, 18), (18, 20)], 5)
    assert [(row["start"], row["prompt"]) for row in rows()[:3]] == [
        (None, "From  s"),
        (0, "From 0.0 s"),
        (6, "From 6.0 s"),
    ]
    assert cli("show", "captions.parquet", "--where", "start >= 0", "--paths").stdout == "a.mp4\n"
    one = cli("show", "captions.parquet", "--where", "start = 6", "--paths").stdout.strip()
    cli("caption", one, "--redo", "--frames", 1)
    assert (one, [row["start"] for row in rows() if row["made_with"]]) == ("a.mp4#t=6,12", [6])
    cli("caption", "a.mp4", "--redo", "--frames", 1)
    assert {len(row["caption"]) for row in rows()} == {7}
    assert "Nothing to do. 5 already" in swatch.caption(*job).stderr
    film("a.mp4", count=35)
    swatch.caption(*job)
    assert stretches() == [(0, 6), (6, 7)]

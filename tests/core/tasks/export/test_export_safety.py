"""An export loses no earlier work, and gives away nothing private."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
from datasets import load_dataset
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from mmtool import core
from mmtool.core.media.video import read_video
from mmtool.core.tasks.export import api
from tests.core.media.test_video import film
from tests.helpers import captions, cli, paint, paint_folder

OUTPUTS = pytest.mark.parametrize("output", [("--webdataset", "train"), ("--metadata", "metadata.jsonl")])
FETCH = "--fetch-urls", "--allow-private-urls"


@pytest.fixture(autouse=True)
def _without_clip(monkeypatch):
    monkeypatch.setattr(api, "token_limit", lambda *_: None)


def export(*arguments, table="captions.parquet", status=0):
    return " ".join(cli("export", table, *arguments, status=status).stderr.split())


def exported():
    return {path: path.read_bytes() for path in [*Path().glob("train/*.tar"), *Path().glob("metadata.*")]}


def members(ending):
    with tarfile.open("train/00000.tar") as tar:
        return [tar.extractfile(member).read() for member in tar if member.name.endswith(ending)]


def sidecars():
    return [path.read_text() for path in sorted(Path("photos").glob("*.txt"))]


@OUTPUTS
def test_an_earlier_export_stays_until_the_new_one_is_whole(swatch, output):
    paint_folder(3)
    swatch.caption("photos")
    export(*output)
    before = exported()
    os.remove("photos/0001.png")
    for flags in (), ("--overwrite",):
        assert "1 of 3 captions cannot be exported" in export(*output, *flags, status=1)
    assert "No caption is selected" in export(*output, "--where", "false", status=1)
    assert (exported(), [*Path().rglob("*.tmp"), *Path().rglob("*.lock")]) == (before, [])
    export(*output, "--where", "path != 'photos/0001.png'")
    assert [b"#000001" in data for data in exported().values()] == [False]


@OUTPUTS
def test_another_tables_export_needs_overwrite_but_a_moved_project_does_not(swatch, output, monkeypatch):
    Path("project").mkdir(), monkeypatch.chdir("project")
    for number, name in enumerate(["cats", "dogs"]):
        paint(f"{name}/a.png", number)
        swatch.caption(name, "-o", f"{name}.parquet")
    export(*output, table="cats.parquet")
    monkeypatch.chdir(shutil.move(Path.cwd(), Path.cwd().with_name("moved")))
    export(*output, table="cats.parquet")
    assert "another table's export" in export(*output, table="dogs.parquet", status=2)
    export(*output, "--overwrite", table="dogs.parquet")
    assert [b"#000001" in data for data in exported().values()] == [True]


@pytest.mark.parametrize("output", [{"webdataset": "train"}, {"metadata": "metadata.csv"}, {"report": "r.html"}])
def test_a_second_export_at_the_same_time_is_refused(swatch, output):
    paint_folder(1)
    swatch.caption("photos")
    refusals = []

    def second(*_):
        with pytest.raises(core.MmtoolError, match="Another export is writing") as refusal:
            core.export("captions.parquet", **output)
        refusals.append(refusal)

    assert (core.export("captions.parquet", **output, on_progress=second).captions, len(refusals)) == (1, 1)


def test_no_flag_replaces_the_tables_own_manifest(swatch):
    paint("a.png", 1), Path("list.csv").write_text("image,note\na.png,mine\n")
    swatch.caption("list.csv")
    cli("caption", "a.png", "--redo", "--max-new-tokens", 9)
    assert "the list that this table was made from" in export("--metadata", "list.csv", "--overwrite", status=2)
    assert "mine" in Path("list.csv").read_text()


def test_urls_are_fetched_side_by_side_and_keep_their_order(swatch, web):
    expected = paint_folder(12)
    Path("urls.csv").write_text("url\n" + "".join(f"{web.url}/{path}\n" for path in expected))
    swatch.caption("urls.csv", *FETCH)
    web.latency, web.most = 0.2, 0
    export("--webdataset", "train", *FETCH)
    assert 1 < web.most <= 8
    assert [text.decode() for text in members(".txt")] == list(expected.values())


def test_a_csv_holds_no_formula_and_still_loads(swatch):
    paint("d/=a.png", 1)
    swatch.caption("d")
    assert "spreadsheet" in export("--metadata", "d/metadata.csv", "--prefix", "=1+1 ")
    assert Path("d/metadata.csv").read_text().splitlines()[1] == '"./=a.png"," =1+1 #000001"'
    (row,) = load_dataset("imagefolder", data_dir=str(Path("d").absolute()), split="train", cache_dir="cache")
    assert row["image"].size == (8, 6)


def test_a_random_selection_is_drawn_once(swatch):
    paint_folder(60)
    swatch.caption("photos")
    shown = core.show("captions.parquet", where="random() < 0.5")
    assert len({shown["counts"]["rows"], shown["finish"]["stop"], *shown["prompts"].values()}) == 1


def test_two_images_with_one_relative_path_get_a_card_each(swatch, monkeypatch):
    for number, folder in enumerate("ab"):
        paint(f"{folder}/x.png", number)
        with monkeypatch.context() as inside:
            inside.chdir(folder)
            swatch.caption("x.png", "-o", "../captions.parquet")
    export("--report", "r.html")
    assert Path("r.html").read_text().count("<article") == 2


def private_photo(path, orientation):
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.BodySerialNumber] = orientation, "secret serial"
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (48.0, 51.0, 29.0)}
    notes.add_text("Comment", "secret note")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4, 3), np.uint8)
    image = Image.fromarray(pixels).resize((64, 32), Image.Resampling.BILINEAR)
    image.save(path, exif=exif, xmp=b"secret place", comment="secret note", pnginfo=notes, quality=95)
    Path(path).write_bytes(Path(path).read_bytes() + b"secret clip")


@pytest.mark.parametrize("ending", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_an_image_is_upright_and_bare_and_encoded_again_only_to_turn_it(swatch, ending, orientation):
    private_photo(path := Path(f"a{ending}").absolute(), orientation)
    swatch.caption(path)
    assert ("encoded again" in export("--webdataset", "train")) == (orientation != 1)
    shard, image = Path("train/00000.tar").read_bytes(), Image.open(io.BytesIO(members(ending)[0]))
    assert (b"secret" in shard, dict(image.getexif())) == (False, {})
    assert json.loads(members(".json")[0]) == {"path": path.name}
    difference = np.abs(np.asarray(image, int) - np.asarray(ImageOps.exif_transpose(Image.open(path))))
    assert difference.mean() <= (0 if orientation == 1 else 4)
    export("--webdataset", "train", "--keep-metadata")
    kept = Image.open(io.BytesIO(members(ending)[0]))
    assert (kept.size, kept.getexif().get(ExifTags.Base.Orientation, 1)) == (image.size, 1)
    assert (kept.getexif().get_ifd(ExifTags.IFD.GPSInfo)[1], json.loads(members(".json")[0])["path"]) == (
        "N",
        str(path),
    )


@pytest.mark.parametrize(
    ("ending", "rotation"),
    [(".mp4", 0), (".mov", 0), (".mkv", 0), (".mts", 0), (".avi", 0), (".mp4", 90), (".mov", -90)],
)
def test_a_video_is_upright_and_bare_and_keeps_its_sound(swatch, ending, rotation):
    film("silent.mp4", 20, "mpeg4" if ending == ".avi" else "libx264", rotation, bf="0")
    with av.open("silent.mp4") as source, av.open(f"a{ending}", "w") as target:
        target.metadata.update(location="+48.8583+002.2945/", title="secret", service_name="secret")
        pictures = target.add_stream_from_template(source.streams.video[0])
        sound = target.add_stream("aac", 8000, layout="mono")
        pictures.metadata["handler_name"] = "secret"
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = pictures
            target.mux(packet)
        noise = av.AudioFrame.from_ndarray(np.zeros((1, 32000), np.float32), "fltp", "mono")
        noise.sample_rate, noise.pts = 8000, 0
        target.mux([*sound.encode(noise), *sound.encode()])
    original = Path(f"a{ending}").read_bytes()
    swatch.caption(f"a{ending}")
    export("--webdataset", "train")
    (data,) = members(ending)
    assert (b"secret" in original, b"secret" in data) == (True, False)
    with av.open(io.BytesIO(data)) as copy:
        assert ("location" in str(copy.metadata).lower(), len(copy.streams.audio)) == (False, 1)
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in copy.decode(video=0)]
    shown = read_video(io.BytesIO(original), 20).frames
    assert np.abs(np.stack(frames) - np.stack(shown)).mean() <= (3 if rotation else 0)


def test_a_sidecar_keeps_its_wording_until_other_wording_is_given(swatch):
    paint_folder(1)
    swatch.caption("photos", "-p", "say \nB")
    export("--sidecar", ".txt", "--prefix", "ohwx, ", "--suffix", ".", "--single-line")
    cli("caption", "photos", "--redo", "-p", "say \nC", "--sidecar", ".txt")
    assert sidecars() == ["ohwx, #000000 C."]
    for flags, text in [
        ((), "ohwx, #000000 C."),
        (("--prefix", "sks "), "sks #000000 C."),
        (("--suffix", "", "--no-single-line"), "sks #000000\nC"),
    ]:
        export("--sidecar", ".txt", *flags)
        assert sidecars() == [text]


def test_only_overwrite_sidecars_replaces_a_persons_text_even_in_a_copied_folder(swatch, monkeypatch):
    Path("project").mkdir(), monkeypatch.chdir("project")
    paint_folder(3)
    swatch.caption("photos", "--sidecar", ".txt", "--prefix", "x ")
    monkeypatch.chdir(shutil.copytree(".", "../copy", copy_function=shutil.copyfile))
    Path("photos/0001.txt").write_text("mine"), Path("photos/0002.txt").write_text("#000002")  # less its prefix
    job = "photos", "--sidecar", ".txt", "-p", "say !"
    assert "Kept 2 sidecars" in swatch.caption(*job, "--overwrite").stderr
    assert sidecars() == ["x #000000!", "mine", "#000002"]
    assert sorted(captions().values()) == ["#000000!", "#000002", "mine"]
    swatch.caption(*job, "--overwrite", "--overwrite-sidecars")
    assert sidecars() == ["x #000000!", "x #000001!", "x #000002!"]


def test_another_tables_sidecars_need_overwrite(swatch):
    paint_folder(2)
    swatch.caption("photos", "--sidecar", ".txt")
    swatch.caption("photos", "-p", "say !", "-o", "other.parquet")
    Path("photos/0001.txt").write_text("mine")
    assert "Kept 1 sidecar from another table" in export("--sidecar", ".txt", table="other.parquet")
    assert sidecars() == ["#000000", "mine"]
    export("--sidecar", ".txt", "--overwrite", table="other.parquet")
    assert sidecars() == ["#000000!", "mine"]


def test_a_photo_gets_the_sidecar_that_it_shares_with_its_clip_unless_it_is_left_out(swatch):
    paint("photos/IMG_1.png", 1), film("photos/IMG_1.MOV", 3)
    for written in "Wrote 1 sidecar.", "Nothing to do":
        messages = swatch.caption("photos", "--sidecar", ".txt").stderr
        assert (written in messages, "IMG_1.MOV' gets no sidecar" in messages, sidecars()) == (True, True, ["#000001"])
    swatch.caption("photos", "--sidecar", ".txt", "--exclude", "*.png")
    assert len(sidecars()[0].split()) == 8


def test_a_name_too_long_costs_only_its_own_sidecar(swatch):
    paint("photos/" + "a" * 251 + ".png", 1), paint("photos/b.png", 2)
    assert "Left out 1 sidecar" in swatch.caption("photos", "--sidecar", ".caption").stderr
    assert Path("photos/b.caption").read_text() == "#000002"


@OUTPUTS
def test_an_unfinished_table_does_not_replace_a_whole_export(swatch, output):
    paint_folder(3)
    swatch.caption("photos"), export(*output)
    whole = exported()
    swatch.caption("photos", "--overwrite", "--limit", 1)
    assert "it has 3 captions, and the table now has 1" in export(*output, status=1)
    assert exported() == whole
    export(*output, "--overwrite")
    assert exported() != whole


def test_a_new_sidecar_gets_the_trigger_word_of_its_neighbours(swatch):
    paint("photos/a.png", 1)
    swatch.caption("photos", "--sidecar", ".txt", "--prefix", "ohwx, ")
    paint("photos/b.png", 2)
    swatch.caption("photos", "--sidecar", ".txt")
    assert sidecars() == ["ohwx, #000001", "ohwx, #000002"]

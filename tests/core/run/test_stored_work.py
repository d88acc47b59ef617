"""Ordinary mistakes lose no stored row, and leave none doubled or stale."""

import datetime
import json
import os
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool.core.storage.names import digest
from tests.helpers import ROOT, captions, cli, finish, paint, paint_folder, rows, start
from tests.scenes import counts, read, write

both_shapes = pytest.mark.parametrize("output", ["out.parquet", "out/"])


def put(path, text):
    Path(path).write_text(text)
    return path


def column(name, path="captions.parquet"):
    return [row[name] for row in rows(path)]


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@both_shapes
def test_an_overwrite_without_a_result_changes_nothing(swatch, output):
    put("list.csv", "image\n" + "\n".join(paint_folder(3)))
    swatch.caption("list.csv", "-o", output)
    os.rename("photos", "unmounted")
    before = snapshot()
    said = swatch.caption("list.csv", "-o", output, "--overwrite", "-p", "Other", status=3).stderr
    assert ("is left as it was" in said, snapshot()) == (True, before)
    paint("photos/0002.png", 7)
    swatch.caption("list.csv", "-o", output, "--overwrite", "-p", "Other", status=3)
    assert column("caption", output) == [None, None, "#000007"]


def test_an_overwrite_without_a_result_keeps_a_killed_runs_journal(swatch):
    shutil.copytree(ROOT / "tests/release/format-1", ".", dirs_exist_ok=True)
    put("bad.png", "")
    before = snapshot()
    swatch.caption("bad.png", "-o", "killed.parquet", "--overwrite", status=3)
    assert snapshot().items() >= {path: data for path, data in before.items() if path.suffix == ".journal"}.items()
    assert not Path("killed.parquet").exists()


@pytest.mark.parametrize(
    "words",
    [
        "caption set/data.parquet -o set/../set/data.parquet",
        "caption set -o soft.parquet",
        "caption set/*.parquet -o hard.parquet",
        "caption set/data.parquet --save-features soft.parquet",
        "caption photos -o photo.parquet",
        "caption photos -o photos/",
        "caption list.csv --report list.html",
        "caption photos/0000.csv --sidecar .csv",
        "segment scenes --masks scenes/.",
        "segment scenes --polygons scene.parquet",
        "profile set -o hard.parquet",
        "profile list.csv --trace list.csv",
        "calibrate-kv kv/stats.parquet -o kv",
        "calibrate-kv list.csv --eval kv/vllm/*.txt -o kv --export vllm",
        "calibrate-kv list.csv -o kv -m kv/vllm",
    ],
)
def test_no_output_may_be_a_source(swatch, words):
    paint_folder(1)
    for folder in "set", "kv/vllm":
        os.makedirs(folder)
    for path in "set/data.parquet", "kv/stats.parquet":
        pq.write_table(pa.table({"image": [Path("photos/0000.png").read_bytes()]}), path)
    put("list.csv", "image\nphotos/0000.png"), put("photos/0000.csv", "image\n0000.png"), put("kv/vllm/a.txt", "Words")
    links = {"soft.parquet": "set/data.parquet", "photo.parquet": "photos/0000.png", "list.html": "list.csv"}
    for link, target in (links | {"scene.parquet": write("scenes/a.tif", counts())}).items():
        os.symlink(target, link)
    os.link("set/data.parquet", "hard.parquet")
    before, (command, *rest) = snapshot(), words.split()
    model = "mndwi" if command == "segment" else swatch.folder
    said = cli(command, "-m", model, *rest, "--overwrite", status=2).stderr
    assert any(cause in " ".join(said.split()) for cause in ("is also read", "would replace", "image's sidecar"))
    assert (snapshot(), swatch.loads) == (before, 0)


def test_a_piped_list_may_name_the_runs_own_table_but_no_dataset_that_it_would_replace(swatch):
    expected = paint_folder(1)
    for _ in range(2):
        finish(start(*swatch.command("-")), b"photos\n" + b"captions.parquet" * Path("captions.parquet").exists())
    assert captions() == expected
    pq.write_table(pa.table({"image": list(expected)}), "data.parquet")
    finish(start(*swatch.command("-", "-o", "data.parquet", "--overwrite")), b"photos\ndata.parquet", status=2)
    assert rows("data.parquet") == [{"image": "photos/0000.png"}]


def test_an_output_may_lie_in_a_folder_of_shards(tiny_model):
    paint("a.png", 1)
    os.mkdir("set")
    pq.write_table(pa.table({"image": [Path("a.png").read_bytes()]}), "set/data.parquet")
    outputs = "-o", "set/out.parquet", "--save-features", "set/features.parquet"
    job = "caption", "set", "-m", tiny_model("llava"), "--max-new-tokens", 1, *outputs
    cli(*job)
    assert "Nothing to do. 1 already done." in cli(*job).stderr


def test_rows_that_differ_only_in_a_kept_column_each_keep_a_row(swatch):
    paint("a.png", 1)
    for notes, stored in ("xyz", "xyz"), ("zxy", "xyz"), ("zwx", "wxz"), ("vzwx", "vwxz"), ("w", "vwxz"):
        swatch.caption(put("list.csv", "image,note\n" + "".join(f"a.png,{n}\n" for n in notes)), "--keep", "note")
        assert "".join(sorted(column("note"))) == stored
    assert swatch.seen == ["#000001"]


def test_questions_that_the_first_release_stored_by_position_are_found(swatch):
    def ask(*lines):
        text = "image,q,note\n" + "".join(f"a.png,{line}\n" for line in lines)
        return swatch.caption(put("list.csv", text), "-p", "{q}", "--keep", "note").stderr

    paint("a.png", 1)
    ask("A,1", "B,2", "C,3")
    table, keys = pq.read_table("captions.parquet"), [digest(os.path.realpath("a.png"))]
    keys += [digest(keys[0]), digest(digest(keys[0]))]
    for name, values in {"item_id": keys, "item_stamp": [one.split(";")[0] for one in column("item_stamp")]}.items():
        table = table.set_column(table.column_names.index(name), name, [values])
    pq.write_table(table, "captions.parquet")
    assert "Nothing to do. 2 already done." in ask("C,3", "B,2")
    ask("D,4", "C,5", "A,1")
    assert "Nothing to do" in ask("A,1", "B,2", "C,5", "D,4")
    assert sorted(row["prompt"] + row["note"] for row in rows()) == ["A1", "B2", "C5", "D4"]


def test_a_date_that_the_first_release_quoted_in_its_prompt_is_not_asked_again(swatch):
    paint("a.png", 1)
    pq.write_table(pa.table({"image": ["a.png"], "day": [datetime.date(2020, 1, 2)]}), "list.parquet")
    swatch.caption("list.parquet", "-p", "On {day}")
    (row,), schema = rows(), pq.read_schema("captions.parquet")
    row |= {"item_id": digest(os.path.realpath("a.png")), "item_stamp": row["item_stamp"].split(";")[0]}
    pq.write_table(pa.Table.from_pylist([row | {"prompt": 'On "2020-01-02"'}], schema), "captions.parquet")
    assert "Nothing to do. 1 already done." in swatch.caption("list.parquet", "-p", "On {day}").stderr


def test_shards_agree_on_which_row_is_whose(swatch):
    paint("a.png", 1)
    for notes in "xy", "yz":
        put("list.csv", "image,q,note\n" + "".join(f"a.png,{q},{note}\n" for q in "ABCDE" for note in notes))
        for shard in "0/2", "1/2":
            swatch.caption("list.csv", "-p", "{q}", "--keep", "note", "-o", "out/", "--shard", shard)
    assert sorted(row["prompt"] + row["note"] for row in rows("out")) == [q + note for q in "ABCDE" for note in "yz"]


def test_other_files_under_the_same_relative_path_keep_their_own_rows(swatch, monkeypatch):
    output = Path("first/captions.parquet").absolute()
    for number, card in enumerate(["first", "second", "first"]):
        paint(output.parent.parent / card / f"{min(number, 1)}.png", number)
        paint(output.parent.parent / card / "0.png", 10 + (card == "second"))
        monkeypatch.chdir(output.parent.parent / card)
        swatch.caption(".", "-o", output)
    assert sorted(column("caption", output)) == ["#000001", "#000002", "#00000a", "#00000b"]


def test_a_link_that_points_elsewhere_is_no_move(swatch):
    for number in 1, 2:
        paint(f"batch{number}/a.png", number)
        Path("current").unlink(missing_ok=True)
        os.symlink(f"batch{number}", "current")
        swatch.caption("current")
    assert column("caption") == ["#000001", "#000002"]


@both_shapes
def test_a_mended_dataset_loses_its_error_rows_and_no_others(swatch, output):
    with tarfile.open("whole.tar", "w", format=tarfile.GNU_FORMAT) as tar:
        for path in paint_folder(3):
            tar.add(path)
    Path("shard.tar").write_bytes(Path("whole.tar").read_bytes()[:2048])
    put("shard.parquet", "PAR1"), put("list.csv", "image\nphotos/typo.png"), put("other.csv", "image\nabsent.png")
    swatch.caption("shard.tar", "shard.parquet", "list.csv", "other.csv", "-o", output, status=3)
    shutil.copy("whole.tar", "shard.tar")
    pq.write_table(pa.table({"image": ["photos/0001.png"]}), "shard.parquet")
    put("list.csv", "image\nphotos/0000.png")
    swatch.caption("shard.tar", "--limit", 1, "-o", output)
    assert sum(error is not None for error in column("error", output)) == 4, "the tar was not read to its end"
    swatch.caption("shard.tar", "shard.parquet", "list.csv", "-o", output)
    assert [path for path, text in captions(output).items() if text is None] == ["absent.png"]


@both_shapes
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 0.5, 2], [1.0, 0.5, 2.0]),
        ([None, 3, None], [None, 3, None]),
        ([1, "many", ["a"]], ["1", "many", '["a"]']),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([True, 2], ["true", "2"]),
    ],
)
def test_a_kept_column_widens_from_run_to_run(swatch, output, values, expected):
    for number, value in enumerate(values):
        paint(f"{number}.png", number)
        put("list.jsonl", json.dumps({"image": f"{number}.png", "score": value}))
        swatch.caption("list.jsonl", "--keep", "score", "-o", output)
    assert repr(column("score", output)) == repr(expected)


def test_a_kept_column_widens_within_a_run(swatch, monkeypatch):
    monkeypatch.setattr("mmtool.core.table.table.MAX_UNSAVED_ITEMS", 8)
    scores = [*range(80), 0.5]
    paint("a.png", 1)
    with tarfile.open("a.tar", "w") as tar:
        for number, score in enumerate(scores):
            tar.add("a.png", f"{number}.png"), tar.add(put("a.json", json.dumps({"score": score})), f"{number}.json")
    swatch.caption("a.tar", "--keep", "score")
    assert column("score") == scores


def test_kept_categories_at_any_depth_resume(swatch):
    category = pa.dictionary(pa.int8(), pa.string())
    for name in "ab":
        paint(f"{name}.png", 1)
        kept = {
            "tags": pa.array([[name]], pa.list_(category)),
            "of": pa.array([{"x": name}], pa.struct({"x": category})),
        }
        pq.write_table(pa.table({"image": [f"{name}.png"], **kept}), "data.parquet")
        swatch.caption("data.parquet", "--keep", "tags", "--keep", "of")
    assert (column("tags"), column("of")) == ([["a"], ["b"]], [{"x": "a"}, {"x": "b"}])


@pytest.mark.parametrize("copied", [False, True])
def test_a_sidecar_follows_its_image_until_someone_edits_it(swatch, copied):
    for number in 1, 2:
        paint("a.png", number), paint("b.png", number)
        swatch.caption(".", "--sidecar", ".txt", "--prefix", "P ")
        put("b.txt", "Mine")
        if copied:  # which drops extended attributes
            os.replace(shutil.copyfile("a.txt", "copy"), "a.txt")
    assert [Path(name).read_text() for name in ("a.txt", "b.txt")] == ["P #000002", "Mine"]


def test_a_mask_never_changes_under_a_table(swatch):
    masks = []
    for seed, output in enumerate(["january.parquet", "february.parquet", "february.parquet"]):
        cli("segment", write("latest.tif", counts(seed=seed)), "-m", "mndwi", "-o", output)
        masks.append((path := rows(output)[0]["mask_path"], read(path)))
    assert all((read(path) == pixels).all() for path, pixels in masks)
    assert (masks[0][1] != masks[1][1]).any()


def test_a_scene_is_redone_when_a_side_file_changes_how_it_is_read():
    def run():
        return "Segmented" in cli("segment", "scenes", "-m", "mndwi").stderr

    def auxiliary(inside):
        put("scenes/a.tif.aux.xml", f'<PAMDataset><PAMRasterBand band="3">{inside}</PAMRasterBand></PAMDataset>')

    write("scenes/a.tif", counts() // 2 + 1000)
    assert [run(), run()] == [True, False]
    auxiliary('<Metadata>\n<MDI key="STATISTICS_MEAN">3</MDI>\n</Metadata>')
    assert not run()
    put("MTD_MSIL2A.xml", "<BOA_ADD_OFFSET band_id='0'>-1000</BOA_ADD_OFFSET>")
    assert [run(), run(), rows("segments.parquet")[0]["offset"]] == [True, False, [-0.1, -0.1]]
    auxiliary("<NoDataValue>5</NoDataValue>")
    assert [run(), run()] == [True, False]
    os.remove("MTD_MSIL2A.xml")
    assert [run(), rows("segments.parquet")[0]["offset"]] == [True, [0, 0]]


@pytest.mark.parametrize("size", [1100, 1540, 3100, 3585])
def test_a_cut_tar_asks_no_question_without_its_text(swatch, size):
    with tarfile.open("whole.tar", "w", format=tarfile.GNU_FORMAT) as tar:
        for number in range(3):
            paint(f"{number}.png", number)
            tar.add(f"{number}.png"), tar.add(put(f"{number}.txt", f"L{number}"))
    for end, status in (size, 3), (None, 0), (size, 3), (None, 0):
        Path("a.tar").write_bytes(Path("whole.tar").read_bytes()[:end])
        swatch.caption("a.tar", "-p", "Say {txt}", "--keep", "txt", status=status)
        answered = sorted((row["prompt"], row["txt"]) for row in rows() if row["caption"])
        assert answered == [(f"Say L{number}", f"L{number}") for number in range(len(answered))]
    assert len(answered) == len(rows()) == 3


def test_a_row_number_has_one_row(swatch):
    paint_folder(2)
    images = [path.read_bytes() for path in sorted(Path("photos").iterdir())]
    for order in 1, -1:
        pq.write_table(pa.table({"image": images[::order], "q": ["A", "B"][::order]}), "data.parquet")
        swatch.caption("data.parquet", "-p", "{q}")
    assert {row["path"][-1] + row["prompt"] + row["caption"] for row in rows()} == {"0B#000001", "1A#000000"}


def test_an_overwrite_without_a_result_keeps_the_report(swatch):
    job = put("list.csv", "image\n" + "\n".join(paint_folder(1))), "--report", "report.html"
    swatch.caption(*job)
    before = Path("report.html").read_text()
    os.rename("photos", "unmounted")
    swatch.caption(*job, "--overwrite", status=3)
    assert Path("report.html").read_text() == before


def test_side_files_beside_a_link_count():
    os.symlink(write("store/blob.tif", counts()), "a.tif")
    cli("segment", "a.tif", "-m", "mndwi")
    put("a.tif.aux.xml", "<PAMDataset><SRS>EPSG:32701</SRS></PAMDataset>")
    cli("segment", "a.tif", "-m", "mndwi")
    assert column("crs", "segments.parquet") == ["EPSG:32701"]

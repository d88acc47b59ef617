import gc
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool import core
from mmtool.core.tasks.caption.loader import LocalBackend
from tests.helpers import captions, cli, footer, paint, paint_folder, rows

both_shapes = pytest.mark.parametrize("output", ["out.parquet", "out/"])


@both_shapes
def test_a_rerun_does_what_is_new_changed_or_failed_and_nothing_else(swatch, output):
    expected = paint_folder(4)
    Path("photos/bad.png").touch()
    swatch.caption("photos", "-o", output, status=3)
    swatch.caption("photos", "-o", output, status=3)
    assert swatch.loads == 1, "a file that is still bad is no reason to load the model"
    expected |= {
        name: paint(name, n) for n, name in enumerate(["photos/0001.png", "photos/bad.png", "photos/new.png"], 10)
    }
    os.remove("photos/0002.png")
    os.utime("photos/0003.png", (1, 1))
    swatch.caption("photos", "-o", output)
    assert captions(output) == expected
    assert sorted(swatch.seen[4:]) == ["#00000a", "#00000b", "#00000c"]


def test_nothing_to_do_leaves_the_model_and_the_output_alone(swatch):
    paint_folder(2)
    swatch.caption("photos")
    before = os.stat("captions.parquet")
    assert "Nothing to do. 2 already done." in swatch.caption("photos", "--batch-size", 1).stderr
    assert (swatch.loads, os.stat("captions.parquet").st_mtime_ns) == (1, before.st_mtime_ns)
    assert sorted(os.listdir()) == ["captions.parquet", "photos"]


def test_another_spelling_is_the_same_item(swatch, monkeypatch):
    expected = paint_folder(2)
    os.symlink("photos", "alias")
    swatch.caption("photos", "./photos/0000.png", "alias")
    monkeypatch.chdir("photos")
    swatch.caption(".", Path("../alias/0001.png").absolute(), "-o", "../captions.parquet")
    assert (captions("../captions.parquet"), swatch.loads) == (expected, 1)


@both_shapes
def test_a_project_that_was_copied_elsewhere_resumes(swatch, monkeypatch, output):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    expected = paint_folder(3)
    swatch.caption("photos", "-o", output)
    monkeypatch.chdir(shutil.copytree(".", "../there", copy_function=shutil.copy))
    swatch.caption("photos", "-o", output)
    assert (captions(output), swatch.loads) == (expected, 1)


def test_limit_takes_the_first_items(swatch):
    expected = paint_folder(5)
    for _ in range(2):
        swatch.caption("photos", "--limit", 2)
        assert list(captions()) == list(expected)[:2]
    swatch.caption("photos")
    assert (captions(), len(swatch.seen)) == (expected, 5)


@pytest.mark.parametrize(
    "change",
    [
        ["--prompt", "Other"],
        ["--max-new-tokens", 5],
        ["--detail", "high"],
        ["--precision", "float16"],
        ["--temperature", 1],
    ],
)
def test_other_settings_are_refused_by_name(swatch, change):
    paint_folder(2)
    swatch.caption("photos")
    before = Path("captions.parquet").read_bytes()
    assert f"{change[0]} was " in swatch.caption("photos", *change, status=2).stderr
    assert Path("captions.parquet").read_bytes() == before
    swatch.caption("photos/0001.png", *change, "--overwrite")
    assert list(captions()) == ["photos/0001.png"]


def test_a_changed_model_is_refused_and_auto_keeps_the_stored_precision(swatch):
    paint_folder(2)
    swatch.caption("photos", "--precision", "float16", "--limit", 1)
    swatch.caption("photos")
    assert footer().items() >= {"format_version": 3, "command": "caption", "precision": "float16"}.items()
    swatch.configure(other="weights")
    assert "--revision was" in swatch.caption("photos", status=2).stderr


@pytest.mark.parametrize("parquet", [True, False])
def test_another_programs_file_is_replaced_only_with_overwrite(swatch, parquet):
    expected, output = paint_folder(1), Path("captions.parquet")
    pq.write_table(pa.table({"precious": [1]}), output) if parquet else output.write_text("precious")
    before = output.read_bytes()
    assert "--overwrite" in swatch.caption("photos", status=2).stderr
    swatch.caption("photos", "--overwrite", "-m", "./no-such-model", status=2)
    assert output.read_bytes() == before
    swatch.caption("photos", "--overwrite")
    assert captions() == expected


def test_a_folder_with_other_tables_is_never_emptied(swatch):
    paint_folder(1)
    Path("tables").mkdir()
    pq.write_table(pa.table({"precious": [1]}), "tables/mine.parquet")
    assert "mine.parquet" in swatch.caption("photos", "-o", "tables/", "--overwrite", status=2).stderr
    assert rows("tables/mine.parquet") == [{"precious": 1}]


@pytest.mark.parametrize("spoil", [lambda data: data[:-20], lambda data: data[:40] + b"xxxx" + data[44:]])
def test_a_damaged_part_is_set_aside_and_redone(swatch, spoil):
    expected = paint_folder(4)
    swatch.caption("photos", "-o", "out/", "--limit", 2)
    swatch.caption("photos", "-o", "out/")
    part = min(Path("out").iterdir())
    part.write_bytes(spoil(part.read_bytes()))
    assert "is damaged" in swatch.caption("photos", "-o", "out/").stderr
    assert (captions("out"), len(swatch.seen)) == (expected, 6)


@both_shapes
def test_the_output_opens_in_every_reader(swatch, output):
    import datasets
    import duckdb
    import pandas
    import polars

    expected = [*paint_folder(3).values(), None]
    Path("photos/bad.png").touch()
    swatch.caption("photos", "-o", output, "--limit", 3)
    swatch.caption("photos", "-o", output, status=3)
    files = output + "*.parquet" if output.endswith("/") else output
    dataset = datasets.load_dataset("parquet", data_files=files, split="train", cache_dir="cache")
    assert list(dataset["caption"]) == expected
    assert polars.read_parquet(output)["caption"].to_list() == expected
    assert pandas.read_parquet(output)["caption"].dropna().tolist() == expected[:3]
    assert [row[0] for row in duckdb.sql(f"SELECT caption FROM '{files}'").fetchall()] == expected


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_settings_that_are_left_out_are_the_tables_and_overwrite_starts_from_the_defaults(swatch, output):
    paint("photos/a.png", 1)
    swatch.caption("photos", "-o", output, "-p", "say one", "-p", "say two", "--exif", "--no-stop-on-loop")
    paint("photos/b.png", 2)
    cli("caption", "photos", "-o", output)
    assert sorted(row["caption"] for row in rows(output)) == [
        f"#00000{n}{word}" for n in "12" for word in ("one", "two")
    ]
    assert "--prompt was" in cli("caption", "photos", "-o", output, "-p", "say one", status=2).stderr
    swatch.caption("photos", "-o", output, "--overwrite")
    assert [(row["caption"], "camera" in row) for row in rows(output)] == [("#000001", False), ("#000002", False)]


def test_a_back_end_is_stopped_after_a_run_and_after_its_captioner(swatch, monkeypatch):
    events, start = [], LocalBackend.start

    @contextmanager
    def watched(backend):
        events.append("start")
        with start(backend) as worker:
            yield worker
        events.append("stop")

    monkeypatch.setattr(LocalBackend, "start", watched)
    paint("a.png", 1)
    swatch.caption("a.png"), swatch.caption("a.png")
    captioner = core.Captioner(swatch.folder)
    list(captioner("a.png")), list(captioner("a.png"))
    assert events == ["start", "stop", "start"]
    del captioner
    gc.collect()
    assert events == ["start", "stop"] * 2

import json
import os
import shutil
import signal
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mmtool import core
from tests.helpers import (
    ROOT,
    SwatchModel,
    captions,
    cli,
    finish,
    footer,
    pack,
    paint,
    paint_folder,
    rows,
    start,
    wait_until,
)


def redo(*arguments, status=0):
    return " ".join(cli("caption", "--redo", *arguments, status=status).stderr.split())


def by_path(table="captions.parquet"):
    return {row["path"]: row for row in rows(table)}


@pytest.mark.parametrize("table", ["t.parquet", "t/"])
def test_the_pipe_mends_cut_captions_of_every_kind_of_item_and_the_first_command_keeps_them(swatch, table):
    expected = pack(1, 2) | {"photos.zip#a#b.png": paint("x.png", 7), "rows.parquet#0": "#000007"}
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.write("x.png", "a#b.png")
    pq.write_table(pa.table({"image": [Path("x.png").read_bytes()]}), "rows.parquet")
    for number, name in enumerate(["a #1 [b].png", "two\nlines.png", os.fsdecode(b"caf\xe9.png")], 10):
        expected[f"odd/{name}".replace("\udce9", "\\xe9")] = paint(f"odd/{name}", number)
    first = "shards", "photos.zip", "rows.parquet", "odd", "-o", table, "--max-new-tokens", 3
    swatch.caption(*first)
    settings = footer(next(Path().glob("t/*.parquet"), table))
    paths = cli("show", table, "--where", "finish = 'length'", "--paths").stdout_bytes
    finish(start("caption", "-", "--redo", "--max-new-tokens", 256, "-o", table), paths)
    assert captions(table) == expected
    assert footer(next(Path().glob("t/*.parquet"), table)) == settings
    assert {json.loads(row["made_with"])["max_new_tokens"] for row in rows(table)} == {256}
    assert "Nothing to do. 7 already done" in swatch.caption(*first).stderr


def test_only_the_named_rows_change_with_the_tables_own_settings(swatch):
    paint_folder(3)
    swatch.caption("photos", "-p", "say {stem}", "--max-new-tokens", 9, "--system", "Be brief.")
    before = by_path()
    Path("link.png").symlink_to("photos/0001.png")
    redo("link.png", "--max-new-tokens", 10)
    after = by_path()
    changed = after.pop("photos/0001.png")
    assert (changed["caption"], json.loads(changed["made_with"])["system"]) == ("#000001000", "Be brief.")
    assert after == {path: row for path, row in before.items() if path != "photos/0001.png"}
    assert core.show("captions.parquet")["redone"] == [{"rows": 1, "settings": {"max_new_tokens": 10}}]


def test_a_row_of_another_model_and_prompt_survives_a_touch_and_a_move_but_not_a_new_image(
    swatch, tmp_path, monkeypatch
):
    (tmp_path / "other").mkdir(), Path("project").mkdir()
    other = SwatchModel(tmp_path / "other")
    monkeypatch.chdir("project")
    paint("a.png", 1), paint("twin.png", 1)
    swatch.caption(".")
    redo("a.png", "-m", other.folder, "-p", "say !")
    assert (other.seen, json.loads(by_path()["a.png"]["made_with"])["model"]) == (["#000001"], str(other.folder))
    os.utime("a.png", (1, 1))
    swatch.caption(".")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "moved", copy_function=shutil.copy))
    shutil.copy("a.png", "copy.png")
    swatch.caption(".")
    assert captions() == {"a.png": "#000001!", "twin.png": "#000001", "copy.png": "#000001"}
    paint("a.png", 2)
    swatch.caption(".")
    assert (by_path()["a.png"]["caption"], by_path()["a.png"]["made_with"]) == ("#000002", None)


def test_a_manifests_questions_and_kept_values_come_from_the_table(swatch):
    paint("a.png", 1)
    Path("list.csv").write_text("image,q,id\na.png,one,1\na.png,two,2\na.png,two,3\n")
    first = "list.csv", "-p", "say {q}", "--keep", "id", "--max-new-tokens", 8
    swatch.caption(*first)
    Path("list.csv").rename("away")
    redo("a.png", "--max-new-tokens", 20)
    Path("away").rename("list.csv")
    assert "Nothing to do" in swatch.caption(*first).stderr
    assert sorted((row["id"], row["caption"][7:]) for row in rows()) == [("1", "one"), ("2", "two"), ("3", "two")]


def test_one_of_several_prompts_leaves_the_others_unless_the_image_has_changed(swatch):
    paint("a.png", 1)
    swatch.caption("a.png", "-p", "say aa", "-p", "say bb", "--max-new-tokens", 8)
    redo("a.png", "-p", "say bb", "--max-new-tokens", 9)
    assert sorted((row["caption"], bool(row["made_with"])) for row in rows()) == [
        ("#000001a", False),
        ("#000001bb", True),
    ]
    paint("a.png", 2)
    redo("a.png", "-p", "say bb")
    assert sorted(row["caption"] for row in rows()) == ["#000002a", "#000002b"]


def test_a_failed_redo_keeps_the_old_row(swatch):
    paint_folder(2), paint("new.png", 9)
    swatch.caption("photos")
    before = rows()
    Path("photos/0000.png").write_text("damaged")
    Path("photos/0001.png").unlink()
    messages = redo("photos/0000.png", "photos/0001.png", "new.png", status=3)
    assert "3 images failed; old rows are kept" in messages
    assert "new.png: the table has no row for it" in messages
    assert rows() == before


def test_a_killed_redo_keeps_each_row_old_or_new(swatch):
    expected = paint_folder(20)
    swatch.caption("photos", "--max-new-tokens", 3)
    slow = SwatchModel(Path(shutil.copytree(swatch.folder, "slow")).absolute())
    slow.configure(seconds=0.2)
    process = start("caption", "photos", "--redo", "-m", slow.folder, "--max-new-tokens", 9, "--batch-size", 1)
    wait_until(lambda: core.show("captions.parquet")["redone"])
    process.send_signal(signal.SIGKILL)
    finish(process, status=-9)
    assert "Nothing to do" in swatch.caption("photos", "--max-new-tokens", 3).stderr
    assert all(text in ("#00", expected[path]) for path, text in captions().items())
    assert 0 < list(captions().values()).count("#00") < len(rows()) == 20


def test_a_redo_from_another_folder_mends_an_error_row_and_its_sidecar_follows(swatch, monkeypatch):
    paint_folder(2)
    Path("photos/bad.png").touch()
    first = "photos", "--max-new-tokens", 3, "--sidecar", ".txt"
    swatch.caption(*first, status=3)
    Path("photos/0001.txt").write_text("mine")
    paint("photos/bad.png", 5)
    with monkeypatch.context() as inside:
        inside.chdir("photos")
        assert cli("show", "../captions.parquet", "--paths").stdout.split() == [
            "../photos/0000.png",
            "../photos/0001.png",
            "../photos/bad.png",
        ]
        redo(".", "-o", "../captions.parquet", "--max-new-tokens", 9)
    assert "Nothing to do" in swatch.caption(*first).stderr
    assert [path.read_text() for path in sorted(Path("photos").glob("*.txt"))] == ["#000000", "mine", "#000005"]


def test_an_empty_selection_is_nothing_to_do(swatch):
    swatch.caption(paint("a.png", 1) and "a.png")
    assert "Nothing to do" in finish(start("caption", "-", "--redo"), b"")[1]


def test_a_table_of_the_first_release_can_be_redone():
    shutil.copytree(ROOT / "tests/release/format-1", ".", dirs_exist_ok=True)
    old = rows()[0]
    paint(old["path"], 9)
    redo(old["path"], "-m", "swatch")
    assert (by_path()[old["path"]]["caption"], by_path()[old["path"]]["item_id"]) == ("#000009", old["item_id"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--overwrite"], "does not apply"),
        (["-o", "-"], "Name it with -o"),
        (["-o", "none.parquet"], "no table"),
        (["--choices", "a,b"], "keeps the table's columns"),
        (["--exif"], "keeps the table's columns"),
    ],
)
def test_what_a_redo_refuses(swatch, words, message):
    paint("a.png", 1)
    swatch.caption("a.png")
    before = rows()
    assert message in redo("a.png", *words, status=2)
    with pytest.raises(core.UsageError, match="takes paths"):
        core.caption(Image.open("a.png"), redo=True)
    assert rows() == before


def test_where_spares_an_items_other_rows_and_a_slip_in_the_prompt_is_refused(swatch):
    paint("a.png", 1)
    swatch.caption("a.png", "-p", "say a", "-p", "say bbb", "--max-new-tokens", 9)
    redo("a.png", "--where", "finish = 'length'", "--max-new-tokens", 20)
    before = rows()
    assert sorted((row["caption"][7:], bool(row["made_with"])) for row in before) == [("a", False), ("bbb", True)]
    assert "close to the table's prompt 'say bbb'" in redo("a.png", "-p", "bbb ", status=2)
    assert rows() == before
    messages = redo("a.png", "-p", "say c")
    assert "replaces the rows of all 2 prompts" in messages
    assert "An earlier redo made 1 of these rows with another --max-new-tokens" in messages
    assert captions() == {"a.png": "#000001c"}


def test_the_same_redo_goes_on_where_it_stopped_but_follows_a_hint(swatch):
    for path in paint_folder(3):
        Path(path).with_suffix(".tags").write_text("a")
    swatch.caption("photos", "-p", "say {tags}", "--max-new-tokens", 3)
    redo("photos", "--max-new-tokens", 20, "--limit", 2)
    Path("photos/0000.tags").write_text("b")
    assert "1 already done" in redo("photos", "--max-new-tokens", 20)
    assert (sorted(swatch.seen[5:]), captions()["photos/0000.png"]) == (["#000000", "#000002"], "#000000b")

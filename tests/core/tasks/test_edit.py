"""A person's words outrank the model's, whether they come from `edit` or from a sidecar."""

import os
import shutil
from pathlib import Path

import pytest

from mmtool import core
from mmtool.core.table.layout import layout_of
from mmtool.core.table.opening import open_store
from tests.helpers import ROOT, captions, cli, paint, paint_folder, rows

A, B = "photos/0000.png", "photos/0001.png"
SIDECAR = Path("photos/0000.txt")


@pytest.fixture
def table(swatch):
    paint_folder(3), swatch.caption("photos")


def edit(*words, status=0):
    return cli("edit", "captions.parquet", *words, status=status).stderr


def export(*words):
    return cli("export", "captions.parquet", "--sidecar", ".txt", *words).stderr


def test_set_replace_and_restore(table):
    assert "Would change 3 rows of 3" in edit("--replace", "#", "no. ", "--dry-run")
    assert captions()[A] == "#000000"
    assert "Changed 1 row of 1" in edit(A, "--set", "Line one\n'; DROP TABLE t; <b>")
    assert "Changed 1 row of 2" in edit("--where", "caption LIKE '#%'", "--replace", "01", "one")
    assert {row["path"]: row["model_caption"] for row in rows()} == {
        A: "#000000",
        B: "#000001",
        "photos/0002.png": None,
    }
    assert "Changed 2 rows" in edit("photos", "--restore")
    assert [(row["caption"][0], row["model_caption"]) for row in rows()] == [("#", None)] * 3


def test_a_rejected_item_stays_out_of_exports_and_reruns_until_it_is_restored(table, swatch):
    Path("photos/bad.png").write_text("no image"), swatch.caption("photos", status=3)
    cli("export", "captions.parquet", "--metadata", "metadata.jsonl")
    edit(A, "--set", "Mine"), edit(A, "photos/bad.png", "--reject"), paint(A, 0xFF)
    swatch.caption("photos", "--sidecar", ".txt"), swatch.caption("photos", "--redo", "-o", "captions.parquet")
    assert ("#0000ff" in swatch.seen, SIDECAR.exists()) == (False, False)
    assert core.export("captions.parquet", metadata="metadata.jsonl").metadata_rows == 2
    assert cli("show", "captions.parquet", "--where", "rejected", "--paths").stdout.split() == [A, "photos/bad.png"]
    assert "1 edited, 2 rejected" in cli("show", "captions.parquet").stdout
    edit(A, "--restore"), swatch.caption("photos")
    assert [(row["caption"], row["model_caption"]) for row in rows() if row["path"] == A] == [("Mine", "#0000ff")]


def test_purge_removes_only_gone_and_rejected_rows_and_no_file(table, swatch):
    os.remove(B), swatch.caption("photos"), edit(A, "--reject")
    assert "Removed 2 rows" in edit("--purge")
    assert (list(captions()), Path(A).exists()) == (["photos/0002.png"], True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([A], "Give one of"),
        ([A, "--reject", "--restore"], "Give one of"),
        (["--reject"], "Say which rows"),
        ([A, "typo.png", "--reject"], "no row for typo.png"),
        (["--where", "nothing > 1", "--reject"], "does not work"),
        (["--replace", "", "x"], "needs a text"),
    ],
)
def test_a_wrong_edit_changes_nothing(table, words, message):
    before = rows()
    assert (message in edit(*words, status=2), rows()) == (True, before)


def test_a_table_that_a_run_writes_is_not_edited(table):
    with open_store(layout_of("captions.parquet"), False, ""):
        assert "Another run is writing" in edit(A, "--reject", status=1)


def test_one_of_several_prompts_is_chosen_and_a_schemas_answers_are_refused(swatch):
    paint_folder(1), swatch.caption("photos", "-p", "say one", "-p", "say two")
    assert "several prompts" in edit(A, "--set", "Mine", status=2)
    edit(A, "--where", "prompt LIKE '%two'", "--set", "Mine")
    assert [row["caption"] for row in rows()] == ["#000000one", "Mine"]


def test_a_table_of_the_first_release_can_be_edited():
    shutil.copy(ROOT / "tests/release/format-1/captions.parquet", ".")
    before = {row["item_id"]: row for row in rows()}
    edit("--where", "error IS NULL", "--reject")
    assert {row["item_id"]: {name: row[name] for name in before[row["item_id"]]} for row in rows()} == before
    assert [bool(row["rejected"]) for row in rows()] == [row["error"] is None for row in rows()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_edited_sidecar_becomes_the_caption_less_its_prefix_and_suffix(table, swatch, encoding):
    export("--prefix", "ohwx, ", "--suffix", ", photo")
    SIDECAR.write_bytes(saved := "ohwx, un café au lait, photo\r\n".encode(encoding))
    Path("photos/0001.txt").write_text("ohwx, #000001, photo\n")  # only saved again
    cli("export", "captions.parquet", "--folder", "train"), export()
    assert (Path("train/0000.txt").read_text(), SIDECAR.read_bytes()) == ("un café au lait", saved)
    swatch.caption("photos")
    assert [(row["caption"], row["model_caption"]) for row in rows() if row["model_caption"]] == [
        ("un café au lait", "#000000")
    ]


def test_a_new_prefix_keeps_an_edit_that_no_run_has_seen(table, swatch):
    export("--prefix", "old, "), SIDECAR.write_text("old, Mine")
    export("--prefix", "new, "), export("--prefix", "newer, ")
    assert SIDECAR.read_text() == "newer, Mine"
    for flags in [], ["--overwrite", "--sidecar", ".txt"]:
        swatch.caption("photos", *flags)
        assert (captions()[A], SIDECAR.read_text()) == ("Mine", "newer, Mine")


def test_an_old_sidecar_undoes_no_later_edit_or_redo_and_only_a_redo_by_name_replaces_it(table, swatch):
    export(), SIDECAR.write_text("First")
    edit(A, "--set", "Second"), swatch.caption("photos"), swatch.caption("photos", "--redo", "-p", "say !")
    assert (captions()[A], captions()[B], SIDECAR.read_text()) == ("Second", "#000001!", "First")
    export()
    assert SIDECAR.read_text() == "Second"
    SIDECAR.write_text("Third"), swatch.caption(A, "--redo"), swatch.caption("photos"), export()
    assert (captions()[A], SIDECAR.read_text()) == ("#000000", "#000000")


def test_writing_the_models_words_back_undoes_the_edit(table, swatch):
    export()
    for text in "Mine", "#000000", "Mine":
        SIDECAR.write_text(text), swatch.caption("photos")
        assert (captions()[A], sum(bool(row["model_caption"]) for row in rows())) == (text, text == "Mine")


@pytest.mark.parametrize("new", ["photos/renamed", "photos/deeper/renamed"])
def test_a_sidecar_that_moved_with_its_image_is_still_read(table, swatch, new):
    export(), SIDECAR.write_text("Mine"), os.makedirs("photos/deeper")
    os.rename(A, f"{new}.png"), SIDECAR.rename(f"{new}.txt")
    for text in "Mine", "Mine again":
        Path(f"{new}.txt").write_text(text), swatch.caption("photos")
        assert (captions()[f"{new}.png"], len(rows())) == (text, 3)


def test_edits_are_read_in_a_copied_project_and_never_from_another_tables_or_a_strangers_text(
    table, swatch, monkeypatch
):
    Path("photos/0001.txt").write_text("A licence"), export()
    swatch.caption("photos", "-p", "say ?", "-o", "other.parquet")
    shutil.copytree(".", "../copy-" + Path.cwd().name, copy_function=shutil.copyfile)
    monkeypatch.chdir("../copy-" + Path.cwd().name)
    SIDECAR.write_text("Mine"), swatch.caption("photos"), swatch.caption("photos", "-o", "other.parquet")
    assert (captions()[A], captions()[B], captions("other.parquet")[A]) == ("Mine", "#000001", "#000000?")

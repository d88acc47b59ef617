"""Pages as items. Page N of a test document has the colour N, which the swatch model gives as its caption."""

import io
import os
import shutil
import signal
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

from mmtool import core
from mmtool.core.errors import ItemError
from mmtool.core.formats import isolation
from mmtool.core.formats.pdf import PDF
from mmtool.core.media import pieces
from mmtool.core.media.images import read_picture
from mmtool.core.registry.modalities import DecodeOptions
from tests.helpers import cli, json_rows, paint, rows


def pdf(path, colours, sizes=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    canvas = Canvas(path, **options)
    for number, colour in enumerate(colours):
        canvas.setPageSize(size := (sizes or {}).get(number + 1, (200, 300)))
        canvas.setFillColor(f"#{colour:06x}"), canvas.rect(0, 0, *size, stroke=0, fill=1)
        canvas.drawString(20, 20, f"words {{of}} {colour}"), canvas.showPage()
    canvas.save()
    return path


def tiff(path, colours):
    first, *rest = (Image.new("RGB", (8, 6), f"#{colour:06x}") for colour in colours)
    first.save(path, save_all=True, append_images=rest)
    return path


def pages(table="captions.parquet"):
    found = {(row["path"], row["page"]): row["error"] or row["caption"] for row in rows(table)}
    assert len(found) == len(rows(table))
    return found


def expected(path, colours):
    return {(path, number): f"#{colour:06x}" for number, colour in enumerate(colours, 1)}


@pytest.mark.parametrize(("write", "name"), [(pdf, "a.pdf"), (tiff, "a.tif")])
def test_pages_are_selected_resumed_redone_and_dropped_one_by_one(swatch, write, name):
    write(name, [1, 2, 3, 4, 5])
    swatch.caption(name, "--pages", "2, 4-")
    assert sorted(page for _, page in pages()) == [2, 4, 5]
    swatch.caption(name), swatch.caption(name, "--pages", "1")
    assert (pages(), len(swatch.seen)) == (expected(name, [1, 2, 3, 4, 5]), 5)
    assert cli("show", "captions.parquet", "--where", "page = 3", "--paths").stdout == f"{name}#page=3\n"
    swatch.caption(f"{name}#page=3", "--redo", "-p", "say  again")
    swatch.caption(name, "--pages", "5", "--redo", "-p", "say  more")
    assert list(dict(sorted(pages().items())).values())[2:] == ["#000003 again", "#000004", "#000005 more"]
    write(name, [7, 8]), swatch.caption(name)
    assert pages() == expected(name, [7, 8])
    write(name, [9]), swatch.caption(name)
    assert pages() == {(name, 1 if write is pdf else None): "#000009"}


@pytest.mark.parametrize("text", ["0", "3-1", "two", "1,,2", "-3"])
def test_a_wrong_range_is_refused(swatch, text):
    assert "--pages takes" in swatch.caption(pdf("a.pdf", [1]), f"--pages={text}", status=2).stderr


def test_a_photo_job_takes_a_folders_pdfs_only_when_asked(swatch):
    paint("scans/a.png", 9), pdf("scans/b.PDF", [1, 2])
    swatch.caption("scans", "--include", "*")
    assert pages() == {("scans/a.png", None): "#000009"}
    for number, words in enumerate([("scans", "--include", "*.pdf"), ("scans/*.PDF",), ("scans/b.PDF",)]):
        swatch.caption(*words, "-o", table := f"{number}.parquet")
        assert pages(table) == expected("scans/b.PDF", [1, 2])


def test_shards_divide_one_document(swatch):
    pdf("a.pdf", range(1, 13))
    swatch.caption("a.pdf", "--shard", "0/2", "-o", "out/")
    assert 0 < len(swatch.seen) < 12
    swatch.caption("a.pdf", "--shard", "1/2", "-o", "out/")
    assert (pages("out"), len(swatch.seen)) == (expected("a.pdf", range(1, 13)), 12)


def test_edits_stay_on_their_page_through_a_rename_and_a_move_of_the_project(swatch, monkeypatch):
    pdf("old/a.pdf", [1, 2, 3, 4]), monkeypatch.chdir("old"), swatch.caption("a.pdf", "--pages", "1-2")
    cli("edit", "captions.parquet", "a.pdf#page=2", "--set", "mine")
    shutil.copytree(".", "../new"), monkeypatch.chdir("../new"), swatch.caption("a.pdf", "--pages", "3-")
    assert pages() == expected("a.pdf", [1, 2, 3, 4]) | {("a.pdf", 2): "mine"}
    os.rename("a.pdf", "b.pdf"), swatch.caption("b.pdf")
    assert (pages(), len(swatch.seen)) == (expected("b.pdf", [1, 2, 3, 4]) | {("b.pdf", 2): "mine"}, 4)


def test_a_row_that_was_stored_for_a_whole_tiff_becomes_its_first_page(swatch, monkeypatch):
    with monkeypatch.context() as before_pages:
        before_pages.setattr("mmtool.core.tasks.splitting.Splitter.items_of", lambda _, item: [item])
        swatch.caption(tiff("a.tif", [1, 2]), "--sidecar", ".txt")
    pq.write_table(pq.read_table("captions.parquet").drop_columns("page"), "captions.parquet")
    Path("a.txt").write_text("mine")
    assert "1 sidecar for pages after the first" in swatch.caption("a.tif", "--sidecar", ".txt").stderr
    assert (pages(), swatch.seen) == ({("a.tif", 1): "mine", ("a.tif", 2): "#000002"}, ["#000001", "#000002"])
    Path("a.txt").write_text("mine again"), cli("export", "captions.parquet", "--sidecar", ".txt")
    swatch.caption("a.tif")
    assert pages() == {("a.tif", 1): "mine again", ("a.tif", 2): "#000002"}


@pytest.mark.parametrize(("dtype", "big"), [(np.uint8, False), (np.uint16, True)])
def test_thumbnails_overviews_and_masks_are_no_pages(swatch, dtype, big):
    with tifffile.TiffWriter("a.tif", bigtiff=big) as file:
        for value, kind in (9, 1), (200, 0), (9, 1), (100, 2), (9, 1):
            level = value * (np.iinfo(dtype).max // 255)
            file.write(np.full((8, 8, 3), level, dtype), subfiletype=kind, photometric="rgb", metadata=None)
        file.write(np.ones((8, 8), bool), subfiletype=4, photometric="mask", metadata=None)
    swatch.caption("a.tif")
    assert pages() == {("a.tif", 1): "#c8c8c8", ("a.tif", 2): "#646464"}


def test_a_fax_gets_square_pixels():
    Image.new("1", (204, 98)).save(file := io.BytesIO(), "TIFF", compression="group4", dpi=(204, 98))
    assert read_picture(file).image.size == (204, 204)


def test_a_prompt_takes_the_pages_text_in_a_folder_an_archive_and_a_store(swatch, s3):
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.write(pdf("a.pdf", [1, 2]))
    s3.put("a.pdf")
    swatch.caption("a.pdf", "b.zip", f"s3://{s3.bucket}/a.pdf", "--include", "*.pdf", "-p", "say  {text}")
    assert sorted(pages().values()) == ["#000001 words {of} 1"] * 3 + ["#000002 words {of} 2"] * 3


def test_a_datasets_own_page_column_is_kept_apart(swatch):
    Path("list.csv").write_text(f"path,page\n{pdf('a.pdf', [1, 2])},77\n")
    swatch.caption("list.csv", "--keep", "page")
    assert sorted((row["page"], row["mmtool_page"]) for row in rows()) == [("77", 1), ("77", 2)]
    assert cli("show", "captions.parquet", "--where", "mmtool_page = 2", "--paths").stdout == "a.pdf#page=2\n"


@pytest.mark.parametrize(("side", "size"), [(100, (100, 150)), (2048, (1366, 2048)), (None, (1366, 2048))])
def test_a_page_is_rendered_at_the_models_size(side, size):
    with open(pdf("a.pdf", [1]), "rb") as file:
        assert PDF.decode(file, DecodeOptions(useful_side=side)).image.size == size


def test_a_bad_file_or_page_costs_only_itself(swatch, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_PAGES", 3)
    pdf("in/huge.pdf", [1, 2, 3], {2: (200_000, 200_000)}), pdf("in/locked.pdf", [1], encrypt="secret")
    pdf("in/long.pdf", [1, 2, 3, 4]), Path("in/torn.pdf").write_bytes(b"%PDF-1.4 and no more")
    data = Path(tiff("whole.tif", [1, 2, 3])).read_bytes()
    Path("in/cut.tif").write_bytes(data[: tifffile.TiffFile("whole.tif").pages[2].offset + 1])
    swatch.caption("in", "--include", "*.{pdf,tif}", status=3)
    wanted = expected("in/huge.pdf", [1, 2, 3]) | expected("in/cut.tif", [1, 2]) | {("in/cut.tif", 3): "cut short"}
    wanted |= {("in/huge.pdf", 2): "over the limit of 200", ("in/locked.pdf", None): "encrypted"}
    wanted |= {("in/long.pdf", None): "limit of 3", ("in/torn.pdf", None): "damaged"}
    assert {key: wanted[key] in text for key, text in pages().items()} == dict.fromkeys(wanted, True)
    pdf("in/torn.pdf", [5, 6]), swatch.caption("in/torn.pdf")
    assert {key: text for key, text in pages().items() if "torn" in key[0]} == expected("in/torn.pdf", [5, 6])


def test_a_file_that_cannot_be_split_just_now_keeps_its_rows(swatch, monkeypatch):
    swatch.caption(pdf("a.pdf", [1, 2]))
    monkeypatch.setattr(pieces, "MAX_PAGES", 1), swatch.caption("a.pdf")
    assert pages() == expected("a.pdf", [1, 2])


def crash(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(_):
    time.sleep(600)


def whole(file):
    return file.read()


@pytest.mark.parametrize(("work", "words"), [(crash, "crashes its decoder"), (hang, "limit of 1 seconds")])
def test_a_crash_or_a_hang_in_the_helper_costs_one_call(monkeypatch, request, work, words):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath)), monkeypatch.setattr(isolation, "_idle", [])
    with monkeypatch.context() as hurried, pytest.raises(ItemError, match=words):  # noqa: PT012
        hurried.setattr(isolation, "MAX_SECONDS", 1)
        isolation.isolated(work, io.BytesIO())
    assert isolation.isolated(whole, io.BytesIO(data := os.urandom(200_000))) == data


def test_pages_are_embedded_searched_joined_and_exported(swatch, tiny_model):
    swatch.caption(pdf("a.pdf", [0xFF0000, 0x00FF00, 0x0000FF]))
    cli("embed", "a.pdf", "-m", tiny_model("clip")), paint("green.png", 0x00FF00)
    for name, found in ("a.pdf", "a.pdf#page=1"), ("a.pdf#page=3", "a.pdf#page=3"):
        assert core.search("embeddings.parquet", image=name)[0].path == found
    assert core.edit("captions.parquet", where="page = 2", reject=True, dry_run=True).paths == ["a.pdf#page=2"]
    best = core.search("embeddings.parquet", image="green.png", join="captions.parquet")
    assert (len(best), best[0].path) == (3, "a.pdf#page=2")
    where = "captions.caption = '#0000ff'"
    assert list(core.selected_paths("embeddings.parquet", join="captions.parquet", where=where)) == ["a.pdf#page=3"]
    cli("export", "captions.parquet", "--folder", "set", "--metadata", "metadata.jsonl", "--report", "report.html")
    assert [row["page"] for row in json_rows(Path("metadata.jsonl").read_text())] == [1, 2, 3]
    assert (Image.open("set/a-p2.jpg").getpixel((9, 9))[1], Path("set/a-p2.txt").read_text()) == (255, "#00ff00")
    assert Path("report.html").read_text().count("<h3>page ") == 3

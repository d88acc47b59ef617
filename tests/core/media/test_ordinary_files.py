"""Archives, manifests and Python lists as other programs write them."""

import csv
import io
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmtool import core
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.folders import Walker
from mmtool.core.storage.kinds import MEDIA
from tests.helpers import captions, cli, json_rows, paint, rows

PNG = b"\x89PNG\r\n"


def pack(path, members):
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members:
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as tar:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def items(path, **selection):
    (source,) = open_dataset(path, Selection(**selection))
    return list(source.items(Walker(MEDIA, Counter())))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@settings(max_examples=30)
@given(
    st.sampled_from(["a.tar", "a.tar.gz", "a.zip"]),
    st.permutations([f"{stem}.{ending}" for stem in "aabc" for ending in ("png", "jpg", "txt", "json")]),
)
def test_members_may_come_in_any_order_and_the_last_of_a_name_counts(path, order):
    members = [(name, b'{"n": %d}' % number) for number, name in enumerate(order)]
    last = {name: number for number, name in enumerate(order)}
    pack(path, members)
    for columns, count in ((), 6), (("png", "jpg"), 3):
        found = items(path, fields=("txt", "n"), image_columns=columns)
        assert len(found) == count
        for item in found:
            stem = item.name[0]
            assert item.fields == {"txt": members[last[f"{stem}.txt"]][1].decode(), "n": last[f"{stem}.json"]}
            own = [f"{stem}.png", f"{stem}.jpg"] if columns else [item.name]
            assert set(item.parts) == {members[last[name]][1] for name in own}


@pytest.mark.parametrize("stem", ["{}", "photo.{}.v2"])
def test_texts_may_all_follow_the_images_in_any_encoding(stem):
    images = [(f"{stem.format(n)}.png", PNG) for n in range(200)]
    texts = [(f"{stem.format(n)}.txt", f"Café {n}".encode(["utf-8", "utf-16", "cp1252"][n % 3])) for n in range(200)]
    found = items(pack("a.tar.gz", images + texts), fields=("txt",))
    assert [item.fields["txt"] for item in found] == [f"Café {n}" for n in range(200)]


def test_a_text_past_the_limit_is_an_error_and_not_an_empty_prompt():
    found = items(pack("a.tar", [("a.png", PNG), ("a.txt", b"x" * (2 << 20))]), fields=("txt",))
    assert "a.txt: the member has 2,097,152 bytes" in found[0].problem


def test_an_img2dataset_folder_is_its_tars(swatch):
    paint("a.png", 1)
    Path("set").mkdir()
    for shard in "00000", "00001":
        pack(f"set/{shard}.tar", [("0.png", Path("a.png").read_bytes()), ("0.json", b'{"url": "u"}')])
        pq.write_table(pa.table({"key": ["0"], "url": ["http://127.0.0.1:9/a.png"]}), f"set/{shard}.parquet")
        Path(f"set/{shard}_stats.json").write_text("{}")
    swatch.caption("set", "--keep", "url")
    assert captions() == {"set/00000.tar#0": "#000001", "set/00001.tar#0": "#000001"}


cells = st.text('ab ",;', min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(max_examples=100)
@given(
    st.lists(cells | st.sampled_from(["two\nlines", "a\ttab"]), min_size=1, max_size=5),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_tsv_that_pandas_wrote_is_read_back(texts, quoting):
    pd.DataFrame({"image": "a.png", "text": texts}).to_csv("a.tsv", sep="\t", index=False, quoting=quoting)
    assert [item.fields["text"] for item in items("a.tsv", fields=("text",))] == texts


@pytest.mark.parametrize(
    "texts",
    [['"Open', "plain", 'pizza 12"'], ['"Hello"'], ['"Big" cat', '"Yes, sir"', 'say "hi"'], ['"never closed', "x"]],
)
@pytest.mark.parametrize("text_first", [False, True])
def test_quotes_in_a_plain_tsv_are_text(texts, text_first):
    table = [("image", "text"), *((f"{number}.png", text) for number, text in enumerate(texts))]
    Path("a.tsv").write_text("".join("\t".join(row[:: -1 if text_first else 1]) + "\n" for row in table))
    assert [item.fields["text"] for item in items("a.tsv", fields=("text",))] == texts


def test_excel_quotes_a_comma_in_a_tsv_too():
    Path("a.tsv").write_text('image\ttext\na.png\t"red, round"\n')
    assert items("a.tsv", fields=("text",))[0].fields == {"text": "red, round"}


def test_a_stray_quote_in_a_csv_swallows_no_rows_silently():
    Path("a.csv").write_text('image,text\na.png,"Open\nb.png,plain\nc.png,12"\nd.png,fine\n')
    assert "a quote in line 2 runs on to line 4" in items("a.csv")[0].problem


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_list_cell_as_pandas_writes_it_beside_a_long_cell(swatch, kind):
    paint("it's.png", 1), paint("b, c.png", 2)
    pd.DataFrame({"images": [kind(["it's.png", "b, c.png"])], "text": "x" * 140_000}).to_csv("a.csv", index=False)
    swatch.caption("a.csv", "--keep", "text")
    assert [(row["caption"], len(row["text"])) for row in rows()] == [("#000001 #000002", 140_000)]


def test_an_inner_list_in_python_may_hold_paths(swatch):
    paint("a.png", 1), paint("b.png", 2)
    sources = [["a.png", Path("b.png")], ("b.png", Image.open("a.png")), ["a.png", "absent.png"]]
    found = sorted(core.caption(sources, None, model=swatch.folder).rows, key=lambda row: str(row["caption"]))
    assert [row["caption"] for row in found] == ["#000001 #000002", "#000002 #000001", None]
    assert found[2]["error"].startswith("absent.png: cannot read the file")


def test_the_context_caps_the_token_limit_before_memory_is_planned(tiny_model):
    paint("a.png", 1)
    Path("short.json").write_text('{"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}')
    job = "a.png", "-m", tiny_model("llava"), "--memory", "8GiB", "--max-new-tokens", 10**9, "--schema", "short.json"
    (row,) = json_rows(cli("caption", *job, "-o", "-").stdout)
    assert row["finish"] == "stop"


def test_a_caption_that_the_context_cut_gets_advice_that_works(tiny_model):
    paint("a.png", 1)
    messages = cli("caption", "a.png", "-m", tiny_model("llava"), "-p", "x" * 2013, "-o", "-").stderr
    assert "1 caption filled the model's context" in messages
    assert "--max-new-tokens" not in messages


def test_a_short_row_between_two_quotes_is_not_swallowed():
    Path("a.tsv").write_text('image\ttext\n0.png\t"Open\n1.png\tplain\n2.png\n3.png\tpizza 12"\n4.png\tlast\n')
    texts = [item.fields["text"] for item in items("a.tsv", fields=("text",))]
    assert texts == ['"Open', "plain", "", 'pizza 12"', "last"]


def test_a_printed_list_of_path_objects(swatch):
    paint("a.png", 1), paint("b.png", 2)
    Path("a.csv").write_text(f'images\n"{[Path("a.png"), np.str_("b.png")]}"\n')
    swatch.caption("a.csv")
    assert rows()[0]["caption"] == "#000001 #000002"


@pytest.mark.parametrize("unquoted", [False, True])
def test_an_img2dataset_folder_with_an_empty_and_a_missing_shard(swatch, unquoted):
    Path("set").mkdir()
    for number in range(3):
        pq.write_table(pa.table({"key": ["0"], "url": ["u"], "error_message": [""]}), f"set/{number}.parquet")
    paint("0.png", 1)
    with tarfile.open("set/0.tar", "w") as tar, tarfile.open("set/1.tar", "w"):
        tar.add("0.png")
    swatch.caption(*(sorted(Path("set").iterdir()) if unquoted else ["set"]))
    assert [row["caption"] for row in rows()] == ["#000001"]
    assert "it is empty" in swatch.caption("set/1.tar", status=2).stderr
    swatch.caption("set", "-o", "set/0.parquet", "--overwrite", status=2)


@pytest.mark.parametrize(("kept", "is_whole"), [(1, True), (0.5, False)])
def test_a_jpeg_may_end_in_zeros_only_after_its_pixels(swatch, kept, is_whole):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), "uint8")).save("a.jpg", quality=100)
    data = Path("a.jpg").read_bytes()
    Path("a.jpg").write_bytes(data[: int(kept * len(data))].ljust(4 * len(data), b"\0"))
    swatch.caption("a.jpg", status=0 if is_whole else 3)
    assert (rows()[0]["error"] is None) == is_whole


@pytest.mark.parametrize("named", [False, True])
def test_companions_bins_and_raw_thumbnails_get_no_caption(swatch, named):
    for name in "a.png", "a.THM", "b.LRV", "c.lrf", "#recycle/a.png", "#snapshot/1/a.png", "@Recently-Snapshot/a.png":
        paint(f"card/{name}", 1)
    Image.new("RGB", (160, 120)).save("card/d.nef", "TIFF")
    Image.new("RGB", (160, 120)).save("card/e.tif", tiffinfo={254: 1, 50706: b"\1\4\0\0"})  # a DNG by its tags
    swatch.caption(*(filter(Path.is_file, Path("card").iterdir()) if named else ["card"]), status=3)
    assert captions() == {"card/a.png": "#000001", "card/d.nef": None, "card/e.tif": None}
    assert "nothing matches" in swatch.caption("card/*/*.png", status=2).stderr


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", ["照片/海边.png", "照片/猫.png"]),
        ("gbk", [f"相册/IMG_{number:04}.png" for number in range(20)]),
        ("cp932", ["写真/東京タワー.png"]),
        ("cp866", ["Фото/море.png"]),
        ("cp437", ["café.png", "Größe.png"]),
        ("utf-8", ["猫.png", "é.png"]),
    ],
)
def test_a_zips_unmarked_names_are_read_as_their_system_wrote_them(swatch, monkeypatch, encoding, names):
    paint("a.png", 1)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipInfo, "_encodeFilenameFlags", lambda info: (info.filename.encode(encoding), 0))
        with zipfile.ZipFile("a.zip", "w") as archive:
            for name in names:
                archive.write("a.png", name)
    swatch.caption("a.zip")
    assert set(captions()) == {f"a.zip#{name}" for name in names}

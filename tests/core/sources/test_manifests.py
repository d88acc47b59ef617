import json
from pathlib import Path

import pytest

from tests.helpers import captions, paint, rows

PLAIN = 'image,label\nimg/a.png,café\nimg/b c.png,"x, y"\n'


@pytest.fixture(autouse=True)
def _images():
    paint("set/img/a.png", 1)
    paint("set/img/b c.png", 2)


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        'sep=;\n IMAGE ;Label\nimg\\a.png;café\n;\n\n"img/b c.png";x, y'.encode(),
        "Images\nExported on 1 May, by Ann\n\nFile Name\tlabel\t\nimg/a.png\tcafé\t\nimg/b c.png\tx, y\t\n".encode(),
        'Images,\n,\nlabel,shot\ncafé,img/a.png\nlabel,shot\n"x, y",img/b c.png\n'.encode(),
    ],
)
def test_csv_as_spreadsheets_save_it(swatch, data):
    Path("set/list.csv").write_bytes(data)
    swatch.caption("set/list.csv", "--keep", "label")
    found = [(row["path"], row["caption"], row["label"]) for row in rows()]
    assert found == [("set/img/a.png", "#000001", "café"), ("set/img/b c.png", "#000002", "x, y")]


@pytest.mark.parametrize("head", ["", "path\n", "My photos\nImages\npath\n"])
def test_one_column_with_or_without_a_header(swatch, head):
    Path("set/list.csv").write_text(head + "img/a.png\nimg/b c.png\n")
    swatch.caption("set/list.csv")
    assert list(captions().values()) == ["#000001", "#000002"]


def test_bad_rows_are_error_rows(swatch):
    lines = ['{"image": "img/a.png"}', "{broken", "[1]", '{"image": null}', '{"image": 7}', '{"image": "gone.png"}']
    Path("set/list.jsonl").write_text("\n".join([*lines, '{"Image": ["img/b c.png", "img/a.png"]}']))
    Path("set/list.csv").write_text('image,label\nimg/a.png,one,too many\nimg/b c.png,"never closed\nimg/a.png,x\n')
    swatch.caption("set/list.jsonl", status=3)
    causes = ["line 2 is not valid JSON", "not a JSON object", "no image", "holds a int", "No such file"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows()[1:6], strict=True))
    assert (rows()[0]["caption"], rows()[6]["caption"]) == ("#000001", "#000002 #000001")
    Path("set/list.csv").write_text("image,label\nimg/a.png,fine\n" + Path("set/list.csv").read_text()[12:])
    swatch.caption("set/list.csv", "--overwrite", status=3)
    assert "line 3 has 3 cells" in rows()[1]["error"]
    assert "lines 4 to 5 are not valid CSV" in rows()[2]["error"]


def test_resume_survives_reordering_and_follows_edits(swatch):
    command = ("set/list.csv", "-p", "{label} in {folder}/{name}", "--keep", "label")
    Path("set/list.csv").write_text("image,label\nimg/a.png,{stem}\nimg/a.png,again\nimg/b c.png,two\n")
    swatch.caption(*command)
    Path("set/list.csv").write_text("image,label\nimg/b c.png,TWO\nimg/a.png,{stem}\nimg/a.png,again\n")
    assert "2 already done" in swatch.caption(*command).stderr
    asked = ["{stem} in img/a.png", "again in img/a.png", "two in img/b c.png", "TWO in img/b c.png"]
    assert [row["prompt"] for row in rows()] == asked, "an edited question keeps its old row"


def test_kept_columns_have_types_and_never_take_a_results_place(swatch):
    records = [
        {"file_name": "img/a.png", "caption": "human", "score": 1, "tags": ["x"], "mixed": 1},
        {"file_name": "img/b c.png", "score": 2.5, "tags": [], "mixed": {"a": 1}},
    ]
    Path("set/metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    swatch.caption("set", *[word for name in ("caption", "score", "tags", "mixed") for word in ("--keep", name)])
    found = [[row[name] for name in ("caption", "source_caption", "score", "tags", "mixed")] for row in rows()]
    assert found == [["#000001", "human", 1.0, ["x"], "1"], ["#000002", None, 2.5, [], '{"a": 1}']]


def test_several_image_columns_must_be_chosen(swatch):
    Path("set/list.csv").write_text("before,after\nimg/a.png,img/b c.png\n")
    assert "several image columns: before, after" in swatch.caption("set/list.csv", status=2).stderr
    swatch.caption("set/list.csv", "--image-column", "after", "--image-column", "Before")
    assert rows()[0]["caption"] == "#000002 #000001"


@pytest.mark.parametrize("option", [["--keep", "lable"], ["-p", "A {lable}"], ["--image-column", "lable"]])
def test_a_missing_column_is_refused_with_the_list(swatch, option):
    Path("set/list.csv").write_text(PLAIN)
    assert "columns are: image, label" in swatch.caption("set/list.csv", *option, status=2).stderr
    assert swatch.loads == 0


def test_other_braces_in_a_prompt_are_text(swatch):
    swatch.caption("set/img/a.png", "-p", 'Give {"a": {"b": 1}} for {{name}} = {stem} {}')
    assert rows()[0]["prompt"] == 'Give {"a": {"b": 1}} for {name} = a {}'

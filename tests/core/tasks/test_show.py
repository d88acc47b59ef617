import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import ROOT, cli, paint, paint_folder


def show(*arguments):
    return json.loads(cli("show", *arguments, "--json").stdout)


@pytest.fixture
def table(swatch):
    paint_folder(4)
    for number, text in enumerate([" a b c" * 5, " is red", " is red too", "\x1b[2J [b]x"]):
        Path(f"photos/{number:04}.tags").write_text(text and f"|{text}")
    paint("photos/x.png", 8), paint("photos/y.png", 9)
    swatch.caption("photos", "-p", "say {tags}", "-o", "t[1]=a/", "--max-new-tokens", 30, status=3)
    return "t[1]=a"


def test_the_overview(table):
    found = show(table)
    assert found["counts"] == {"rows": 6, "items": 6, "succeeded": 4, "failed": 2}
    assert [(own["cause"], own["rows"]) for own in found["errors"]] == [("the hint file ... is missing", 2)]
    assert (found["settings"]["max_new_tokens"], found["finish"]) == (30, {"stop": 3, "length": 1})
    assert (found["lengths"]["tokens"]["min"], found["lengths"]["words"]["max"]) == (15, 12)
    assert found["openings"][0] == {"opening": "#000000| a b", "rows": 1}
    assert [row["path"] for row in found["worst"]["repetition"]] == ["photos/0000.png"]
    text = cli("show", table).stdout
    assert "\\x1b[2J [b]x" in text
    assert "\x1b" not in text


def test_where_selects_and_reaches_no_other_file(table):
    assert (
        cli("show", table, "--where", "caption LIKE '%red%'", "--paths", "-0").stdout
        == "photos/0001.png\0photos/0002.png\0"
    )
    assert show(table, "--where", "false")["counts"]["rows"] == 0
    assert "0 rows" in cli("show", table, "--where", "false").stdout
    for wrong in "nothing = 1", "1 = 1; DROP TABLE t", "caption = 1", "path IN (FROM read_csv('photos/0001.tags'))", "":
        result = cli("show", table, "--where", wrong, "--paths", status=2)
        assert (result.stdout, "The columns are: path, prompt" in result.stderr) == ("", True)


def test_it_imports_no_torch(table):
    code = "import sys; from mmtool.cli.main import app; app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code, "show", table], capture_output=True, check=True
    ).stdout.split()
    assert b"duckdb" in modules
    assert not {b"torch", b"transformers"} & set(modules)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((f"{kind}.parquet", kind) for kind in ("captions", "features", "segments", "polygons", "profile")),
        ("killed.parquet", "captions"),
        ("kv", "scales"),
        ("kv/stats.parquet", "stats"),
    ],
)
def test_every_kind_of_table_of_the_first_release(name, kind):
    shutil.copytree(ROOT / "tests/release/format-1", ".", dirs_exist_ok=True)
    before, found = sorted(Path().rglob("*")), show(name)
    assert (found["kind"], found["unfinished"]) == (kind, name == "killed.parquet")
    assert found["counts"]["rows"] == (1 if found["unfinished"] else len(pq.read_table(found["table"])))
    assert "Settings" in cli("show", name).stdout
    assert sorted(Path().rglob("*")) == before


def test_what_is_no_table():
    pq.write_table(pa.table({"a": [1]}), "other.parquet")
    Path("cut.parquet").write_text("PAR1")
    for name, message in {"other": "did not write", "cut": "not readable", "none": "no table"}.items():
        assert message in cli("show", f"{name}.parquet", status=2).stderr

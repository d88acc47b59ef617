"""What the installed package in tests/plugin adds, through its entry points."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from mmtool import core
from tests.core.media.test_video import film
from tests.helpers import ROOT, captions, finish, footer, paint, paint_folder, rows, start

pytestmark = pytest.mark.usefixtures("swatch")


def echo(*arguments, status=0):
    return finish(start("caption", "-m", "echo", *arguments), status=status)[1]


def test_the_plugin_uses_exported_names_alone():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "tests/plugin").glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    used = {(node.module, alias.name) for node in imports if node.module.startswith("mmtool") for alias in node.names}
    assert {("mmtool.core", "TunedFamily")} <= used <= {("mmtool.core", name) for name in core.__all__}


@pytest.mark.parametrize("batch", [1, 3, "auto"])
@pytest.mark.slow
def test_a_tuned_family_is_found_by_its_preset_and_runs_on_the_engines_cache(batch):
    expected = paint_folder(12)
    for count in range(1, 6):  # answers of several lengths, so that slots are freed and reused
        colours = [f"#{count}{number}00ff" for number in range(count)]
        Path(f"photos/000{count}.palette").write_text("\n".join(["PALETTE", *colours]))
        expected[f"photos/000{count}.palette"] = " ".join(colours)
    assert "falls back" not in echo("photos", "--batch-size", batch, "--limit", 9)
    assert "9 already done" in echo("photos", "--batch-size", batch)
    assert captions() == expected
    assert footer()["model"] == "echo"


def test_a_preset_may_stand_for_a_checkpoint(swatch, monkeypatch):
    monkeypatch.setattr("tests.plugin.mmtool_swatch.Swatch.presets", {"short": str(swatch.folder)})
    expected = paint_folder(2)
    for limit in (1, 2):
        core.caption("photos", model="short", limit=limit)
    assert (captions(), footer()["model"]) == (expected, str(swatch.folder))


@pytest.mark.slow
def test_a_modality_claims_its_files_in_every_kind_of_source():
    Path("in").mkdir()
    for name in ("in/a.palette", "in/no-extension", "in/misnamed.png"):
        Path(name).write_text(f"PALETTE #0000{len(name):02} #000002 #000003")
    Path("in/bad.palette").write_text("nothing")
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("z.palette", "PALETTE #00000f")
    paint("b.png", 7)
    Path("list.jsonl").write_text('{"shown": ["b.png", "in/a.palette"]}')
    echo("in", "set.zip", "list.jsonl", "--frames", 2, "--report", "report.html", status=3)
    assert list(captions().values()) == [
        "#000012 #000002",
        None,
        "#000015 #000002",
        "#000015 #000002",
        "#00000f",
        "#000007 #000012 #000002",
    ]
    assert rows()[1]["error"] == "the palette has no colours"
    assert Path("report.html").read_text().count("data:image/jpeg") == 5


def test_a_family_replaces_the_processor_of_video(swatch):
    film("a.mp4", 5)
    echo("a.mp4", "--frames", 3)
    assert captions() == {"a.mp4": "3 frames of 64 x 48"}
    swatch.caption("a.mp4", "--frames", 3, "--overwrite")
    assert (captions(), rows()[0]["width"]) == ({"a.mp4": "#ffffff #ffffff #ffffff"}, 64)


def test_a_tuned_family_is_profiled():
    paint_folder(3)
    finish(start("profile", "photos", "-m", "echo", "--max-new-tokens", 9))
    assert footer("profile.parquet")["profile"]["stages"]["prefill"] > 0


def test_a_rerun_with_nothing_to_do_does_not_import_torch(swatch):
    paint_folder(2)
    swatch.caption("photos")
    command = [sys.executable, "-X", "importtime", "-m", "mmtool.cli", *map(str, swatch.command("photos"))]
    messages = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Nothing to do" in messages
    assert {"mmtool.core.run.loop", "torch"} & {line.split("|")[-1].strip() for line in messages.splitlines()} == {
        "mmtool.core.run.loop"
    }

"""The built wheel, in an environment that cannot see the checkout. It borrows the dependencies, which are gigabytes."""

import io
import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from mmtool.core import ItemError
from mmtool.core.media.video import read_video
from tests.helpers import ROOT, SAMPLES, cli

pytestmark = pytest.mark.slow

IN_TURN = """
import gc, json, sys
from mmtool.cli.main import app
gc.disable()
for words in json.loads(sys.argv[1]):
    assert not app(words, standalone_mode=False), words
"""


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_all_commands_run_from_the_wheel(tiny_model):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "demo"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", "./source")
    shutil.rmtree("source")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "env/bin/python",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        *Path().glob("*.whl"),
    )
    (site,) = Path("env/lib").glob("*/site-packages")
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == ["mmtool"]
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run("env/bin/python", "-c", "import mmtool.core as c; print(c.__file__)").startswith(str(site.absolute()))
    samples, model = site / "mmtool/samples", ("-m", tiny_model("smolvlm"), "--max-new-tokens", 3)
    commands = [
        ["caption", samples / "photos", *model, "--report", "report.html"],
        ["show", "captions.parquet"],
        ["export", "captions.parquet", "--report", "exported.html"],
        ["segment", samples / "scenes", "-m", "mndwi"],
        ["calibrate-kv", *model],
        ["profile", *model],
    ]
    assert run("env/bin/mmtool", "--version").startswith("mmtool ")
    run("env/bin/python", "-c", IN_TURN, json.dumps([list(map(str, words)) for words in commands]))
    assert len(list(Path().glob("*.parquet")) + list(Path("kv-calibration").glob("*.parquet"))) == 5


def test_each_missing_extra_names_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "'.[ray]'" in cli("caption", SAMPLES, "--ray", "auto", status=2).stderr
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ItemError, match=r"'\.\[video\]'"):
        read_video(io.BytesIO(), 1)

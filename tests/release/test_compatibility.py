"""What has been released stays. Add to interface.json and the format-N/ folders; never change what they hold."""

import inspect
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import typer

from mmtool import core, quant
from mmtool.cli.main import app
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.folders import Walker
from mmtool.core.storage.kinds import MEDIA
from mmtool.quant.cache import CalibratedCache
from mmtool.quant.output.folder import OutputFolder
from mmtool.quant.output.tables import read_ranges
from tests.helpers import ROOT, cli, paint, rows
from tests.scenes import counts, write

HERE = Path(__file__).parent


def interface():
    """Each entry is one promise: a flag, or a Python name that the user docs or the example plugins show."""
    shown = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tests/plugin/*.py")]
    words = {word for path in shown if path.name != "architecture.md" for word in re.findall(r"\w+", path.read_text())}
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"mmtool {name} {flag}" for flag in [*option.opts, *option.secondary_opts] if flag[0] == "-")
    for package in (core, quant):
        for name in words.intersection(package.__all__):
            value, whole = getattr(package, name), f"{package.__name__}.{name}"
            yield whole
            if not inspect.isclass(value):
                for place, (keyword, parameter) in enumerate(inspect.signature(value).parameters.items()):
                    yield f"{whole}({'' if parameter.kind == parameter.KEYWORD_ONLY else f'{place}:'}{keyword})"
            elif not issubclass(value, Exception):
                members = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
                yield from (f"{whole}.{member}" for member in words & members if member[0] != "_")


def test_the_public_api_and_the_flags_are_pinned():
    pinned, present = set(json.loads((HERE / "interface.json").read_text())), set(interface())
    assert sorted(pinned - present) == [], f"these were released, and must keep working: {sorted(pinned - present)}"
    assert sorted(present - pinned) == [], f"add these to interface.json: {json.dumps(sorted(present - pinned))}"


@pytest.mark.parametrize(
    "command",
    ["caption", "show", "review", "edit", "export", "embed", "search", "dedupe", "segment", "calibrate-kv", "profile"],
)
def test_help_has_an_example(command):
    assert f"mmtool {command}" in cli(command, "--help").stdout.split("Examples:")[1]


@pytest.fixture
def stored():
    shutil.copytree(HERE / "format-1", ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("stored")
def test_format_1_tables_resume_whole():
    before = {name: rows(f"{name}.parquet") for name in ("captions", "segments", "polygons")}
    paint("new.png", 9)
    cli("caption", "new.png", "-m", "swatch")
    cli("segment", write("new.tif", counts()), "-m", "mndwi", "--polygons", "polygons.parquet")
    for name, old in before.items():
        now = rows(f"{name}.parquet")
        added = dict.fromkeys(now[0].keys() - old[0].keys())  # as nulls
        assert now[: len(old)] == [row | added for row in old] != now


@pytest.mark.usefixtures("stored")
def test_a_format_1_journal_is_published():
    paint("new.png", 9)
    cli("caption", "new.png", "-m", "swatch", "-o", "killed.parquet")
    assert [row["caption"] for row in rows("killed.parquet")] == ["#000001", "#000009"]


@pytest.mark.usefixtures("stored")
def test_the_other_format_1_outputs_open():
    assert (CalibratedCache("kv").bits, list(read_ranges(Path("kv")))) == (8, [0, 1, 2])
    assert OutputFolder(Path("kv"), overwrite=False).report["kl"] > 0
    (item,) = open_dataset("features.parquet", Selection())[0].items(Walker(MEDIA, Counter()))
    assert item.parts[0].values.shape == (4, 48)
    assert "--model was" in cli("profile", "-m", "ndwi", status=2).stderr


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("captions.parquet", "caption new.png -m swatch"),
        ("features.parquet", "caption features.parquet -m swatch -o -"),
        ("kv/scales.parquet", "caption new.png -m swatch -o - --kv-cache kv"),
        ("kv/report.json", "calibrate-kv -m swatch -o kv"),
        ("profile.parquet", "profile -m mndwi"),
    ],
)
def test_a_newer_format_is_refused(path, words):
    paint("new.png", 9)
    if path.endswith(".json"):
        Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | {"format_version": 99}))
    else:
        pq.write_table(pq.read_table(path).replace_schema_metadata({"mmtool": '{"format_version": 99}'}), path)
    assert "Upgrade mmtool" in cli(*words.split(), status=2).stderr


def test_a_format_2_calibration_decodes_as_it_did():
    codes = torch.tensor([-100, -75, -50, -25, 0, 25, 0, 60], dtype=torch.int8).expand(1, 2, 1, -1)
    angles = torch.tensor([0.6] * 6 + [0.8] * 6).view(1, 1, 1, -1)
    keys = CalibratedCache(HERE / "format-2/kv").unpack(0, 0, codes, torch.float32, angles)
    assert keys[0, 0, 0, :3].tolist() == pytest.approx([-1.377129, -0.884953, 0.669599], abs=1e-5)
    assert OutputFolder(HERE / "format-2/kv", overwrite=False).report["format_version"] == 2

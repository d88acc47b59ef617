"""Each folder in projects/ is what that release wrote, with its sources. Add new ones; never change what they hold."""

import json
import shutil
from pathlib import Path

import pytest

from mmtool.core.tasks.segment.loader import SegmentLoader
from mmtool.models.tarsier import Tarsier
from mmtool.quant.target_model import TargetModel
from tests.helpers import SHARED, cli, footer, needs_shared, paint, rows
from tests.plugin.mmtool_swatch import Swatch

RESUME_COLUMNS = ("item_id", "item_stamp", "work_id")
ON_TARSIER = "-m tarsier --max-new-tokens 4 --precision float32"


@pytest.fixture(autouse=True, params=["683a5c2", "d2f8d8f"])
def _project(request):
    shutil.copytree(Path(__file__).parent / "projects" / request.param, ".", dirs_exist_ok=True)
    if SHARED.is_dir():
        Path("tarsier").symlink_to(SHARED / "checkpoints/tarsier/tarsier-tiny")


@pytest.fixture
def no_model(monkeypatch):
    for owner, name in (Swatch, "load"), (Tarsier, "load"), (SegmentLoader, "__call__"), (TargetModel, "open"):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("a model was loaded"))


def results(table, columns=None):
    """The resume columns follow the files to where the project is now."""
    stored = rows(table)
    columns = columns or [name for name in stored[0] if name not in RESUME_COLUMNS]
    return sorted(({name: rounded(row[name]) for name in columns} for row in stored), key=str)


def rounded(value):
    """After a move, polygons are traced again from the stored mask, and their areas may differ in the last bits."""
    return float(f"{value:.9g}") if isinstance(value, float) else value


@pytest.mark.usefixtures("no_model")
@pytest.mark.parametrize(
    ("command", "tables"),
    [
        ("caption photos -m swatch --max-new-tokens 20", ["captions.parquet"]),
        ("caption questions.csv -m swatch -p {question} --keep id -o answers/", ["answers"]),
        ("segment scene.tif -m mndwi --tile 64 --polygons polygons.parquet", ["segments.parquet", "polygons.parquet"]),
        pytest.param(
            f"caption photos {ON_TARSIER} -o described.parquet --save-features features.parquet",
            ["described.parquet", "features.parquet"],
            marks=needs_shared,
        ),
    ],
)
def test_a_rerun_loads_no_model_and_changes_no_row(command, tables):
    before = [results(table) for table in tables]
    for _ in range(2):
        cli(*command.split())
        assert [results(table, old[0]) for table, old in zip(tables, before, strict=True)] == before


@needs_shared
@pytest.mark.usefixtures("no_model")
def test_a_calibration_is_not_made_again():
    before = json.loads(Path("kv/report.json").read_text()), rows("kv/scales.parquet")
    cli(*f"calibrate-kv photos -o kv {ON_TARSIER} --samples 2 --eval-samples 1".split())
    assert (json.loads(Path("kv/report.json").read_text()), rows("kv/scales.parquet")) == before


def test_a_table_that_gains_a_row_is_upgraded_and_keeps_its_settings():
    before = results("captions.parquet")
    paint("photos/9.png", 9)
    cli("caption", "photos", "-m", "swatch")
    assert results("captions.parquet", before[0])[:3] == before
    assert footer().items() >= {"format_version": 3, "max_new_tokens": 20, "stop_on_loop": False}.items()
    assert len(rows()) == 4

"""An interrupted scene goes on where it stopped, and its first tile waits for no hash."""

import hashlib
import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mmtool.core.sources import items
from mmtool.core.table.journal import Journal
from mmtool.core.tasks.segment import mask, task, writing
from mmtool.core.tasks.segment.extras import Extras
from mmtool.core.tasks.segment.worker import RulePredictor
from tests.helpers import cli, finish, needs_shared, rows, start
from tests.scenes import FLOOD, ground, lakes, read, segment, segment_one, write

pytestmark = pytest.mark.slow

TILES = "--tile", 32, "--overlap", 8
KILLER = """
import os, itertools
from mmtool.core.tasks.segment import mask
mask.SAVE_SECONDS, add, count = 0, mask.MaskWriter.add, itertools.count(1)
mask.MaskWriter.add = lambda *arguments: os.kill(os.getpid(), 9) if next(count) > 11 else add(*arguments)
"""


@needs_shared
@pytest.mark.parametrize("batch", [1, 3])
def test_a_killed_scene_ends_with_the_undisturbed_mask(batch):
    values = ground(lakes(130, 150))
    values[:, 40:90, :70] = 0
    job = (
        write("a.tif", values),
        *TILES,
        "--probabilities",
        "--batch-size",
        batch,
        "--threshold",
        "otsu",
        "--min-area",
        500,
    )
    expected = segment_one(*job, "--masks", "calm", model=FLOOD)
    os.remove("segments.parquet")
    for _ in range(2):
        finish(start("segment", "-m", FLOOD, *job, prelude=KILLER), status=-signal.SIGKILL)
    done = int(cli("segment", "-m", FLOOD, *job).stderr.split("after tile ")[1].split()[0])
    assert 22 - 2 * batch <= done <= 22
    (row,) = rows("segments.parquet")
    for column in "mask_path", "probabilities_path":
        assert read(row[column]).tobytes() == read(expected[column]).tobytes()
    assert row["classes"] == expected["classes"]
    assert len(os.listdir("masks")) == 2


@pytest.mark.parametrize("change", ["nothing", "the scene", "the checkpoint", "the draft"])
def test_a_checkpoint_serves_only_the_same_scene(change, monkeypatch):
    write("a.tif", ground(water := lakes()))
    with monkeypatch.context() as patch:
        patch.setattr(mask, "SAVE_SECONDS", 0)
        patch.setattr(Extras, "added_to", lambda *_: 1 / 0)
        cli("segment", "a.tif", "-m", "mndwi", *TILES, status=1)
    if change == "the scene":
        write("a.tif", ground(water := ~water))
    elif change != "nothing":
        os.truncate(next(Path("masks").glob(".*/state.npz" if change == "the checkpoint" else ".*/planes")), 100)
    else:
        monkeypatch.setattr(writing, "publish", lambda *_: pytest.fail("the mask was written again"))
    assert ("after tile 9 of 9" in cli("segment", "a.tif", "-m", "mndwi", *TILES).stderr) == (change == "nothing")
    assert (read(rows("segments.parquet")[0]["mask_path"]) == water).all()
    assert not list(Path("masks").glob(".*"))


def test_a_large_scene_is_hashed_after_its_tiles(monkeypatch):
    events, hash_file, predict = [], items.file_sha256, RulePredictor.logits
    monkeypatch.setattr(task, "HASHED_FIRST_BYTES", 1000)
    monkeypatch.setattr(items, "file_sha256", lambda path: events.append("hash") or hash_file(path))
    monkeypatch.setattr(
        RulePredictor, "logits", lambda self, tiles: events.extend(["tile"] * len(tiles)) or predict(self, tiles)
    )
    row = segment_one(write("a.tif", ground(lakes())))
    assert (events, row["sha256"]) == (["tile", "hash"], hashlib.sha256(Path("a.tif").read_bytes()).hexdigest())
    segment("a.tif", "--preview")
    Path("a.tif").touch()
    assert segment("a.tif")["a.tif"]["work_id"] == row["work_id"]
    assert events == ["tile", "hash", "hash"]


def test_frames_that_are_appended_together_appear_all_or_not_at_all():
    def batches():
        for number in range(4):
            assert [len(batch) for batch in Journal.open(Path("journal")).batches()] == [1]
            yield [{"n": number}] * 2

    journal = Journal.create_at(Path("journal"), pa.schema({"n": pa.int64()}, {"a": "b"}), overwrites=False)
    journal.append([{"n": 9}])
    journal.append_together(batches())
    assert np.concatenate([batch["n"] for batch in Journal.open(Path("journal")).batches()]).tolist() == [
        9,
        0,
        0,
        1,
        1,
        2,
        2,
        3,
        3,
    ]

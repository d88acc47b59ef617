import os
from pathlib import Path

import pytest

from mmtool.core.table import layout
from tests.helpers import captions, cli, finish, json_rows, paint, paint_folder, rows, start, wait_until
from tests.scenes import counts, write


def test_a_shard_depends_only_on_its_items_keys(swatch):
    paths = sorted(paint_folder(30))

    def share(index, sources):
        return {row["path"] for row in json_rows(swatch.caption(*sources, "--shard", f"{index}/3", "-o", "-").stdout)}

    shares = [share(index, ["photos"]) for index in range(3)]
    assert sorted(path for own in shares for path in own) == paths
    assert all(shares)
    assert share(1, paths[::-2]) == shares[1] & set(paths[::-2])


@pytest.mark.parametrize("reruns", [[[]], [["--shard", f"{index}/2"] for index in range(2)]])
@pytest.mark.slow
def test_shards_work_side_by_side_and_any_rerun_finishes_the_job(swatch, reruns):
    swatch.configure(seconds=0.03)
    expected = paint_folder(150)
    listed = "".join(f"{path}\n" for path in expected).encode()
    shards = [
        start(*swatch.command("-", "-o", "out/", "--shard", f"{index}/3", "--batch-size", 2)) for index in range(2)
    ]
    for process in shards:
        process.stdin.write(listed)
        process.stdin.flush()
    wait_until(lambda: len(list(Path("out").glob(".*.journal"))) == 2)
    for flags in ["--shard", "0/3"], ["--shard", "2/4"], []:
        assert "Another run is writing" in swatch.caption("photos", "-o", "out/", *flags, status=1).stderr
    assert "--prompt was" in swatch.caption("photos", "-o", "out/", "--shard", "2/3", "-p", "Other", status=2).stderr
    shards[0].kill()
    finish(shards[1])
    shards[0].wait()
    for flags in reruns:
        swatch.caption("photos", "-o", "out/", *flags)
    assert captions("out") == expected
    assert len(swatch.seen) < 190
    assert not list(Path("out").glob(".*"))


def test_segment_shards():
    for number in range(6):
        write(f"in/{number}.tif", counts(seed=number))
    for index in range(2):
        cli("segment", "in", "-m", "mndwi", "-o", "out/", "--shard", f"{index}/2")
    assert len(rows("out")) == len(os.listdir("masks")) == 6


@pytest.mark.parametrize("flags", [["2/2", "-o", "a/"], ["1", "-o", "a/"], ["0/2"], ["0/2", "-o", "a/", "--overwrite"]])
def test_wrong_shards_are_refused(swatch, flags):
    paint_folder(1)
    assert "shard" in swatch.caption("photos", "--shard", *flags, status=2).stderr.lower()


def test_small_parts_are_joined(swatch, monkeypatch):
    monkeypatch.setattr(layout, "MAX_SMALL_PARTS", 3)
    expected = {}
    for number in range(9):
        expected[f"photos/{number}.png"] = paint(f"photos/{number}.png", number)
        swatch.caption("photos", "-o", "out/")
        assert len(os.listdir("out")) <= 3
        assert captions("out") == expected
    assert len(swatch.seen) == 9

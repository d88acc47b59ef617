"""Shards take whole partitions, and read neither the others' archives nor their parts."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmtool.core import caption
from mmtool.core.run import local
from mmtool.core.storage import fs
from tests.helpers import captions, cli, footer, pack, paint, rows


@pytest.fixture
def opened(monkeypatch):
    paths, open_file = [], fs.open_file
    monkeypatch.setattr(fs, "open_file", lambda path, *a, **k: paths.append(str(path)) or open_file(path, *a, **k))
    return paths


def test_each_shard_opens_only_its_own_archives(swatch, opened):
    expected, seen = pack(13, 2), []
    for index in range(3):
        opened.clear()
        names = sorted(map(str, Path("shards").iterdir()), reverse=bool(index % 2))
        cli(*swatch.command(*(names if index else ["shards"]), "-o", "out/", "--shard", f"{index}/3"))
        seen += {path for path in opened if path.endswith(".tar")}
    assert (sorted(seen), captions("out"), len(swatch.seen)) == (sorted(names), expected, 26)
    assert "26 already done" in cli(*swatch.command("shards", "-o", "out/")).stderr


def test_a_shard_indexes_only_its_own_parts_until_the_deal_changes(swatch, monkeypatch):
    from mmtool.core.table.index import ItemIndex

    expected, indexed, add = pack(8, 2), [], ItemIndex.add
    for index in range(2):
        cli(*swatch.command("shards", "-o", "out/", "--shard", f"{index}/2", "--keep", "txt"))
    monkeypatch.setattr(ItemIndex, "add", lambda self, own, *a: indexed.append(len(own)) or add(self, own, *a))
    cli(*swatch.command("shards", "-o", "out/", "--shard", "1/2", "--keep", "txt"))
    assert indexed == [8]
    os.rename("shards/007.tar", "shards/-.tar")  # every archive now falls to the other shard
    for index in range(2):
        cli(*swatch.command("shards", "-o", "out/", "--shard", f"{index}/2", "--keep", "txt"))
    moved = {path.replace("007.tar", "-.tar"): text for path, text in expected.items()}
    assert captions("out") == moved
    assert all(row["txt"] == f"text {row['path'].partition('#')[2]}" for row in rows("out"))


def test_one_archive_splits_by_items_and_one_parquet_file_by_row_groups(swatch):
    expected = pack(1, 24)
    images = [paint("one.png", 100 + number) and Path("one.png").read_bytes() for number in range(24)]
    pq.write_table(pa.table({"image": images}), "data.parquet", row_group_size=3)
    for source, output in ("shards", "tar/"), ("data.parquet", "rows/"):
        cli(*swatch.command(source, "-o", output, "--shard", "0/2"))
        first = [int(path.partition("#")[2]) for path in captions(output)]
        cli(*swatch.command(source, "-o", output, "--shard", "1/2"))
        assert 4 < len(first) < 20
    assert first == [number for number in range(24) if number // 3 % 2 == 0]
    assert (captions("tar"), len(captions("rows")), len(swatch.seen)) == (expected, 24, 48)


def test_an_output_that_was_dealt_by_hash_is_finished_by_hash(swatch, monkeypatch):
    """As when only the shard that was killed is run again, by a later release."""
    expected = pack(8, 3)
    with monkeypatch.context() as earlier:
        earlier.setattr("mmtool.core.sources.datasets.opening.Unopened.is_partition", False)
        earlier.setattr("mmtool.core.table.layout.part_name", lambda number, own, _: f"part-{number:05}-{own}.parquet")
        cli(*swatch.command("shards", "-o", "out/", "--shard", "0/2"))
    assert local._DEALING not in footer(next(Path("out").glob("*.parquet")))
    cli(*swatch.command("shards", "-o", "out/", "--shard", "1/2"))
    assert (captions("out"), len(swatch.seen)) == (expected, 24)


@pytest.mark.slow
def test_shards_share_a_folder_in_an_object_store(s3, swatch):
    expected = pack(8, 2)
    s3.put("shards")
    for _ in range(2):
        s3.log.clear()
        for index in range(2):
            cli(*swatch.command(f"{s3.url}/shards", "-o", f"{s3.url}/out/", "--shard", f"{index}/2"))
    assert (s3.downloaded("shards"), s3.captions("out"), len(swatch.seen)) == (0, expected, 16)


def test_shards_that_mend_one_part_at_once_double_no_row(s3, swatch):
    for number in range(24):
        Path(f"{number}.png").write_text(f"no image {number}")
    names, options = sorted(map(str, Path().glob("*.png"))), {"output": f"{s3.url}/out/", "model": swatch.folder}
    paint("kept.png", 99)
    assert caption([*names, "kept.png"], **options).failed == 24
    expected = {name: paint(name, number) for number, name in enumerate(names)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda index: caption(names, shard=f"{index}/4", **options), range(4)))
    assert s3.captions("out") == expected | {"kept.png": "#000063"}

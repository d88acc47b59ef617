"""`embed` on the one loop, and what the other commands do with its table."""

import json
import os
from pathlib import Path

import duckdb
import numpy as np
import polars
import pytest

from mmtool import core
from tests.core.media.test_video import film
from tests.helpers import cli, json_rows, pack, paint_folder, rows

TABLE = "embeddings.parquet"


@pytest.fixture
def embed(tiny_model):
    return lambda *words, status=0: cli("embed", "-m", tiny_model("clip"), *words, status=status)


def vectors(table=TABLE):
    return {row["path"]: row["embedding"] for row in rows(table)}


def test_the_column_is_a_unit_vector_that_other_tools_read_beside_error_rows(embed):
    import datasets

    paint_folder(3), Path("photos/bad.png").write_text("no image")
    assert "1 image failed" in embed("photos", status=3).stderr
    expected = [vectors()[f"photos/000{number}.png"] for number in range(3)]
    np.testing.assert_allclose(np.linalg.norm(expected, axis=1), 1, atol=1e-6)
    frame = polars.read_parquet(TABLE).sort("path")
    assert (frame.schema["embedding"], frame["embedding"].to_list()) == (
        polars.Array(polars.Float32, 20),
        [*expected, None],
    )
    assert [row[0] for row in duckdb.sql(f"SELECT embedding FROM '{TABLE}' ORDER BY path").fetchall()] == [
        *expected,
        None,
    ]
    loaded = datasets.load_dataset("parquet", data_files=TABLE, split="train", cache_dir="cache").sort("path")
    assert (list(loaded["embedding"]), loaded.features["embedding"].length) == ([*expected, None], 20)


def test_a_rerun_follows_the_folder_and_keeps_rejections_with_no_model(embed):
    paint_folder(3), embed("photos"), cli("edit", TABLE, "photos/0001.png", "--reject")
    before = vectors()
    os.rename("photos", "pictures"), os.remove("pictures/0002.png")
    messages = cli("embed", "pictures", "--exif").stderr
    assert ("Loading" in messages, "Followed 2" in messages, "1 image as gone" in messages) == (False, True, True)
    assert (list(core.selected_paths(TABLE)), vectors()["pictures/0001.png"]) == (
        ["pictures/0000.png"],
        before["photos/0001.png"],
    )
    assert "Removed 2 rows" in cli("edit", TABLE, "--purge").stderr
    assert "no captions" in cli("edit", TABLE, "--where", "true", "--set", "Mine", status=2).stderr


def test_shards_and_a_stream_give_the_rows_of_one_run(embed):
    pack(2, 3), embed("shards")
    for shard in "0/2", "1/2":
        embed("shards", "-o", "parts/", "--shard", shard)
    streamed = {row["path"]: row["embedding"] for row in json_rows(embed("shards", "-o", "-").stdout)}
    assert vectors("parts") == vectors() == streamed


def test_a_video_is_the_mean_of_its_frames_or_a_row_for_each_clip(embed, tiny_model):
    from mmtool.core.media.video import read_video

    film("a.mp4"), embed("a.mp4", "--frames", 3)
    with open("a.mp4", "rb") as file:
        frames = core.embed(read_video(file, 3, None).frames, None, model=tiny_model("clip")).rows
    total = np.sum([row["embedding"] for row in frames], axis=0)
    np.testing.assert_allclose(vectors()["a.mp4"], total / np.linalg.norm(total), atol=1e-5)
    embed("a.mp4", "--clip-seconds", 0.5, "-o", "clips.parquet")
    assert len({row["start"] for row in rows("clips.parquet")}) > 1
    assert "a.mp4#t=" in core.search("clips.parquet", "a cat")[0].path


def test_the_best_scored_share_of_a_webdataset_is_exported_with_its_text(embed):
    import webdataset

    pack(1, 10), embed("shards", "--score", "txt", "--report", "scores.html")
    best = sorted(rows(TABLE), key=lambda row: -row["score"])
    for top in "30%", "3":
        cli("export", TABLE, "--top", top, "--by", "score", "--webdataset", "best")
        samples = webdataset.WebDataset("best/00000.tar", shardshuffle=False).decode("pil")
        assert sorted(sample["txt"] for sample in samples) == sorted(row["txt"] for row in best[:3])
    assert (best[0]["txt"] in Path("scores.html").read_text(), core.show(TABLE)["worst"]["score"][0]["path"]) == (
        True,
        best[-1]["path"],
    )
    for words, cause in (
        (["--top", "130%", "--by", "score"], "a share"),
        (["--top", 3], "--by"),
        (["--top", 3, "--by", "txt"], "numbers"),
    ):
        assert cause in cli("export", TABLE, *words, "--webdataset", "x", status=2).stderr


def test_a_changed_text_is_scored_again_and_a_joined_score_picks_captions(embed, swatch):
    paths = list(paint_folder(4))

    def listed(texts):
        Path("list.jsonl").write_text(
            "\n".join(json.dumps({"image": p, "caption": t}) for p, t in zip(paths, texts, strict=True))
        )

    listed("abcd"), embed("list.jsonl", "--score", "caption"), listed("abcz")
    assert "Embedded 1 image" in cli("embed", "list.jsonl").stderr
    assert sorted(row["source_caption"] for row in rows(TABLE)) == list("abcz")
    swatch.caption("photos")
    core.export("captions.parquet", join=TABLE, top=1, by="embeddings.score", folder="train")
    best = max(rows(TABLE), key=lambda row: row["score"])
    assert [path.name for path in Path("train").glob("*.png")] == [Path(best["path"]).name]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-m", "dinov2", "--score", "txt", "-o", "other.parquet"], "no text tower"),
        (["-m", "dinov2"], "other settings"),
        (["--score", "alt"], "No source has the column"),
        (["--tile", "64"], "is for scenes"),
        (["-m", "llava", "-o", "other.parquet"], "cannot run"),
    ],
)
def test_a_wrong_request_is_refused_and_changes_nothing(embed, tiny_model, words, cause):
    pack(1, 2), embed("shards")
    before, words = (
        Path(TABLE).read_bytes(),
        [tiny_model(word) if word in ("dinov2", "llava") else word for word in words],
    )
    assert cause in cli("embed", "shards", *words, status=(1, 2)).stderr
    assert (Path(TABLE).read_bytes(), Path("other.parquet").exists()) == (before, False)


def test_profile_measures_an_encoder_and_advises_a_command_that_works(tiny_model):
    paint_folder(3)
    result = core.profile("photos", model=tiny_model("siglip"))
    assert (result.items, result.job_seconds > 0, result.command.split()[:3]) == (
        3,
        True,
        ["mmtool", "embed", "photos"],
    )
    cli(*result.command.split()[1:])
    assert len(rows(TABLE)) == 3
    assert core.profile(output=None, model=tiny_model("dinov2"), estimate=True).recommended

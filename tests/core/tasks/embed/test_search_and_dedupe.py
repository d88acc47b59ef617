import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmtool import core
from mmtool.core.tasks.embed import dedupe
from mmtool.core.tasks.embed.layout import LIKE, SAME, correlations, layout_of
from tests.helpers import SAMPLES, cli, paint_folder, rows

TABLE = "embeddings.parquet"
NAME = "photos/\x1b[31m<b>.png"


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture
def noise(tiny_model):
    """Forty images, in two parts."""
    Path("photos").mkdir()
    for number in range(40):
        pixels = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((64, 64)).save(f"photos/{number:02}.png")
    for limit in 20, None:
        core.embed("photos", "parts/", model=tiny_model("clip"), limit=limit)
    return {row["path"]: np.array(row["embedding"]) for row in rows("parts")}


def test_search_ranks_as_numpy_does_among_the_selected_rows(noise):
    example = "photos/07.png"
    ranked = sorted(noise, key=lambda path: -noise[path] @ noise[example])
    found = core.search("parts", image=example, top=5)
    assert [one.path for one in found] == ranked[:5]
    assert [one.similarity for one in found] == pytest.approx(
        [noise[path] @ noise[example] for path in ranked[:5]], abs=1e-5
    )
    core.edit("parts", ranked[:38], reject=True)
    assert cli("search", "parts", "--image", example, "--top", 1, "--paths").stdout.split() == [ranked[38]]
    assert [one.path for one in core.search("parts", image=example, where=f"path = '{ranked[39]}'")] == [ranked[39]]
    assert "No row" in cli("search", "parts", "a cat", "--where", "false").stderr


def test_words_give_the_cosine_that_score_does_and_users_text_stays_text(tiny_model):
    Path("photos").mkdir(), shutil.copy(SAMPLES / "coffee.png", NAME)
    Path("list.jsonl").write_text(json.dumps({"image": NAME, "alt": "<i>a cup"}))
    core.embed("list.jsonl", model=tiny_model("siglip"), score="alt")
    printed = cli("search", TABLE, "<i>A cup ", "--report", "found.html").stdout
    assert printed.split() == [f"{rows(TABLE)[0]['score']:.3f}", "photos/\\x1b[31m<b>.png"]
    page = Path("found.html").read_text()
    assert ("<i>" in page, "<b>" in page, page.count("data:image/jpeg")) == (False, False, 1)


def test_search_says_what_it_cannot_do(tiny_model, swatch):
    paint_folder(1), swatch.caption("photos"), shutil.copytree(tiny_model("clip"), "model")
    core.embed("photos", model="./model"), core.embed("photos", "dino.parquet", model=tiny_model("dinov2"))
    for words, cause in (
        ([TABLE, " "], "query is empty"),
        ([TABLE], "--image"),
        ([TABLE, "--image", "absent.jpg"], "No such file"),
        (["dino.parquet", "a cat"], "no text tower"),
        (["captions.parquet", "a cat"], "holds captions"),
    ):
        assert cause in cli("search", *words, status=2).stderr
    shutil.copy(tiny_model("siglip") / "model.safetensors", "model")
    assert "another model" in cli("search", TABLE, "a cat", status=2).stderr


def test_dedupe_keeps_the_most_pixels_then_the_largest_file_and_its_paths_reject_captions(noise, swatch):
    Image.open("photos/03.png").resize((128, 128)).save("photos/large.png")
    Image.open("photos/05.png").save("photos/uncompressed.png", compress_level=0)
    shutil.copy("photos/05.png", "photos/05 (copy).png"), core.embed("photos", "parts/"), swatch.caption("photos")
    before = sorted((path, path.read_bytes()) for path in Path("parts").iterdir())
    groups = [[one.path[7:] for one in group] for group in core.dedupe("parts", threshold=0.999, report="groups.html")]
    assert groups == [["large.png", "03.png"], ["uncompressed.png", "05.png", "05 (copy).png"]]
    assert Path("groups.html").read_text().count("Best of") == 2
    assert sorted((path, path.read_bytes()) for path in Path("parts").iterdir()) == before
    copies = cli("dedupe", "parts", "--threshold", 0.999, "--paths").stdout.splitlines()
    assert (
        core.edit("captions.parquet", copies, reject=True).changed
        == core.edit("parts", copies, reject=True).changed
        == 3
    )
    assert core.dedupe("parts", threshold=0.999) == core.dedupe("parts", where="false") == []


def test_an_image_with_several_texts_is_no_duplicate_of_itself(tiny_model):
    Path("list.csv").write_text(f"image,alt\n{SAMPLES / 'coffee.png'},one\n{SAMPLES / 'coffee.png'},two\n")
    core.embed("list.csv", model=tiny_model("clip"), score="alt")
    assert (core.dedupe(TABLE), len(core.search(TABLE, "a cup"))) == ([], 1)


def test_another_layout_is_no_copy_however_near_its_embedding():
    coffee, cat = (Image.open(SAMPLES / name).convert("RGB") for name in ("coffee.png", "chelsea.png"))
    images = coffee, coffee.reduce(3), cat, Image.new("RGB", (9, 9), "white"), Image.new("RGB", (9, 9), "black")
    first, *others = layouts = np.array([np.frombuffer(layout_of(image), np.uint8) for image in images])
    assert correlations(first, np.array(others))[0] > SAME > LIKE > correlations(first, np.array(others))[1:].max()
    further = np.array([[1, 0], [0.85, 0.527], [0.85, -0.527]], np.float16)
    assert [len(group) for group in dedupe.near_groups(further, layouts[:3], 0.9)] == [2]
    groups = dedupe.near_groups(np.full((5, 4), 0.5, np.float16), layouts, 0.9)
    assert [[number for number, _ in group] for group in groups] == [[0, 1], [3, 4]]


@settings(max_examples=30)
@given(st.integers(0, 1 << 30), st.integers(0, 1200))
def test_each_member_is_near_its_best_image_and_no_two_that_stay_are_near(seed, count):
    vectors = unit(np.random.default_rng(seed).standard_normal((count, 5))).astype(np.float16)
    cosines = vectors.astype(float) @ vectors.astype(float).T
    groups = [[n for n, _ in group] for group in dedupe.near_groups(vectors, np.zeros((count, 64), np.uint8), 0.95)]
    members = [number for group in groups for number in group]
    assert len(members) == len(set(members))
    assert all(group == sorted(group) and cosines[group[0], group].min() > 0.9499 for group in groups)
    staying = sorted(set(range(count)) - {number for group in groups for number in group[1:]})
    assert np.triu(cosines[np.ix_(staying, staying)], 1).max(initial=0) < 0.9501


def test_the_index_finds_nearly_all_that_exact_search_does(monkeypatch):
    chance = np.random.default_rng(0)
    originals = unit(chance.standard_normal((2000, 48)))
    vectors = np.vstack([originals, unit(originals[:500] + 0.04 * chance.standard_normal((500, 48)))]).astype(
        np.float16
    )
    monkeypatch.setattr(dedupe, "MOST_FOR_EXACT", 100)
    exact, found = (
        {
            tuple(n for n, _ in group)
            for group in dedupe.near_groups(vectors, np.zeros((2500, 64), np.uint8), 0.9, is_exact=is_exact)
        }
        for is_exact in (True, False)
    )
    assert (len(exact), found <= exact, len(found) >= 490) == (500, True, True)


def test_the_last_copy_of_a_photo_is_never_listed(tiny_model, swatch):
    Path("photos").mkdir()
    for name, factor in ("a", 1), ("b", 1), ("small", 2):
        Image.open(SAMPLES / "coffee.png").reduce(factor).save(f"photos/{name}.png")
    core.embed("photos", model=tiny_model("clip")), swatch.caption("photos")

    def listed(**keywords):
        return [one.path[7:-4] for group in core.dedupe(TABLE, **keywords) for one in group[1:]]

    core.edit("captions.parquet", "photos/a.png", reject=True)
    assert (listed(), listed(join="captions.parquet")) == (["b", "small"], ["small"])
    assert list(core.selected_paths(TABLE, join="captions.parquet", where="captions.rejected")) == ["photos/a.png"]
    Path("photos/a.png").unlink(), Path("photos/b.png").unlink()
    assert listed() == []

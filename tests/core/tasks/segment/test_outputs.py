import errno
import os
import shutil
import threading
from collections import defaultdict
from itertools import count
from pathlib import Path

import geopandas
import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio.transform import from_origin

from mmtool.core.tasks.segment.mask import MaskWriter
from mmtool.core.tasks.segment.writing import SceneResults
from mmtool.models.water_index import WaterIndex
from tests.helpers import cli, finish, json_rows, needs_shared, start_afresh
from tests.scenes import LANDSAT, SCENES, SPAIN, counts, read, segment, segment_one, write

EARTH_KM2 = 510_065_621.7


def test_the_mask_is_a_cog_on_the_scenes_grid():
    row = segment_one(write("a.tif", counts(6, 700, 1100)), "--probabilities", "--preview")
    with rasterio.open(row["mask_path"]) as mask, rasterio.open("a.tif") as scene:
        assert mask.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (mask.crs, mask.transform, mask.nodata, mask.overviews(1)) == (scene.crs, scene.transform, 255, [2, 4])
        assert (mask.tags()["CLASS_1"], mask.colormap(1)[1], mask.colormap(1)[255][3]) == (
            "water",
            (0, 110, 255, 255),
            0,
        )
    assert [own["pixels"] for own in row["classes"]] == np.bincount(row["mask"].ravel()).tolist()
    assert (read(row["probabilities_path"]).argmax(0) == row["mask"]).all()
    picture = np.asarray(Image.open(row["preview_path"])).astype(int)
    blueness = picture[..., 2] - picture[..., 0]
    assert blueness[row["mask"] == 1].mean() > 100 > 10 > abs(blueness[row["mask"] == 0].mean())
    assert len(os.listdir("masks")) == 3


@pytest.mark.parametrize(
    ("crs", "transform", "parts"),
    [
        ("EPSG:32633", from_origin(500_000, 5_000_000, 10, 10), 1),
        ("EPSG:3857", from_origin(0, 9_000_000, 5000, 5000), 1),
        ("EPSG:4326", from_origin(10, 70, 0.1, 0.1), 1),
        ("EPSG:4326", from_origin(178, -10, 0.1, 0.1), 2),
        ("EPSG:32660", from_origin(700_000, 5_500_000, 1000, 1000), 2),
        ("EPSG:2263", from_origin(1_000_000, 200_000, 100, 100), 1),
        ("EPSG:3413", from_origin(-260_000, 210_000, 10_000, 10_000), 1),
    ],
)
def test_areas_are_true(crs, transform, parts):
    row = segment_one(write("a.tif", counts(), crs=crs, transform=transform), "--polygons", "polygons.parquet")
    to_wgs84, earth = pyproj.Transformer.from_crs(crs, 4326, always_xy=True), pyproj.Geod(ellps="WGS84")

    def area(top, left):
        corners = shapely.get_coordinates(shapely.segmentize(shapely.box(left, top, left + 1, top + 1), 0.2))
        return abs(earth.polygon_area_perimeter(*to_wgs84.transform(*transform @ tuple(corners.T)))[0]) / 1e6

    water = sum(area(*pixel) for pixel in np.argwhere(row["mask"] == 1))
    assert row["classes"][1]["area_km2"] == pytest.approx(water, rel=1e-5)
    table, polygons = geopandas.read_parquet("segments.parquet"), geopandas.read_parquet("polygons.parquet")
    outline = table.geometry[0]
    assert table.crs.equals("OGC:CRS84")
    assert outline.is_valid
    assert len(shapely.get_parts(outline)) == parts
    assert shapely.box(-180, -90, 180, 90).covers(outline)
    total = sum(own["area_km2"] for own in row["classes"])
    assert table.to_crs(6933).area[0] / 1e6 == pytest.approx(total, rel=5e-3)
    assert polygons.is_valid.all()
    assert polygons.pixels.sum() == row["classes"][1]["pixels"]
    assert polygons.area_km2.sum() == pytest.approx(water, rel=1e-2 if crs == "EPSG:3413" else 1e-4)


def test_the_whole_world():
    row = segment_one(write("a.tif", counts(6, 180, 360), crs="EPSG:4326", transform=from_origin(-180, 90, 1, 1)))
    assert sum(own["area_km2"] for own in row["classes"]) == pytest.approx(EARTH_KM2, rel=1e-4)
    assert shapely.from_wkb(row["geometry"]).equals(shapely.box(-180, -90, 180, 90))


def test_resume_redoes_only_what_is_missing():
    for seed, folder in enumerate("abc"):
        write(f"{folder}/scene.tif", counts(seed=seed % 2))
    first = segment(".")
    assert len({row["mask_path"] for row in first.values()}) == 3
    assert "Nothing to do" in cli("segment", ".", "-m", "mndwi").stderr
    os.remove(first["b/scene.tif"]["mask_path"])
    assert "Segmented 1 scene" in cli("segment", ".", "-m", "mndwi").stderr
    assert all(Path(row["preview_path"]).exists() for row in segment(".", "--preview").values())
    assert "--tile was 512" in cli("segment", ".", "-m", "mndwi", "--tile", 16, status=2).stderr
    cli("segment", ".", "-m", "ndwi", "-o", "other.parquet")
    assert all((row["mask"] == first[path]["mask"]).all() for path, row in segment(".").items())


def test_the_model_goes_on_while_an_earlier_scene_is_written(monkeypatch):
    threads, second_tile = defaultdict(set), threading.Event()

    def watch(owner, name, before=lambda: None):
        original = getattr(owner, name)

        def watched(*arguments):
            threads[name].add(threading.current_thread())
            before()
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    tiles = count(1)
    watch(WaterIndex, "logits", lambda: next(tiles) == 2 and second_tile.set())
    watch(MaskWriter, "add")
    watch(SceneResults, "of", lambda: second_tile.wait(60) or pytest.fail("the model waited for the writing"))
    scenes = [write(f"{seed}.tif", counts(seed=seed)) for seed in range(3)]
    assert len(segment(*scenes, "--batch-size", 1, "--preview", "--polygons", "polygons.parquet")) == 3
    assert threads["logits"] == {threading.current_thread()}
    assert not threads["logits"] & (threads["add"] | threads["of"])


def test_a_tile_that_cannot_be_stored_ends_the_run_and_publishes_no_mask(monkeypatch):
    add = MaskWriter.add

    def failing(self, tile, *arguments):
        if tile.top == tile.left == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        add(self, tile, *arguments)

    monkeypatch.setattr(MaskWriter, "add", failing)
    result = cli("segment", write("a.tif", counts()), "-m", "mndwi", "--tile", 32, "--overlap", 0, status=1)
    assert "No space left" in result.stderr
    assert not list(Path().glob("masks/*"))
    monkeypatch.setattr(MaskWriter, "add", add)
    assert segment_one("a.tif", "--tile", 32, "--overlap", 0)["mask"].shape == (40, 50)


@pytest.mark.slow
def test_pipes():
    out, _ = finish(start_afresh("segment", "-", "-m", "mndwi", "-o", "-"), f"{LANDSAT}\n".encode())
    (row,) = json_rows(out)
    assert (row["crs"], row["width"], row["height"]) == ("EPSG:31985", 349, 352)
    assert os.listdir() == ["masks"]


@needs_shared
def test_labels_score_the_spain_chip():
    label = SCENES / "sen1floods11/Spain_7370579_LabelHand.tif"
    row = segment_one(SPAIN, "--labels", label)
    assert (row["iou"], row["f1"]) == pytest.approx((0.6124, 0.7596), abs=1e-4)
    assert [row["scores"][1][name] for name in ("true_positives", "false_positives", "false_negatives")] == [
        69120,
        42824,
        915,
    ]
    shutil.copytree(SCENES / "sen1floods11", "chips", ignore=shutil.ignore_patterns("*_S1Hand.tif"))
    os.remove("segments.parquet")
    segment("chips/*_S2Hand.tif")
    found = segment("chips", "--labels", "chips")
    assert [row["iou"] for _, row in sorted(found.items())] == [None, row["iou"], None]
    assert "not scored" in segment_one("chips/USA_430764_S2Hand.tif", "--labels", "chips")["warnings"][0]

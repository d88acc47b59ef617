"""Many scenes to one answer. Areas are checked against geodesic ones of the shapes that the scenes were drawn from."""

import csv
import os
import re
from pathlib import Path

import geopandas
import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.features
import shapely
from exactextract import exact_extract
from rasterio.transform import from_origin

from mmtool import core
from mmtool.core.tasks.segment.combining import mosaic
from mmtool.models.water_index import WaterIndex
from tests.helpers import cli, rows
from tests.scenes import SIX, UTM, ground, lakes, read, write

EARTH = pyproj.Geod(ellps="WGS84")
PIXEL_KM2 = 1e-4


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(mosaic, "BLOCK_SIDE", 192)


def km2(shape):
    return abs(EARTH.geometry_area_perimeter(shapely.segmentize(shape, 0.001))[0]) / 1e6


def scene(path, water, clouds=None, **place):
    write(path, ground(water), SIX, **place)
    if clouds is not None:
        write(path.replace(".tif", "_SCL.tif"), np.where(clouds, 9, 4).astype(np.uint8), **place)


def draw(path, shape, epsg, lon, lat, side=300, metres=10, **more):
    """A scene around a point, with water inside a shape of longitudes and latitudes."""
    x, y = pyproj.Transformer.from_crs(4326, epsg, always_xy=True).transform(lon, lat)
    transform = from_origin(round(x) - side * metres / 2, round(y) + side * metres / 2, metres, metres)
    projected = geopandas.GeoSeries([shapely.segmentize(shape, 0.001)], crs=4326).to_crs(epsg)[0]
    water = rasterio.features.geometry_mask([projected], (side, side), transform, invert=True)
    scene(path, water, crs=f"EPSG:{epsg}", transform=transform, **more)


def columns(start, stop):
    """A part of a scene of 40 x 100 pixels."""
    return np.broadcast_to((np.arange(100) >= start) & (np.arange(100) < stop), (40, 100))


def zones(shapes, crs=4326, **attributes):
    geopandas.GeoDataFrame(attributes, geometry=list(shapes), crs=crs).to_file("zones.gpkg")
    return "--zones", "zones.gpkg"


def strips(*edges):
    return [shapely.box(500_000 + 10 * left, 4_999_600, 500_000 + 10 * right, 5e6) for left, right in edges]


def summary(*arguments, column="area_km2", status=0):
    cli("segment", *arguments, "-m", "mndwi", "--summary", "summary.parquet", status=status)
    table = rows("summary.parquet")
    found = {(row["zone_index"], row["date"], row["class"]): row[column] for row in table}
    assert len(found) == len(table)
    return found


def in_columns(areas):
    return {key: None if area is None else round(area / PIXEL_KM2 / 40, 2) for key, area in areas.items()}


@pytest.mark.parametrize(("lon", "lat", "systems"), [(18, 52, (32633, 32634)), (180, -17, (32760, 32701))])
def test_overlapping_scenes_of_two_systems_and_sizes_count_each_place_once(lon, lat, systems):
    lake = shapely.affinity.scale(shapely.Point(lon, lat).buffer(0.009, 64), 2, 1)
    draw("in/a_20240131T220000.tif", lake, systems[0], lon - 0.009, lat)
    draw("in/b_20240131T220010.tif", lake, systems[1], lon + 0.009, lat, side=160, metres=20)
    west, east = shapely.box(lon - 0.05, lat - 0.05, lon - 0.003, lat + 0.05), shapely.Point(lon, lat).buffer(0.008)
    found = summary("in", *zones([west, east]), "--mosaic", "flood.tif", "--polygons", "flood.gpkg")
    day = "2024-02-01" if lon == 180 else "2024-01-31"
    assert [found[zone, day, "water"] for zone in (0, 1)] == pytest.approx([km2(lake & west), km2(east)], rel=0.005)
    (polygon,) = geopandas.read_file("flood.gpkg").itertuples()
    assert (polygon.date, polygon.area_km2) == (day, pytest.approx(km2(lake), rel=0.005))
    with rasterio.open("flood.tif") as file:
        assert (file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], file.res, max(file.shape) < 600) == ("COG", (10, 10), True)
        assert (file.read(1) == 1).sum() / 1e4 == pytest.approx(km2(lake), rel=0.005)


def test_a_day_takes_a_clear_view_whether_wet_or_dry_and_max_takes_the_largest_extent():
    scene("in/a_20240131T100000.tif", columns(0, 30), clouds=columns(20, 60))
    scene("in/b_20240131T103000.tif", columns(10, 40) | columns(80, 90), clouds=columns(50, 70))
    scene("in/c_2024-02-02.tif", columns(90, 100))
    scene("in/d.tif", columns(0, 5), clouds=columns(50, 100)), scene("in/e.tif", columns(95, 100))
    water = {day: area for (_, day, name), area in in_columns(summary("in")).items() if name == "water"}
    assert water == {"2024-01-31": 40, "2024-02-02": 10, None: 10}
    assert summary("in", column="seen_share")[0, "2024-01-31", "water"] == pytest.approx(0.9, abs=1e-3)
    assert in_columns(summary("in", "--combine", "max")) == {
        (0, "2024-02-02", "no water"): 40,
        (0, "2024-02-02", "water"): 60,
    }


def test_dry_scenes_fill_each_others_clouds_and_only_those_named_count():
    scene("dry/a_20230101.tif", columns(0, 20) | columns(60, 70), clouds=columns(10, 40))
    scene("dry/b_20230201.tif", columns(0, 20) | columns(60, 70), clouds=columns(0, 10) | columns(35, 40))
    scene("flood/c_20240131.tif", columns(0, 50), clouds=columns(90, 100))
    job = "flood", *zones(strips((0, 100), (35, 40), (90, 100), (200, 300)), UTM["crs"])
    found = in_columns(summary(*job, "--before", "dry"))
    names = "no water", "new water", "usual water", "receded", "unknown"
    assert [[found[zone, "2024-01-31", name] for name in names] for zone in range(4)] == [
        [30, 25, 20, 10, 5],
        [0, None, None, 0, 5],
        [None] * 5,
        [None] * 5,
    ]
    assert [row["seen_share"] for row in rows("summary.parquet")[::5]] == pytest.approx([0.85, 0, 0, 0], abs=1e-3)
    assert in_columns(summary(*job, "--before", "dry/a_20230101.tif"))[0, "2024-01-31", "unknown"] == 30
    assert (len(rows("segments.parquet")), len(rows("before.parquet"))) == (1, 2)


def test_min_area_removes_the_slivers_of_a_shore_across_blocks():
    lake, flood = shapely.Point(18, 52).buffer(0.008, 64), shapely.box(18.006, 51.998, 18.016, 52.002)
    draw("dry.tif", lake, 32634, 18, 52, side=200, metres=20), draw("flood.tif", lake | flood, 32633, 18, 52)
    job = "flood.tif", "--before", "dry.tif", "--polygons", "new.parquet", "--overwrite"
    summary(*job)
    assert len(rows("new.parquet")) > 50
    found = summary(*job, "--min-area", 5000)
    assert sorted(row["class_name"] for row in rows("new.parquet")) == ["new water", "usual water"]
    assert found[0, None, "new water"] == pytest.approx(km2(flood - lake), rel=0.02)


def test_it_is_added_to_a_finished_run_of_shards_and_made_again_for_a_new_scene(monkeypatch):
    scene("in/a_20240131.tif", columns(0, 30)), scene("dry/a.tif", columns(0, 10))
    for shard in "0/2", "1/2":
        cli("segment", "in", "-m", "mndwi", "-o", "out/", "--before", "dry", "--shard", shard)
    job = "in", "-o", "out/", "--before", "dry", "--mosaic", "in/flood.tif"
    assert "last run without --shard" in cli("segment", *job, "--shard", "0/2", status=2).stderr
    with monkeypatch.context() as patch:
        patch.setattr(WaterIndex, "logits", lambda *_: pytest.fail("the model ran"))
        assert in_columns(summary(*job))[0, "2024-01-31", "new water"] == 20
        written = os.stat("in/flood.tif").st_mtime_ns
        summary(*job)
        assert os.stat("in/flood.tif").st_mtime_ns == written
    scene("later_20240205.tif", columns(0, 15))
    assert in_columns(summary("later_20240205.tif", *job[1:]))[0, "2024-02-05", "new water"] == 5
    assert sorted(path.name for path in Path("in").glob("flood*")) == ["flood.2024-01-31.tif", "flood.2024-02-05.tif"]
    assert np.bincount(read("in/flood.2024-01-31.tif").ravel()).tolist() == [2800, 800, 400]


def test_scenes_far_apart_get_grids_of_their_own():
    for name, epsg, lon, lat in [("a", 32630, -1, 38), ("b", 32760, 179, -38)]:
        draw(f"{name}.tif", shapely.Point(lon, lat).buffer(0.01, 64), epsg, lon, lat)
    done = core.segment(["a.tif", "b.tif"], None, model="mndwi", mosaic="flood.tif")
    assert [(path, max(read(path).shape) < 320) for path in done.mosaics] == [
        (f"flood.site{n}.tif", True) for n in "12"
    ]
    assert done.totals[1]["area_km2"] == pytest.approx(2 * km2(shapely.Point(0, 38).buffer(0.01, 64)), rel=0.005)


@pytest.mark.parametrize(
    ("lon", "epsg", "degrees"), [(16.9, 32633, 1 / 1200), (180, 32660, 1 / 120), (15, 32633, 5e-5)]
)
def test_exposure_is_conserved_and_agrees_with_exactextract(lon, epsg, degrees):
    lake = shapely.affinity.rotate(shapely.box(lon - 0.012, 44.994, lon + 0.012, 45.006), 20)
    draw("a.tif", lake, epsg, lon, 45)
    side, random = round(0.1 / degrees), np.random.default_rng(0)
    people = random.gamma(0.5, 20, (side, side)).astype(np.float32)
    people[random.random(people.shape) < 0.2] = -99999
    place = {"crs": "EPSG:4326", "transform": from_origin(lon - 0.05, 45.05, degrees, degrees)}
    write("near.tif", people, nodata=-99999, **place)
    write("cover.tif", np.where(lakes(side, side), 40, 10).astype(np.uint8), **place)
    if lon == 180:  # a world map, which has this place at both ends
        world = np.hstack([people[:, side // 2 :], np.zeros((side, 43200 - side), np.float32), people[:, : side // 2]])
        write("people.tif", world, nodata=-99999, crs="EPSG:4326", transform=from_origin(-180, 45.05, degrees, degrees))
    job = "a.tif", "--exposure", f"people={'people' if lon == 180 else 'near'}.tif", "--exposure", "crops=cover.tif:40"
    summary(*job)
    dry, wet = rows("summary.parquet")
    frame = geopandas.GeoDataFrame(geometry=[lake], crs=4326)
    expected = exact_extract("near.tif", frame, "sum")[0]["properties"]["sum"]
    cover = exact_extract("cover.tif", frame, ["unique", "frac"])[0]["properties"]
    hectares = 100 * km2(lake) * dict(zip(cover["unique"], cover["frac"], strict=True))[40]
    assert (wet["people"], wet["crops"]) == pytest.approx((expected, hectares), rel=0.005)
    assert dry["people"] is None


def test_one_cells_people_are_all_counted_and_ground_beyond_the_raster_is_null():
    scene("a.tif", columns(0, 100))
    people = np.zeros((3, 3), np.float32)
    people[1, 1] = 1000
    write("people.tif", people, crs="EPSG:4326", transform=from_origin(15.0011, 45.153, 1 / 1200, 1 / 1200))
    job = "a.tif", *zones(strips((0, 50), (50, 100)), UTM["crs"]), "--exposure", "people=people.tif"
    found = summary(*job, column="people")
    assert (found[0, None, "water"], found[1, None, "water"]) == (pytest.approx(1000, rel=0.001), None)


def test_names_stay_text_in_the_summary_and_the_report_and_the_worst_zone_comes_first():
    scene("a_20240131.tif", columns(45, 80))
    names = ["=cmd|' /C calc'!A0", "<b>খুলনা</b> $x$"]
    job = "segment", "a_20240131.tif", "-m", "mndwi", "--report", "report.html"
    job += zones(strips((0, 50), (50, 100)), UTM["crs"], code=["x", "y"], name=names, date=[1, 2])
    cli(*job, "--summary", "a.gpkg"), cli(*job, "--summary", "a.gpkg"), cli(*job, "--summary", "a.csv")
    with open("a.csv", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [*table[0]] == ["zone_index", "code", "name", "zone_date", "date", "class", "area_km2", "seen_share"]
    assert [row["name"] for row in table[::2]] == [f"'{names[0]}", names[1]]
    assert list(geopandas.read_file("a.gpkg")["name"][::2]) == names
    page = Path("report.html").read_text()
    assert "Water: 0.14 km² on 2024-01-31" in page
    assert re.findall(r"<tr><td>(\d)</td><td>(.{4})", page) == [("1", "&lt;"), ("2", "=cmd")]
    cli(*job, "--summary", "a.csv")
    Path("a.csv").write_text(Path("a.csv").read_text() + "my note")
    assert "changed since" in cli(*job, "--summary", "a.csv", status=2).stderr


def test_the_report_has_the_whole_periods_extent_and_what_is_in_doubt_and_a_removed_scene_stops_counting():
    scene("in/a_20240131.tif", columns(0, 30), clouds=columns(50, 100))
    scene("in/b_20240202.tif", columns(80, 100), clouds=columns(0, 50))
    scene("dry/a_20230101.tif", columns(0, 0), clouds=columns(90, 100)), Path("dry/bad.tif").touch()
    job = "in", "--before", "dry", "--report", "report.html"
    for combine in "max", "day":
        summary(*job, "--combine", combine, status=3)
        for words in (
            "New water: 0.16 km² at some time from 2024-01-31 to 2024-02-02",
            "The most on one day was 0.12 km², on 2024-01-31, when 50% was seen",
            "Another 0.04 km² of water may be new too",
            "1 of the scenes could not be mapped",
        ):
            assert words in Path("report.html").read_text()
    os.remove("in/a_20240131.tif"), os.remove("in/a_20240131_SCL.tif")
    assert {day for _, day, _ in summary(*job, status=3)} == {"2024-02-02"}
    draw("far.tif", shapely.Point(18, 52).buffer(0.01), 32633, 18, 52)
    assert "overlaps" in cli("segment", "in", "--before", "far.tif", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mosaic", "a.tif", "--overwrite"], "no mosaic of mmtool's"),
        (["--summary", "a.xlsx"], "must end in .csv"),
        (["--summary", "segments.parquet"], "must differ"),
        (["--combine", "mean"], "day or max"),
        (["--exposure", "a.tif"], "NAME=RASTER"),
        (["--exposure", "people=a.tif"], "one band"),
        (["--before", "nowhere"], "nowhere"),
        (["--before", "a.tif", "--baseline", "a.tif"], "one of them"),
    ],
)
def test_wrong_flags_are_refused_before_any_work(flags, message):
    scene("a.tif", columns(0, 30))
    assert message in " ".join(cli("segment", "a.tif", "-m", "mndwi", *flags, status=2).stderr.split())
    assert os.listdir() == ["a.tif"]


@pytest.mark.parametrize(
    ("name", "tags", "expected"),
    [
        ("T33UUP_20240131T100031_stack.tif", {}, "2024-01-31 10:00:31"),
        ("HLS.S30.T10SEG.2020123T184919.v2.0.tif", {}, "2020-05-02 18:49:19"),
        ("S1A_IW_20240518T045012/measurement/a.tif", {}, "2024-05-18 04:50:12"),
        ("2023-05-01/a.tif", {}, "2023-05-01 00:00:00"),
        ("a_20200101.tif", {"SENSING_TIME": "2021-03-04T05:06:07.5+02:00"}, "2021-03-04 03:06:07"),
        ("LC08_L2SP_008059_20191201_20200825_02_T1_stack.tif", {}, "2019-12-01 15:13:51"),
        ("chip_2099123.tif", {"TIFFTAG_DATETIME": "2022:01:01 00:00:00"}, None),
    ],
)
def test_acquired(name, tags, expected):
    write(name, ground(columns(0, 30)), SIX, tags)
    metadata = 'DATE_ACQUIRED = 2019-12-01\n SCENE_CENTER_TIME = "15:13:51.8610990Z"'
    Path("LC08_L2SP_008059_20191201_20200825_02_T1_MTL.txt").write_text(metadata)
    cli("segment", name, "-m", "mndwi", "--scale", 0.0001, "--offset", 0)
    found = rows("segments.parquet")[0]["acquired"]
    assert (found and str(found)) == (expected and f"{expected}+00:00")

"""From a mask to an answer: areas of interest, baselines, zones, thresholds, specks and polygons."""

import os
import shutil
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import shapely
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rasterio.transform import from_origin
from scipy import ndimage

from mmtool.core.rasters import grid
from mmtool.core.table import journal
from mmtool.models.water_index import WaterIndex
from tests.helpers import cli, needs_shared, rows
from tests.scenes import FLOOD, PRITHVI, UTM, at, counts, ground, lakes, read, segment, segment_one, write

WATER = lakes()
TRIANGLE = shapely.Polygon([(500_103, 4_999_911), (500_612, 4_999_807), (500_207, 4_999_502)])
seeded = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that small scenes have many strips, and spill their rows."""
    monkeypatch.setattr(grid, "STRIP_PIXELS", 500)
    monkeypatch.setattr(journal, "BATCH_ROWS", 5)
    write("a.tif", ground(WATER))


def save(path, /, shapes, crs=UTM["crs"], **columns):
    frame = geopandas.GeoDataFrame(columns, geometry=shapes, crs=UTM["crs"]).to_crs(crs)
    frame.to_parquet(path) if path.endswith(".parquet") else frame.to_file(path)
    return path


def inside(shape, size=WATER.shape):
    rows, columns = np.indices(size) + 0.5
    return shapely.contains_xy(shape, *UTM["transform"] @ (columns, rows))


def forbid_the_model(monkeypatch):
    monkeypatch.setattr(WaterIndex, "logits", lambda *_: pytest.fail("the model was loaded"))


@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", 4326), ("a.gpkg", 3857), ("a.shp", 32634), ("a.parquet", 32633)]
)
def test_an_area_in_any_format_and_system(name, crs):
    row = segment_one("a.tif", "--aoi", save(name, [TRIANGLE], crs), "--tile", 16, "--probabilities", "--preview")
    assert (row["mask"] == np.where(inside(TRIANGLE), WATER, 255)).all()
    assert (np.isnan(read(row["probabilities_path"])[0]) == ~inside(TRIANGLE)).all()
    assert [own["pixels"] for own in row["classes"]] == np.bincount(WATER[inside(TRIANGLE)]).tolist()
    assert row["nodata_pixels"] == 0


def test_an_area_in_degrees_also_across_the_antimeridian_and_scenes_that_miss_it():
    write("b.tif", ground(WATER), crs="EPSG:4326", transform=from_origin(176, 3, 0.1, 0.1))
    assert "1 outside --aoi" in cli("segment", ".", "-m", "mndwi", "--aoi", "179,-1,-178,2").stderr
    expected = np.full(WATER.shape, 255)
    expected[10:40, 30:60] = WATER[10:40, 30:60]
    assert (read(rows("segments.parquet")[0]["mask_path"]) == expected).all()
    assert "--aoi was" in cli("segment", ".", "-m", "mndwi", "--aoi", "1,2,3,4", status=2).stderr
    assert "longitude comes first" in cli("segment", ".", "-m", "mndwi", "-o", "-", "--aoi", "45,15,46,16").stderr


@pytest.mark.slow
@needs_shared
def test_only_tiles_that_touch_the_area_are_read_and_they_give_what_the_whole_scene_does():
    write("big.tif", ground(lakes(256, 256)), tiled=True, blockxsize=32, blockysize=32, compress="deflate")
    job = "big.tif", "--tile", 32, "--overlap", 8, "--probabilities"
    whole = read(segment_one(*job, model=FLOOD)["probabilities_path"])
    with rasterio.open("big.tif") as scene, open("big.tif", "r+b") as file:
        file.seek(int(scene.get_tag_item("BLOCK_OFFSET_7_7", "TIFF", 1)))
        file.write(b"\xff" * 40)
    assert segment_one(*job, model=FLOOD, status=3)["error"]
    part = read(segment_one(*job, "--aoi", save("a.gpkg", [TRIANGLE]), model=FLOOD)["probabilities_path"])
    wanted = inside(TRIANGLE, (256, 256))
    assert (part[:, wanted] == whole[:, wanted]).all()


def test_bad_vector_files_are_refused_by_their_cause():
    save("two.gpkg", [TRIANGLE]), geopandas.read_file("two.gpkg").to_file("two.gpkg", layer="more")
    save("bare.shp", [TRIANGLE]), os.remove("bare.prj")
    Path("metres.geojson").write_text(shapely.to_geojson(TRIANGLE))
    Path("cut.geojson").write_text('{"type": "Featu')
    causes = {
        "two.gpkg": "two.gpkg#two",
        "bare.shp": ".prj",
        "metres.geojson": "in degrees",
        "cut.geojson": "Cannot read",
    }
    causes |= {
        save("points.gpkg", [TRIANGLE.centroid]): "no polygons",
        "1,2,3": "four numbers",
        "1,95,3,96": "in degrees",
    }
    for name, cause in causes.items():
        assert cause in " ".join(cli("segment", "a.tif", "-m", "mndwi", "--aoi", name, status=2).stderr.split())
    Path("wide.geojson").write_text(Path(save("a.geojson", [TRIANGLE], 4326)).read_text(), "utf-16")
    for name in "two.gpkg#more", "wide.geojson":
        assert ((segment_one("a.tif", "--aoi", name)["mask"] != 255) == inside(TRIANGLE)).all()


def test_a_baseline_from_an_earlier_run_on_another_grid():
    usual, values = lakes(30, 30, seed=3), ground(lakes(30, 30, seed=3))
    values[:, :5] = 0
    earlier = segment_one(write("before.tif", values, **at(20)))["mask_path"]
    known = np.full(WATER.shape, 3)
    known[10:, :60] = 1 + np.kron(usual, np.ones((2, 2), int))[10:]
    row = segment_one("a.tif", "--baseline", earlier, "--labels", write("truth.tif", WATER.astype(np.uint8)))
    assert (row["mask"] == WATER * known).all()
    assert [own["name"] for own in row["classes"]] == ["no water", "new water", "usual water", "baseline unknown"]
    assert row["iou"] == 1
    assert "one mask" in cli("segment", "a.tif", "-m", "mndwi", "--baseline", *Path("masks").iterdir(), status=2).stderr
    assert (segment_one("a.tif", "--baseline", row["mask_path"])["mask"] == WATER * 2).all()


def test_a_baseline_in_degrees_and_ones_that_are_no_mask():
    usual, place = lakes(50, 90, seed=4).astype(np.uint8), from_origin(14.999, 45.154, 1.3e-4, 1.3e-4)
    lon, lat = rasterio.warp.transform(
        UTM["crs"], 4326, *UTM["transform"] @ (np.indices(WATER.shape)[::-1] + 0.5).reshape(2, -1)
    )
    columns, lines = np.floor(~place @ (np.array(lon), np.array(lat))).astype(int).reshape(2, *WATER.shape)
    expected = WATER * (1 + usual[lines, columns])
    for values in usual, usual * np.uint8(255):
        row = segment_one("a.tif", "--baseline", write("usual.tif", values, crs="EPSG:4326", transform=place))
        assert (row["mask"] != expected).sum() <= 3  # centres within the tolerance of an edge
    assert "A>50" in segment_one("a.tif", "--baseline", write("often.tif", usual * np.uint8(80)), status=3)["error"]
    row = segment_one("a.tif", "--baseline", write("only.tif", usual, nodata=0))
    assert (row["mask"][:50, :60] == (WATER[:50] * (1 + usual[:, :80]))[:, :60]).all()
    assert "no data under 22% of the water" in row["warnings"][0]
    far = write("far.tif", usual, crs="EPSG:32611")
    assert "another --baseline" in segment_one("a.tif", "--baseline", far, status=3)["error"]


@pytest.mark.parametrize(("name", "crs"), [("zones.geojson", 4326), ("zones.shp", 32633), ("z.parquet", 3035)])
def test_zones(name, crs, monkeypatch):
    values = ground(WATER)
    values[:, 20:25] = 0
    mask = segment_one(write("a.tif", values))["mask"]
    forbid_the_model(monkeypatch)
    half_off, far = shapely.box(500_400, 4_999_400, 501_200, 4_999_700), shapely.box(600_000, 0, 601_000, 1000)
    shapes = [TRIANGLE, half_off, far, TRIANGLE.buffer(60).difference(TRIANGLE), None, TRIANGLE]
    segment("a.tif", "--zones", save(name, shapes, crs, name=list("äbcdef"), path=range(6)))
    zones = geopandas.read_parquet("zones.parquet")
    assert (list(zones.name), list(zones.zone_path), set(zones.path)) == (list("äbcdef"), list(range(6)), {"a.tif"})
    for shape, (_, zone) in zip(shapes, zones.iterrows(), strict=True):
        own = mask[inside(shape)]
        assert [one["pixels"] for one in zone.classes] == [(own == 0).sum(), (own == 1).sum()]
        assert zone.classes[1]["area_km2"] == (
            pytest.approx((own == 1).sum() * 1.0008e-4, rel=1e-4) if own.size else None
        )
        assert zone.seen_share == pytest.approx(
            (own != 255).mean() / (2 if shape is half_off else 1) if own.size else 0, 1e-3
        )
    assert zones.geometry[0].hausdorff_distance(geopandas.GeoSeries([TRIANGLE], crs=32633).to_crs(4326)[0]) < 1e-7
    assert "Nothing to do" in cli("segment", "a.tif", "-m", "mndwi", "--zones", name).stderr
    segment("a.tif", "--zones", save(name, [half_off], crs, district=["new"]))
    assert [row["district"] for row in rows("zones.parquet")] == ["new"]


def test_a_zone_of_the_whole_world():
    geopandas.GeoDataFrame(geometry=[shapely.box(-180, -90, 180, 90)], crs=4326).to_file("world.gpkg")
    segment("a.tif", "--zones", "world.gpkg")
    (zone,) = rows("zones.parquet")
    assert (zone["zone_area_km2"], zone["seen_share"]) == pytest.approx((510_065_622, 0.48 / 510e6), rel=1e-2)


def test_the_zones_tables_name_and_shards():
    write("b.tif", ground(~WATER)), save("zones.parquet", [TRIANGLE])
    job = "segment", "a.tif", "b.tif", "-m", "mndwi", "--zones", "zones.parquet"
    assert "also read" in cli(*job, status=2).stderr
    cli(*job, "-o", "out/may.parquet")
    for shard in "0/2", "1/2":
        cli(*job, "-o", "parts/", "--shard", shard)
    assert sorted(row["path"] for row in rows("parts.zones.parquet")) == ["a.tif", "b.tif"]
    assert len(rows("out/may.zones.parquet")) == 2


def test_thresholds_of_an_index():
    values = counts()
    index = (values[1] / 1e4 - values[4] / 1e4) / (values[1] / 1e4 + values[4] / 1e4)
    for level in -0.2137, 0.3141:
        assert (segment_one(write("b.tif", values), "--threshold", level)["mask"] == (index > level)).all()
    water = lakes(40, 50)
    index = np.where(water, 0.5, -0.1) + np.random.default_rng(0).normal(0, 0.09, water.shape)
    row = segment_one(write("c.tif", np.array([1 + index, 1 - index]) / 10, ["green", "swir16"]), "--threshold", "otsu")
    spread = [
        (np.var(index[index > t]) * (index > t).sum() + np.var(index[index <= t]) * (index <= t).sum(), t)
        for t in index[abs(index - 0.2) < 0.3]
    ]
    assert (row["mask"] != (index > min(spread)[1])).sum() <= 1
    assert (row["threshold"], row["warnings"]) == (pytest.approx(0.2, abs=0.05), [])
    write("c.tif", (np.array([1 + index, 1 - index]) / 10)[:, ~water][:, None], ["green", "swir16"])
    row = segment_one("c.tif", "--threshold", "otsu")
    assert (row["threshold"], "of one kind" in row["warnings"][0]) == (0, True)
    for wrong in "high", "50", "fire=0.2":
        assert "--threshold" in cli("segment", "a.tif", "-m", "mndwi", "--threshold", wrong, status=2).stderr


@needs_shared
def test_thresholds_of_a_probability():
    shares = read(segment_one("a.tif", "--probabilities", model=FLOOD)["probabilities_path"])
    level = round(float(np.median(shares[1])), 4)
    assert (segment_one("a.tif", "--threshold", level, model=FLOOD)["mask"] == (shares[1] > level)).all()
    crops = PRITHVI / "c-temporal-fcn"
    shares = read(segment_one(write("b.tif", counts(18)), "--probabilities", model=crops)["probabilities_path"])
    level, others = round(float(np.median(shares[2])), 4), (shares * [[[n != 2]] for n in range(5)]).argmax(0)
    assert (
        segment_one("b.tif", "--threshold", f"2={level}", model=crops)["mask"] == np.where(shares[2] > level, 2, others)
    ).all()
    assert "one of the classes" in cli("segment", "b.tif", "-m", crops, "--threshold", 0.3, status=2).stderr


@pytest.mark.slow
@seeded
@given(st.integers(0, 1000), st.integers(1, 60), st.floats(0.1, 0.7))
def test_specks_and_polygons_equal_those_of_the_whole_raster(seed, pixels, share):
    water = lakes(seed=seed, share=share) ^ (np.random.default_rng(seed).random(WATER.shape) < 0.05)
    labels, _ = ndimage.label(water)
    expected = (water & (np.bincount(labels.ravel()) >= pixels)[labels]).astype(np.uint8)
    Path("shapes.parquet").unlink(missing_ok=True)
    row = segment_one(
        write("b.tif", ground(water)), "--min-area", 100 * pixels, "--polygons", "shapes.parquet", "--tile", 32
    )
    assert (row["mask"] == expected).all()
    found = geopandas.read_parquet("shapes.parquet").dropna(subset="pixels").to_crs(UTM["crs"])
    wanted = [
        shapely.geometry.shape(one)
        for one, _ in rasterio.features.shapes(expected, expected, transform=UTM["transform"])
    ]
    assert sorted(found.pixels) == sorted(round(shape.area / 100) for shape in wanted)
    snapped = shapely.set_precision(found.geometry.array, 1)
    assert all(any(shapely.equals(snapped, shape)) for shape in wanted)
    assert os.listdir("masks") == [name for name in os.listdir("masks") if not name.startswith(".")]


@pytest.mark.parametrize("name", ["shapes.gpkg", "shapes.geojson"])
def test_polygons_for_a_gis_cover_every_run_and_replace_no_ones_file(name):
    segment("a.tif", "--polygons", name)
    segment(write("b.tif", ground(~WATER)), "--polygons", name)
    found = geopandas.read_file(name)
    assert found.groupby("path").pixels.sum().to_dict() == {"a.tif": WATER.sum(), "b.tif": (~WATER).sum()}
    assert found.to_crs(UTM["crs"]).area.sum() == pytest.approx(WATER.size * 100, rel=1e-5)
    made = os.stat(name).st_mtime_ns
    segment("a.tif", "--polygons", name)
    assert os.stat(name).st_mtime_ns == made
    cli("segment", "b.tif", "-m", "mndwi", "-o", "-", "--polygons", name)
    assert set(geopandas.read_file(name).path) == {"b.tif"}
    os.remove(name), save(name, [TRIANGLE])
    assert "did not write" in cli("segment", "a.tif", "-m", "mndwi", "--polygons", name, status=2).stderr
    assert (
        "also read"
        in cli("segment", "a.tif", "-m", "mndwi", "--polygons", name, "--aoi", name, "--overwrite", status=2).stderr
    )


def test_extras_come_from_the_stored_mask_and_a_bad_one_does_not_lose_it(monkeypatch):
    os.mkdir("project"), shutil.move("a.tif", "project"), monkeypatch.chdir("project")
    segment("a.tif")
    forbid_the_model(monkeypatch)
    write("truth.tif", np.zeros((3, 3), np.uint8), crs=None)
    assert "another size" in segment("a.tif", "--labels", "truth.tif", status=3)["a.tif"]["error"]
    for truth, iou in (WATER, 1), (~WATER, 0):
        shutil.copytree(".", copy := f"../copy{iou}"), monkeypatch.chdir(copy)
        write("truth.tif", truth.astype(np.uint8))
        (row,) = segment("a.tif", "--labels", "truth.tif", "--preview", "--polygons", "polygons.parquet").values()
        assert (row["iou"], Path(row["preview_path"]).exists()) == (iou, True)
        assert sum(own["pixels"] for own in rows("polygons.parquet")) == WATER.sum()
    assert segment("a.tif")["a.tif"]["iou"] == 0


def test_the_report(monkeypatch):
    name = write("in/<b>&.tif", ground(WATER) + np.uint16(3000))
    Path("in/bad.tif").touch()
    segment("in", "--no-cloud-mask", status=3)
    forbid_the_model(monkeypatch)
    for _ in range(2):
        segment("in", "--no-cloud-mask", "--report", "report.html", status=3)
        page = Path("report.html").read_text()
        assert all(
            words in page for words in ["&lt;b&gt;&amp;.tif", "0.19 km²", "as bright as cloud", "is empty", "<img"]
        )
        assert name not in page


def test_aws_keys_in_the_environment_cost_a_local_mask_no_boto3_session(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "id"), patch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        patch.setattr(rasterio.session.AWSSession, "__init__", lambda *_, **__: pytest.fail("a session was built"))
        cli("segment", "a.tif", "-m", "mndwi", "--probabilities")
    assert (read(rows("segments.parquet")[0]["mask_path"]) == WATER).all()


def test_settings_that_are_left_out_are_the_tables():
    first = segment_one("a.tif", "--threshold", 0.2, "--min-area", 300, "--no-cloud-mask", "--bands", "2,5")
    cli("segment", "a.tif", write("b.tif", ground(WATER)))
    assert [(row["threshold"], row["classes"]) for row in rows("segments.parquet")] == [(0.2, first["classes"])] * 2


def test_a_rerun_keeps_to_the_tables_folder_and_files():
    first = segment_one("a.tif", "--masks", "maps", "--preview", "--probabilities")
    assert "1 already done" in cli("segment", "a.tif", write("b.tif", ground(WATER))).stderr
    old, new = rows("segments.parquet")
    assert old["mask_path"] == first["mask_path"]
    assert {Path(new[f"{name}_path"]).parent.name for name in ("mask", "preview", "probabilities")} == {"maps"}

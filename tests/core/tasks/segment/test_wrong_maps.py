"""A guess that would change a map is settled by the data or the product, or the scene is an error row."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from rasterio.transform import Affine

from mmtool import core
from mmtool.core.rasters.stac_assets import acquisition_of
from tests.helpers import SAMPLES, cli, needs_shared, rows
from tests.scenes import BANDS, FLOOD, PRITHVI, SCENES, SIX, SPAIN, at, ground, lakes, read, segment, segment_one, write

WATER = lakes()
CLOUD, SNOW = np.zeros((2, *WATER.shape), bool)
CLOUD[:10], SNOW[10:25] = True, True
MASKED = np.where(CLOUD | SNOW, 255, WATER)
DRY = np.zeros(WATER.shape, bool)
BURN = PRITHVI / "b-burnscars-unet"
WEIGHTS = BURN / "Prithvi_EO_V2_300M_BurnScars.pt"


def wintry(names=SIX):
    values = ground(WATER, names)
    values[:, CLOUD | SNOW] = np.where(np.isin(names, ["B11", "B12"]), 1000, 8000)[:, None]
    return values


def coded(clear, cloud, snow, dtype=np.uint8):
    return np.select([CLOUD, SNOW], [cloud, snow], clear).astype(dtype)


def error_of(*arguments, **options):
    return segment_one(*arguments, status=3, **options)["error"]


LAYERS = {
    "SCL": coded(4, 9, 11),
    "Fmask": coded(64, 66, 80),
    "Fmask4": coded(WATER, 4, 3),
    "QA_PIXEL": coded(21824, 22280, 30048, np.uint16),
    "MSK_CLASSI": np.array([CLOUD & WATER, CLOUD & ~WATER, SNOW], np.uint8),
    "udm2": np.array([~CLOUD & ~SNOW, SNOW, CLOUD & WATER, DRY, DRY, CLOUD & ~WATER, DRY + 90, DRY], np.uint8),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_hides_cloud_and_snow_whether_it_is_found_or_named(layer):
    write("in/field_1.tif", wintry(), SIX), write("alone.tif", wintry(), SIX)
    path = write(f"in/field_1_{layer}.tif", LAYERS[layer])
    for row in segment_one("in"), segment_one("alone.tif", "--cloud-mask", path):
        assert (row["mask"] == MASKED).all()
        counts = row["cloud_pixels"], row["snow_pixels"], row["nodata_pixels"]
        assert (counts, row["warnings"]) == ((CLOUD.sum(), SNOW.sum(), (CLOUD | SNOW).sum()), [])


def test_planets_layer_is_found_by_planets_names():
    write("in/20230101_101010_24_3B_AnalyticMS_SR_clip.tif", wintry(["B02", "B03", "B04", "B11"]))
    write("in/20230101_101010_24_3B_udm2_clip.tif", LAYERS["udm2"])
    assert (segment_one("in", model="ndwi")["mask"] == MASKED).all()


def test_earth_engines_cloud_bands():
    flags = np.array([(CLOUD & WATER) * 1024, DRY, CLOUD & ~WATER, SNOW], np.uint16)
    names = [*SIX, "QA60", "MSK_CLASSI_OPAQUE", "MSK_CLASSI_CIRRUS", "MSK_CLASSI_SNOW_ICE"]
    assert (segment_one(write("a.tif", np.concatenate([wintry(), flags]), names))["mask"] == MASKED).all()


def test_the_fmask_programs_water_is_not_taken_for_cloud():
    write("in/field_1.tif", ground(WATER), SIX), write("in/field_1_Fmask.tif", WATER.astype(np.uint8))
    assert "--no-cloud-mask" in error_of("in")


def test_water_as_bright_as_snow_needs_a_layer_that_knows_snow():
    write("a.tif", wintry(), SIX)
    write("b.tif", np.concatenate([wintry(), CLOUD[None] * np.uint16(1024)]), [*SIX, "QA60"])
    assert all("as bright as cloud or snow" in error_of(path) for path in ("a.tif", "b.tif"))
    assert not list(Path("masks").glob("*.tif"))
    assert (segment_one("a.tif", "--no-cloud-mask")["mask"] == WATER | CLOUD | SNOW).all()


@pytest.mark.parametrize(
    ("dtype", "land", "water", "cloud"),
    [(np.uint16, (700, 2000), (1500, 400), (2800, 2500)), (np.uint8, (70, 100), (90, 14), (230, 170))],
    ids=["thin cloud", "8 bits"],
)
def test_cloud_without_a_layer_is_not_mapped_as_water(dtype, land, water, cloud):
    values = np.array([np.where(WATER, wet, dry) for dry, wet in zip(land, water, strict=True)], dtype)
    assert (segment_one(write("a.tif", values, ["green", "swir16"]))["mask"] == WATER).all()
    values[:, CLOUD] = np.array(cloud)[:, None]
    assert "as bright as cloud" in error_of(write("b.tif", values, ["green", "swir16"]))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_snow_in_8_bit_counts_is_refused_in_any_type(dtype):
    values = np.array([np.where(WATER, 90, 70), np.where(WATER, 14, 100)], dtype)
    values[:, SNOW] = np.array([255, 30])[:, None]
    assert "as bright as cloud" in error_of(write("a.tif", values, ["green", "swir16"]))


@needs_shared
def test_a_clear_chip_that_is_stretched_to_8_bits_gives_its_own_map():
    for chip in SPAIN.parent.glob("*S2Hand.tif"):
        stretched = (read(chip)[[2, 11]] * (255 / 3000)).round().clip(1, 255).astype(np.uint8)
        mask = segment_one(write("a.tif", stretched, ["green", "swir16"]))["mask"]
        assert (mask == segment_one(chip)["mask"]).mean() > 0.98


def test_an_index_of_counts_with_unequal_gains_needs_a_threshold():
    scene = SAMPLES.parent / "scenes"
    messages = cli("segment", scene, "-m", "ndwi", status=3).stderr
    assert ("Add --threshold otsu" in messages, "add --overwrite too" in messages) == (True, True)
    (row,) = segment(scene, "--threshold", "otsu", "--overwrite", model="ndwi").values()
    assert (row["mask"] == segment_one(scene)["mask"]).mean() > 0.95


def test_the_broad_infrared_replaces_the_narrow_one_only_when_asked():
    names = [name.replace("B8A", "B08") for name in SIX]
    path = write("a.tif", ground(WATER, names), names)
    error = segment_one(path, model=FLOOD, status=3)["error"]
    assert error.endswith("add --bands 1,2,3,4,5,6")
    assert segment_one(path, *error.split()[-2:], model=FLOOD)["bands"] == names


@needs_shared
def test_greenlands_ice_is_not_water():
    row = segment_one(SCENES / "landsat-snow")
    assert row["snow_pixels"] > 100 * row["classes"][1]["pixels"]
    assert row["snow_pixels"] > 40_000


@pytest.mark.parametrize(
    ("name", "dtype", "is_fill"),
    [("T33UUP_20200601", np.uint16, True), ("T33UUP_20200601", np.float32, True), ("HLS.S30.T33UUP", np.int16, False)],
)
def test_zero_in_one_band_is_fill_where_the_product_says_so(name, dtype, is_fill):
    values = ground(WATER).astype(dtype)
    values[4, CLOUD] = 0
    assert (
        segment_one(write(f"{name}.tif", values, SIX))["mask"] == np.where(CLOUD, 255 if is_fill else 1, WATER)
    ).all()


@needs_shared
def test_a_real_catalogues_finest_assets():
    found = acquisition_of(json.loads((SCENES / "stac/S2A_T34VEL_L2A.json").read_text()), "item", str)
    folders = {Path(path).stem: Path(path).parent.name for path in [*found.rasters, found.clouds]}
    assert len(found.rasters) == 12
    assert [folders[name] for name in ("B03", "B11", "B8A", "SCL")] == ["R10m", "R20m", "R20m", "R20m"]


def test_an_offset_that_nothing_settles_is_an_error_only_where_it_changes_the_map():
    for name, values in zip(BANDS, ground(DRY, BANDS) + np.uint16(1000), strict=True):
        write(f"in/T34RGS_20240918T105031_{name}.tif", values)
    assert segment_one("in", "--threshold", 0.1)["offset"] == [-0.1] * 2
    write(cirrus := "in/T34RGS_20240918T105031_B10.tif", np.full(DRY.shape, 12, np.uint16))
    assert segment_one("in", "--threshold", 0.1)["offset"] == [0] * 2
    Path(cirrus).unlink()
    assert "--offset -1000" in error_of("in", "--threshold", 0.1)
    assert not segment_one("in")["mask"].any()
    assert segment_one("in", "--threshold", 0.1, "--offset", -1000)["offset"] == [-0.1] * 2


@needs_shared
def test_scales_that_nothing_settles():
    counts = ((ground(WATER) / 1e4 + 0.2) / 2.75e-5).astype(np.uint16)
    assert "--scale 0.0000275" in error_of(write("counts.tif", counts), model=FLOOD)
    level_1 = write("LC08_L1TP_008059_20191201_20200825_02_T1.tif", counts)
    assert "MTL" in error_of(level_1, model=FLOOD)
    assert (segment_one(level_1)["mask"] == WATER).all()


def test_an_aerial_photos_fourth_band():
    values = np.where(WATER, np.array([40, 60, 70, 0])[:, None, None], np.array([90, 110, 80, 170])[:, None, None])
    write("aerial.tif", values.astype(np.uint8))
    assert "--bands" in error_of("aerial.tif", model="ndwi")
    for bands in "2,4", "red,green,blue,nir":
        assert (segment_one("aerial.tif", "--bands", bands, model="ndwi")["mask"] == WATER).all()


@needs_shared
def test_unnamed_bands_that_fit_no_order():
    codes = np.broadcast_to(np.array([90, 4], np.int16)[:, None, None], (2, 512, 512))
    write("a.tif", np.concatenate([read(SPAIN)[[1, 2, 3, 4, 5, 6, 7, 8, 11, 12]], codes]))
    assert "fit no order" in error_of("a.tif")


@needs_shared
def test_radar_is_refused_by_its_names_or_its_values():
    radar = SPAIN.with_name("Spain_7370579_S1Hand.tif")
    for path, flags in (radar, []), (radar, ["--bands", "1,2"]), (write("a.tif", read(radar)), ["--bands", "1,2"]):
        assert "radar" in error_of(path, *flags)


def own_model(folder, backbone_bands=None, **data):
    """As Lightning leaves it."""
    config, state = yaml.safe_load((BURN / "burn_scars_config.yaml").read_text()), torch.load(WEIGHTS)
    config["data"]["init_args"] |= data
    if backbone_bands:
        config["model"]["init_args"]["model_args"]["backbone_bands"] = backbone_bands
        key = "model.encoder.patch_embed.proj.weight"
        state["state_dict"][key] = state["state_dict"][key][:, : len(backbone_bands)].clone()
    Path(folder, "checkpoints").mkdir(parents=True)
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(state, f"{folder}/checkpoints/epoch=9.ckpt")
    return f"./{folder}"


@needs_shared
def test_ones_own_unet_runs_as_todays_terratorch_runs_it_from_lightnings_folder():
    case = np.load(BURN / "cases/96.npz")
    path, model = write("a.tif", case["raw"][0]), own_model("version_0")
    assert (segment_one(path, model=model)["mask"] == case["logits"][0].argmax(0)).all()
    assert (segment_one(path, model=BURN)["mask"] != case["logits"][0].argmax(0)).mean() > 0.1
    segment_one(path, model=model)
    torch.save(torch.load(WEIGHTS) | {"epoch": 10}, "version_0/checkpoints/epoch=9.ckpt")
    assert "revision" in cli("segment", path, "-m", model, status=2).stderr


@needs_shared
def test_the_data_modules_bands_and_scale_count():
    values = (read(SPAIN)[[1, 2, 3, 8, 11, 12], :64, :64] / 1e4).astype(np.float32)
    expected, turned = segment_one(write("a.tif", values), model=own_model("plain"))["mask"], [2, 1, 0, 3, 4, 5]
    numbered = own_model("numbered", dataset_bands=[[0, 5]], output_bands=turned)
    assert (segment_one(write("b.tif", values[turned]), model=numbered)["mask"] == expected).all()
    named = own_model("named", output_bands=["RED", "GREEN", "BLUE", "NIR_NARROW", "SWIR_1", "SWIR_2"])
    assert (segment_one(write("c.tif", values[turned], SIX), model=named)["mask"] == expected).all()
    scaled = own_model("scaled", constant_scale=1 / 256)
    assert (segment_one(write("d.tif", values * 256), model=scaled)["mask"] == expected).all()


@needs_shared
def test_a_model_of_counts_or_decibels_gets_those_or_none():
    model, names = own_model("counts", means=[13000] * 6, stds=[5000] * 6), [f"SR_B{n}" for n in range(2, 8)]
    row = segment_one(write("a.tif", ground(WATER) + np.uint16(9000), names), model=model)
    assert (row["scale"], row["offset"]) == ([1e-4] * 6, [0] * 6)
    assert "--scale" in error_of(write("b.tif", ground(WATER)), model=model)
    both = ["VV", "VH"]
    model = own_model("radar", both, dataset_bands=both, output_bands=both, means=[-12, -20], stds=[5, 6])
    decibels = read(SPAIN.with_name("Spain_7370579_S1Hand.tif"))[:, :64, :64]
    segment_one(write("c.tif", decibels, both), model=model)
    assert "decibels" in error_of(write("d.tif", 10 ** (decibels / 10), both), model=model)


@needs_shared
def test_a_model_that_was_trained_with_dates_is_not_run_without_unasked():
    shutil.copytree(FLOOD, "dated")
    for path in Path("dated").glob("config.*"):
        path.unlink()
    config = yaml.safe_load((FLOOD / "config.yaml").read_text())
    config["data"]["init_args"]["use_metadata"] = True
    Path("dated/config.yaml").write_text(yaml.safe_dump(config))
    assert "--no-coords" in error_of(write("a.tif", ground(WATER)), model="./dated")
    segment_one(write("a_20240131.tif", ground(WATER)), model="./dated")


def test_several_baselines_are_one():
    usual = lakes(seed=3).astype(np.uint8)
    write("a.tif", ground(WATER)), write("north.tif", usual[:30])
    write("south.tif", usual[30:], transform=at(10)["transform"] @ Affine.translation(0, 30))
    row = segment_one("a.tif", "--baseline", "north.tif", "--baseline", "south.tif")
    assert ((row["mask"] == WATER * (1 + usual)).all(), row["warnings"]) == (True, [])
    assert core.segment("a.tif", model="mndwi", baseline=["south.tif", "north.tif"]).processed == 0


def test_min_area_removes_slivers_of_new_water():
    usual, water = np.zeros((2, *WATER.shape), bool)
    usual[:, :10] = water[:, :10] = water[:3, 10] = water[30:50, 10:30] = True
    write("a.tif", ground(water)), write("usual.tif", usual.astype(np.uint8))
    water[:3, 10] = False
    assert (segment_one("a.tif", "--baseline", "usual.tif", "--min-area", 1000)["mask"] == water * (1 + usual)).all()


def test_scores_say_how_much_of_the_labels_was_hidden():
    write("in/field_1.tif", wintry(), SIX), write("in/field_1_SCL.tif", LAYERS["SCL"])
    row = segment_one("in", "--labels", write("truth.tif", WATER.astype(np.uint8)))
    share = (MASKED == 1).sum() / WATER.sum()
    assert (row["iou"], row["scored_share"]) == (1, pytest.approx(share))
    assert f"{1 - share:.0%} of their water under cloud" in row["warnings"][0]


def test_a_zone_under_cloud_has_no_area():
    write("in/field_1.tif", wintry(), SIX), write("in/field_1_SCL.tif", LAYERS["SCL"])
    ring = [[500_000, 5_000_000], [500_300, 5_000_000], [500_300, 4_999_900], [500_000, 5_000_000]]
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    Path("zone.geojson").write_text(json.dumps({"type": "Polygon", "crs": crs, "coordinates": [ring]}))
    segment("in", "--zones", "zone.geojson")
    (zone,) = rows("zones.parquet")
    assert ([own["area_km2"] for own in zone["classes"]], zone["seen_share"]) == ([None, None], 0)


@pytest.mark.parametrize(("columns", "overlap"), [(80, False), (70, True), (0, True)])
def test_show_says_when_its_sums_count_ground_twice(columns, overlap):
    write("in/a.tif", ground(WATER))
    write("in/b.tif", ground(WATER), transform=at(10)["transform"] @ Affine.translation(columns, 0))
    segment("in")
    assert ("rows overlap" in cli("show", "segments.parquet").output) == overlap


def test_a_preview_has_north_up():
    write("north.tif", ground(WATER))
    write("south.tif", ground(WATER[::-1]), transform=Affine(10, 0, 500_000, 0, 10, 4_999_400))
    first, second = (Image.open(row["preview_path"]) for row in segment("north.tif", "south.tif", "--preview").values())
    assert first.tobytes() == second.tobytes()


def test_snow_that_the_layer_overlooks_is_hidden_and_bands_can_name_the_layer():
    write("a.tif", np.concatenate([wintry(), coded(4, 9, 7, np.uint16)[None]]))
    row = segment_one("a.tif", "--bands", ",".join([*SIX, "SCL"]))
    assert ((row["mask"] == MASKED).all(), row["cloud_pixels"]) == (True, (CLOUD | SNOW).sum())


def test_landsats_counts_are_known_without_its_names():
    clear, snowy = (((values / 1e4 + 0.2) / 2.75e-5).astype(np.uint16) for values in (ground(WATER), wintry()))
    assert (segment_one(write("a.tif", clear))["mask"] == WATER).all()
    assert "as bright as" in error_of(write("b.tif", snowy[[1, 4]], ["green", "swir16"]))


@needs_shared
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 8, 11], [1, 2, 3, 7, 8, 11]])
def test_six_bands_that_end_with_swir_1_are_refused(order):
    for chip in SPAIN.parent.glob("*S2Hand.tif"):
        assert "--bands" in error_of(write("a.tif", read(chip)[order]))

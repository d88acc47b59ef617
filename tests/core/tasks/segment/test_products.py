"""Scenes as they are downloaded: their clouds, band orders, offsets, names and archives."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.helpers import ROOT, cli, footer, needs_shared, rows
from tests.scenes import BANDS, FLOOD, PRITHVI, SCENES, SIX, SPAIN, at, ground, lakes, read, segment, segment_one, write

WATER = lakes()
CLOUDS = lakes(30, 40, seed=1, share=0.2)
HIDDEN = np.kron(CLOUDS, np.ones((2, 2), bool))
MASKED = np.where(HIDDEN, 255, WATER)
SAFE = "S2A_MSIL2A_20240101T100000_N0510_R122_T33UUP_20240101T120000.SAFE"
LANDSAT = "LC08_L2SP_008059_20191201_20200825_02_T1_"


def deliver(pattern, names=("B03", "B11"), lift=0, **profile):
    for name, values in zip(names, ground(WATER, ["B03", "B11"] if len(names) == 2 else names), strict=True):
        write(pattern.format(name), values + np.uint16(lift), **profile)


def codes(cloudy, clear, dtype):
    """A quality layer at 20 m, with every one of these codes."""
    pick = np.random.default_rng(0).choice
    return np.where(CLOUDS, pick(cloudy, CLOUDS.shape), pick(clear, CLOUDS.shape)).astype(dtype)


LAYERS = {
    "SCL": codes([3, 8, 9, 10], [2, 4, 5, 6, 7], np.uint8),
    "Fmask": codes([66, 72, 194], [64, 96, 68], np.uint8),
    "QA_PIXEL": codes([22280, 23888, 55052], [21824, 21952], np.uint16),
}


@pytest.mark.parametrize(
    ("pattern", "layer"),
    [
        ("T33UUP_20210101T100000_{}_20m.tif", "SCL"),
        ("T46RER_20210908T042701_{}_clip.tif", "SCL"),
        ("{}.tif", "SCL"),
        ("HLS.S30.T10SEH.2018190T185320.v2.0.{}.tif", "Fmask"),
        ("HLSS30.020_{}_doy2023145_aid0001_46N.tif", "Fmask"),
        ("export_7_{}.tif", "QA_PIXEL"),
    ],
)
def test_the_products_own_layer_hides_clouds(pattern, layer):
    deliver("in/" + pattern)
    write("in/" + pattern.format(layer), LAYERS[layer], **at(20))
    assert f"hid {HIDDEN.mean():.1%} of the ground ({layer})" in cli("segment", "in", "-m", "mndwi").stderr
    row = segment_one("in", "--tile", 32)
    assert (row["mask"] == MASKED).all()
    assert (row["cloud_layer"], row["cloud_pixels"], row["nodata_pixels"]) == (layer, HIDDEN.sum(), HIDDEN.sum())
    write("in/" + pattern.format(layer), LAYERS[layer][::-1], **at(20))
    assert (segment("in", "--tile", 32)[row["path"]]["mask"] == np.where(HIDDEN[::-1], 255, WATER)).all()
    row = segment_one("in", "--no-cloud-mask")
    assert (row["mask"] == WATER).all()
    assert (row["cloud_layer"], row["cloud_pixels"]) == (None, None)


def test_a_layer_inside_a_stack_or_beside_it_and_not_another_dates():
    fine = np.kron(LAYERS["SCL"], np.ones((2, 2), np.uint16))
    write("in/inside.tif", np.concatenate([ground(WATER), fine[None]]), [*SIX, "SCL"])
    write("in/T33_20210101_stack.tif", ground(WATER)), write("in/T33_20210202_stack.tif", ground(WATER))
    write("in/T33_20210101_SCL_20m.tif", LAYERS["SCL"], **at(20))
    found = {Path(path).stem: (row["mask"] == MASKED).all() for path, row in segment("in").items()}
    assert found == {"inside": True, "T33_20210101_stack": True, "T33_20210202_stack": False}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a", CLOUDS.astype(np.uint8)),
        ("a", CLOUDS * np.uint8(255)),
        ("a", LAYERS["SCL"]),
        ("a", LAYERS["QA_PIXEL"]),
        ("Fmask", LAYERS["Fmask"]),
        ("Fmask", codes([2, 4], [0, 1], np.uint8)),
        ("a", codes([1024, 2048], [0], np.uint16)),
    ],
)
def test_a_named_cloud_mask(name, values):
    write("in/scene.tif", ground(WATER))
    assert (segment_one("in", "--cloud-mask", write(f"in/{name}.tif", values, **at(20)))["mask"] == MASKED).all()


def test_a_cloud_mask_that_cannot_be_used():
    write("a.tif", ground(WATER)), write("odd.tif", LAYERS["Fmask"], **at(20))
    assert "put SCL, Fmask or QA_PIXEL" in segment_one("a.tif", "--cloud-mask", "odd.tif", status=3)["error"]
    scaled = np.concatenate([ground(WATER), np.full((1, 60, 80), 4)]) / 1e4
    assert "scaled with the bands" in segment_one(write("b.tif", scaled, [*SIX, "SCL"]), status=3)["error"]
    write("far.tif", CLOUDS.astype(np.uint8), crs="EPSG:32611")
    assert "lies elsewhere" in segment_one("a.tif", "--cloud-mask", "far.tif", status=3)["error"]
    write("part.tif", CLOUDS.astype(np.uint8))
    assert "covers only 25%" in segment_one("a.tif", "--cloud-mask", "part.tif", status=3)["error"]


@needs_shared
def test_the_cloudy_landsat_scene():
    hidden = read(next((SCENES / "landsat").glob("*QA_PIXEL.TIF"))) & 0b11000 > 0
    row = segment_one(SCENES / "landsat", "--preview")
    assert (row["mask"][hidden] == 255).all()
    assert row["classes"][1]["pixels"] == 11  # not the bright rim, which is fill, nor two clouds that the layer misses
    alpha = np.asarray(Image.open(row["preview_path"]))[..., 3]
    assert (alpha == 0).sum() == row["nodata_pixels"] - row["cloud_pixels"] + 2
    row = segment_one(SCENES / "landsat", "--no-cloud-mask")
    assert row["classes"][1]["area_km2"] == pytest.approx(14_168, abs=1)
    assert "as bright as cloud" in row["warnings"][0]
    assert all(not row["warnings"] for row in [segment_one(path) for path in SPAIN.parent.glob("*S2Hand.tif")])


def test_a_table_from_before_cloud_masking_keeps_its_rows_and_masks_new_scenes():
    shutil.copy(ROOT / "tests/release/format-1/segments.parquet", ".")
    stored = rows("segments.parquet")
    deliver("in/{}.tif"), write("in/SCL.tif", LAYERS["SCL"], **at(20))
    for _ in range(2):
        assert "--overwrite" in cli("segment", "in", "-m", "mndwi", "-q").stderr
    *kept, new = rows("segments.parquet")
    assert [{name: row[name] for name in stored[0]} for row in kept] == stored
    assert (read(new["mask_path"]) == MASKED).all()
    assert footer("segments.parquet")["cloud_mask"] is None
    assert (segment("in", "--overwrite")["in/*"]["mask"] == MASKED).all()
    assert "--cloud-mask was" in cli("segment", "in", "-m", "mndwi", "--no-cloud-mask", status=2).stderr


L2A = [name for name in BANDS if name != "B10"]
ORDERS = {
    "L1C": BANDS,
    "L1C by file name": sorted(BANDS),
    "L1C without zeros": sorted(BANDS, key=lambda name: name.replace("B0", "B")),
    "L2A": L2A,
    "L2A by file name": sorted(L2A),
    "without B8A": [name for name in BANDS if name != "B8A"],
    "six by file name": sorted(SIX),
}


@needs_shared
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.slow
def test_the_order_of_unnamed_bands_is_read_from_real_values(order):
    for chip in SPAIN.parent.glob("*S2Hand.tif"):
        bands = dict(zip(BANDS, read(chip)[:, :128, :128], strict=True))
        path, flags = write("a.tif", np.array([bands[name] for name in ORDERS[order]])), []
        if order == "without B8A":
            flags = segment_one(path, "--overwrite", model=FLOOD, status=3)["error"].split()[-2:]
        row = segment_one(path, *flags, "--overwrite", model=FLOOD)
        assert [ORDERS[order][int(number) - 1] for number in row["bands"]] == [
            "B08" if name not in ORDERS[order] else name for name in SIX
        ]


def test_where_the_values_do_not_tell_both_readings_are_named_with_flags_that_work():
    error = segment_one(write("a.tif", np.full((13, 20, 20), 900, np.uint16)), status=3)["error"]
    assert "L1C (--bands 3,12) or as 13-band Sentinel-2 L1C in file-name order (B8A last) (--bands 3,11)" in error
    segment_one("a.tif", "--bands", "3,11")


def offset_of(*arguments):
    row = segment_one(*arguments)
    assert (row["mask"] == WATER).all()
    assert row["warnings"] == []
    return row["offset"][0]


def test_sentinels_offset_follows_the_evidence_and_the_values():
    for lift, expected in (1000, -0.1), (0, 0):
        deliver("loose/T01KAB_20190821T221941_{}_10m.tif", lift=lift)
        assert offset_of("loose") == expected
        deliver("tile/R10m/{}.tif", lift=lift)
        Path("tile/metadata.xml").write_text(
            '<TILE_ID metadataLevel="Brief">S2A_OPER_MSI_L2A_TL_T34VEL_N05.10</TILE_ID>'
        )
        assert offset_of("tile") == expected
        deliver("tags/{}.tif", lift=lift, scales=[1e-4], offsets=[-0.1])
        assert offset_of("tags") == expected
    assert offset_of(write("stack.tif", ground(WATER, BANDS) + np.uint16(1000))) == -0.1
    dark = ground(WATER) + np.uint16(1000)
    dark[4, WATER] = 700
    assert offset_of(write("lake.tif", dark, tags={"BOA_ADD_OFFSET": "-1000"})) == -0.1
    write("scaled.tif", (ground(WATER) / 1e4).astype(np.float32), scales=[1e-4] * 6, offsets=[-0.1] * 6)
    assert offset_of("scaled.tif") == 0


@pytest.mark.parametrize(
    "pattern", ["LC08_CU_003009_20200101_20210504_02_{}.TIF", "L08.002_{}_CU_doy2020001_aid0001.tif", "{}.tif"]
)
def test_landsats_scale_outside_its_usual_name(pattern):
    for name, values in zip(["SR_B3", "SR_B6"], ground(WATER, ["B03", "B11"]), strict=True):
        write("in/" + pattern.format(name), ((values / 1e4 + 0.2) / 2.75e-5).astype(np.uint16))
    row = segment_one("in")
    assert (row["scale"], row["offset"], row["warnings"]) == ([2.75e-5] * 2, [-0.2] * 2, [])
    assert (row["mask"] == WATER).all()


def test_negative_reflectance():
    green, infrared = np.random.default_rng(0).uniform(-0.01, 0.01, (2, 30, 30)).astype(np.float32)
    assert (
        segment_one(write("a.tif", np.array([green, infrared]), ["green", "swir16"]))["mask"] == (green > infrared)
    ).all()


def test_the_copernicus_browsers_bands_and_planets():
    for name, values in zip(["B03", "B11"], ground(WATER, ["B03", "B11"]), strict=True):
        write(f"in/2023-05-23-00_00_Sentinel-2_L2A_{name}_(Raw).tiff", (values * 6.5535).astype(np.uint16))
    write("in/2023-05-23-00_00_Sentinel-2_L2A_True_color.tiff", np.zeros((3, 60, 80), np.uint8))
    assert segment_one("in")["scale"] == [1 / 65535] * 2
    eight = ground(WATER, ["B01", "B02", "B11", "B03", "B04", "B04", "B05", "B08"])
    names = ["coastal_blue", "blue", "green_i", "green", "yellow", "red", "rededge", "nir"]
    for path in write("a.tif", eight, names), write("20230101_101010_3B_AnalyticMS_SR_8b.tif", eight):
        assert (segment_one(path, model="ndwi")["mask"] == WATER).all()


def product():
    folder = f"x/{SAFE}/GRANULE/L2A/IMG_DATA"
    lossless = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    deliver(folder + "/R10m/T33UUP_20240101T100000_{}_10m.jp2", lift=1000, **lossless)
    write(folder + "/R20m/T33UUP_20240101T100000_SCL_20m.jp2", LAYERS["SCL"], **at(20), **lossless)
    Path(f"x/{SAFE}/MTD_MSIL2A.xml").write_text("<BOA_ADD_OFFSET>-1000</BOA_ADD_OFFSET>")
    return sorted(Path(folder).glob("R10m/*"))


def vrt(path, *sources, attributes='relativeToVRT="1"'):
    bands = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{n}"><SimpleSource><SourceFilename {attributes}>{source}'
        "</SourceFilename><SourceBand>1</SourceBand></SimpleSource></VRTRasterBand>"
        for n, source in enumerate(sources, 1)
    )
    place = "<SRS>EPSG:32633</SRS><GeoTransform>500000,10,0,5000000,0,-10</GeoTransform>"
    Path(path).write_text(f'<VRTDataset rasterXSize="80" rasterYSize="60">{place}{bands}</VRTDataset>')
    return path


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "vrt"])
def test_a_product_is_read_in_place(form):
    bands = product()
    path = vrt("a.vrt", *bands) if form == "vrt" else Path(shutil.make_archive(f"in/{SAFE}", form, "x")).parent
    row = segment_one(path, "--preview")
    assert (row["mask"] == MASKED).all()
    assert (row["offset"], row["scale_from"][-14:]) == ([-0.1, -0.1], "MTD_MSIL2A.xml")
    assert "Nothing to do" in cli("segment", path, "-m", "mndwi").stderr
    assert len(list(Path().glob("in/*"))) == (form != "vrt")


def test_archives_of_several_scenes_of_none_and_cut_ones():
    deliver("x/" + LANDSAT + "{}.TIF", ["SR_B3", "SR_B6"], 8000), write("x/more/a.tif", ground(WATER))
    whole = Path(shutil.make_archive("in/two", "tar", "x")).read_bytes()
    Path("in/cut.tar").write_bytes(whole[: len(whole) // 2])
    Path("in/cut.zip").write_bytes(Path(shutil.make_archive("z", "zip", "x")).read_bytes()[:-200])
    shutil.make_archive("in/none", "zip", ROOT / "docs")
    found = segment("in", status=3)
    assert set(found) == {f"in/two.tar#{LANDSAT}*", "in/two.tar#more/a.tif", "in/cut.tar", "in/cut.zip"}
    assert all(
        "cut short" in row["error"] if "cut" in path else (row["mask"] == WATER).all() for path, row in found.items()
    )
    assert "holds no scene" in segment_one("in/none.zip", status=3)["error"]


def test_a_vrt_follows_its_files_and_names_only_local_ones_unless_allowed():
    deliver("in/{}.tif")
    segment(vrt("a.vrt", "in/B03.tif", "in/B11.tif"))
    shutil.copy("in/B03.tif", "in/B11.tif")
    assert not segment("a.vrt")["a.vrt"]["mask"].any()
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=Path("in").absolute())) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/B03.tif"
        Path("service.xml").write_text(
            f"<GDAL_WMS><Service name='TMS'><ServerUrl>{url}</ServerUrl></Service></GDAL_WMS>"
        )
        for source in url, f"/vsicurl/{url}", f"/vsizip//vsicurl/{url}/a.tif", vrt("inner.vrt", url), "service.xml":
            assert "--allow-remote-vrt" in segment_one(vrt("b.vrt", source, "in/B11.tif"), status=3)["error"]
        assert not asked
        vrt("b.vrt", f"/vsicurl_streaming/{url}", "in/B11.tif", attributes="")
        assert not segment_one("b.vrt", "--bands", "1,2", "--allow-remote-vrt")["mask"].any()
        server.shutdown()


@needs_shared
def test_the_files_of_several_dates_are_one_input():
    model, dates = PRITHVI / "c-temporal-fcn", [ground(lakes(seed=seed)) for seed in range(3)]
    whole = segment_one(
        write("all_20200301_20200601_20200901.tif", np.concatenate(dates)), "--probabilities", model=model
    )
    write("in/z_20200301.tif", dates[0])
    write("in/b/y_20200601.tif", dates[1] + np.uint16(1000), tags={"BOA_ADD_OFFSET": "-1000"})
    assert (
        "takes 3 dates, and this footprint has 2"
        in segment_one("in", "--probabilities", model=model, status=3)["error"]
    )
    for name, values in zip(SIX, dates[2], strict=True):
        write(f"in/a_20200901_{name}.tif", values)
    (row,) = segment("in", "--probabilities", model=model).values()
    np.testing.assert_allclose(read(row["probabilities_path"]), read(whole["probabilities_path"]), atol=1e-4)
    assert "Nothing to do" in cli("segment", "in", "-m", model).stderr
    Path("in/z_20200301.tif").rename("in/z.tif")
    assert "order of the dates" in segment_one("in", model=model, status=3)["error"]


def step(name, **arguments):
    return {"class_path": name, "init_args": arguments}


@needs_shared
def test_normalisation_in_a_transform():
    burn = PRITHVI / "b-burnscars-unet"
    config = yaml.safe_load((burn / "burn_scars_config.yaml").read_text())
    data = config["data"]["init_args"]
    means, stds = np.array(data["means"]), np.array(data["stds"])

    def run(status=0, **changes):
        Path("own.yaml").write_text(yaml.safe_dump(config | {"data": {"init_args": data | changes}}))
        model = burn / "Prithvi_EO_V2_300M_BurnScars.pt"
        result = cli(
            "segment", "a.tif", "-m", model, "--config", "own.yaml", "--probabilities", "--overwrite", status=status
        )
        return result.stderr if status else read(rows("segments.parquet")[0]["probabilities_path"])

    write("a.tif", ground(WATER))
    plain, neutral = run(), {"means": [0] * 6, "stds": [1] * 6}
    normalize = partial(step, "albumentations.Normalize", mean=means.tolist(), std=stds.tolist())
    noise = step("albumentations.GaussNoise")
    for changes in [
        {**neutral, "test_transform": [normalize(max_pixel_value=10000)]},
        {"means": None, "stds": None, "train_transform": [noise, normalize(max_pixel_value=1)]},
        {**neutral, "test_transform": [normalize(mean=(means / 255).tolist(), std=(stds / 255).tolist())]},
        {
            "test_transform": [
                step("albumentations.Compose", transforms=[step("albumentations.ToFloat", max_value=10000)])
            ]
        },
    ]:
        np.testing.assert_allclose(run(**changes), plain, atol=1e-4)
    for unknown in step("albumentations.CLAHE"), step("own.Stretch"), normalize(normalization="min_max"):
        assert unknown["class_path"] in run(1, test_transform=[unknown])


@pytest.mark.parametrize(
    ("nodata", "iou", "words"), [(None, 1, "255 is read as water"), (255, None, "classes (255) in 40.0%")]
)
def test_labels_of_0_and_255(nodata, iou, words):
    write("truth.tif", WATER * np.uint8(255), nodata=nodata)
    row = segment_one(write("a.tif", ground(WATER)), "--labels", "truth.tif")
    assert row["iou"] == iou
    assert words in row["warnings"][0]


def test_labels_of_1_and_2_are_not_scored_without_a_word():
    row = segment_one(write("a.tif", ground(WATER)), "--labels", write("truth.tif", (WATER + 1).astype(np.uint8)))
    assert "outside the classes (2)" in row["warnings"][0]
    row = segment_one("a.tif", "--labels", write("truth.tif", np.where(WATER, 1, np.nan)))
    assert "outside the classes (nan) in 60.0%" in row["warnings"][0]

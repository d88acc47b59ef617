"""Bands, scale and nodata: the same ground must give the same map, or a clear stop."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rasterio.transform import from_origin

from tests.helpers import cli, needs_shared
from tests.scenes import FLOOD, LANDSAT, SCENES, SPAIN, counts, read, segment, segment_one, write

SIX = counts()
WATER = (SIX[1] > SIX[4]).astype(np.uint8)
S2 = ["B02", "B03", "B04", "B8A", "B11", "B12"]


def spread(total, places):
    stack = counts(total, seed=9)
    stack[places] = SIX
    return stack


FORMS = {
    "numbers": (SIX[::-1], {"names": S2[::-1]}, []),
    "stac": (SIX[::-1], {"names": ["swir22", "swir16", "nir08", "Red", "GREEN", "blue"]}, []),
    "gdal": (SIX, {"names": [f"{name}, central wavelength 490 nm" for name in S2]}, []),
    "landsat": (spread(7, [1, 2, 3, 4, 5, 6]), {"names": [f"SR_B{n}" for n in range(1, 8)]}, []),
    "picked": (spread(8, [7, 6, 5, 0, 1, 2]), {}, ["--bands", "8,7,6,1,2,3"]),
    "labelled": (spread(7, [6, 5, 4, 3, 2, 1]), {}, ["--bands", "qa,b12,b11,b8a,b4,b3,b2"]),
    "float 0..1": ((SIX / 1e4).astype(np.float32), {}, []),
    "float 0..10000": (SIX.astype(np.float64), {}, []),
    "tags": (SIX * 2 + 2000, {"scales": [5e-5] * 6, "offsets": [-0.1] * 6}, []),
    "offset tag in counts": (SIX + 1000, {"offsets": [-1000] * 6}, []),
    "boa offset": (SIX + 1000, {"tags": {"BOA_ADD_OFFSET": "-1000"}}, []),
    "baseline": (SIX + 1000, {"tags": {"PROCESSING_BASELINE": "05.09"}}, []),
    "old baseline": (SIX, {"tags": {"PROCESSING_BASELINE": "03.01"}}, []),
    "harmonised": (SIX, {"tags": {"PROCESSING_BASELINE": "05.09"}}, []),
    "flags": (SIX * 3 + 3000, {}, ["--scale", 1e-4 / 3, "--offset", -0.1]),
    "offset in counts": (SIX + 1000, {}, ["--offset", -1000]),
}


@needs_shared
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_form_gives_the_same_probabilities(form):
    values, profile, flags = FORMS[form]
    clean = read(segment_one(write("clean.tif", SIX), "--probabilities", model=FLOOD)["probabilities_path"])
    row = segment_one(write("form.tif", values, **profile), "--probabilities", *flags, model=FLOOD)
    np.testing.assert_allclose(read(row["probabilities_path"]), clean, atol=1e-4)
    assert (row["warnings"], "has been applied" in row["scale_from"]) == ([], form == "harmonised")


@pytest.mark.parametrize(
    ("values", "names", "message"),
    [
        (counts(10), None, "10 unnamed bands"),
        (counts(2), None, "2 unnamed bands"),
        (SIX, ["blue", "green", "red", "nir", "qa", "other"], "lack SWIR_1"),
        (counts(11), [f"B{n}" for n in range(1, 12)], "Landsat's or Sentinel-2's"),
        (counts(4), ["B03", "B11"] * 2, "2 of the band GREEN"),
    ],
)
def test_doubt_about_bands_is_a_stop(values, names, message):
    row = segment_one(write("a.tif", values, names), status=3)
    assert message in row["error"]
    assert "--bands" in row["error"]


@needs_shared
def test_doubt_about_scale_is_a_stop_or_a_warning():
    assert "8-bit counts" in segment_one(LANDSAT, model=FLOOD, status=3)["error"]
    write("a.tif", SIX)
    row = segment_one("a.tif", "--scale", 1, "--no-cloud-mask", model=FLOOD)
    assert "standard deviations" in row["warnings"][0]
    assert "--scale" in segment_one(write("percent.tif", SIX // 100 + 1), model=FLOOD, status=3)["error"]


@pytest.mark.parametrize(
    "flags", [["--scale", 10000], ["--offset", 1000], ["--bands", "0,1"], ["--bands", "1,2,3"], ["--overlap", 512]]
)
def test_wrong_flags_are_refused(flags):
    assert flags[0] in cli("segment", LANDSAT, "-m", "mndwi", *flags, status=2).stderr


@pytest.mark.parametrize("way", ["nodata", "nan", "alpha", "mask", "undeclared"])
def test_missing_data_is_never_a_class(way):
    values, hidden = SIX.astype(np.float32 if way == "nan" else np.uint16), np.zeros(SIX.shape[1:], bool)
    hidden[:20, :30] = True
    if way in ("nodata", "nan"):
        values[4, hidden] = 7 if way == "nodata" else np.nan
    elif way == "undeclared":
        values[:, hidden] = 0
    elif way == "alpha":
        values = np.concatenate([values, (~hidden * 65535).astype(np.uint16)[None]])
    write("a.tif", values, nodata=7 if way == "nodata" else None)
    with rasterio.open("a.tif", "r+") as file:
        if way == "alpha":
            file.colorinterp = [*file.colorinterp[:6], rasterio.enums.ColorInterp.alpha]
        if way == "mask":
            file.write_mask(~hidden)
    assert "6 with no data" in cli("segment", "a.tif", "-m", "mndwi", "--tile", 10).stderr
    row = segment_one("a.tif")
    assert (row["mask"] == np.where(hidden, 255, WATER)).all()
    assert row["nodata_pixels"] == 600


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 90), st.integers(1, 90), st.integers(8, 70), st.floats(0, 0.8))
@pytest.mark.slow
def test_the_tiled_index_equals_the_formula(height, width, tile, share):
    values = counts(6, height, width) // 500 + 1  # many ties
    row = segment_one(write("a.tif", values), "--tile", tile, "--overlap", int(tile * share))
    assert (row["mask"] == (values[1] > values[4])).all()


def test_a_sentinel_product_with_one_file_a_band():
    root = Path("S2A_MSIL2A_20240101T100000_N0510_R122_T33UUP_20240101T120000.SAFE")
    fine = counts(1, 40, 60)[0] + 1000
    coarse = np.full((20, 30), 3000, np.uint16)
    for folder, band, values in (10, "B03", fine), (20, "B03", coarse), (20, "SCL", coarse // 750), (20, "B11", coarse):
        path = root / f"GRANULE/L2A/IMG_DATA/R{folder}m/T33UUP_20240101T100000_{band}_{folder}m.jp2"
        place = from_origin(500_000, 5_000_000, folder, folder)
        write(path, values, driver="JP2OpenJPEG", transform=place, reversible=True, quality=100)
    write(root / "GRANULE/L2A/QI_DATA/MSK_DETFOO_B03.jp2", fine, driver="JP2OpenJPEG")
    (root / "MTD_MSIL2A.xml").write_text('<BOA_ADD_OFFSET band_id="0">-1000</BOA_ADD_OFFSET>')
    row = segment_one(root)
    assert (row["mask"] == (fine > 3000)).all()
    assert (row["bands"], row["offset"]) == (["B03", "B11"], [-0.1, -0.1])


@pytest.mark.parametrize(
    ("pattern", "green", "infrared", "scale"),
    [
        ("LC08_L2SP_042034_20200101_20200823_02_T1_{}.TIF", "SR_B3", "SR_B6", 2.75e-5),
        ("LE07_L2SP_042034_20020101_20200823_02_T1_{}.TIF", "SR_B2", "SR_B5", 2.75e-5),
        ("HLS.L30.T10SEH.2018190T185320.v2.0.{}.tif", "B03", "B06", 1e-4),
        ("HLS.S30.T10SEH.2018190T185320.v2.0.{}.tif", "B03", "B11", 1e-4),
        ("{}.tif", "green", "swir16", 1e-4),
    ],
)
def test_other_deliveries(pattern, green, infrared, scale):
    lift = 8000 if scale != 1e-4 else 0
    for band, values in (green, SIX[1]), (infrared, SIX[4]), ("B01", SIX[0]):
        write("in/" + pattern.format(band), values + lift)
    write("in/" + pattern.format("Fmask"), np.full(WATER.shape, 64, np.uint8))
    row = segment_one("in")
    assert (row["mask"] == WATER).all()
    assert row["scale"] == [scale, scale]
    write("in/" + pattern.format(green), SIX[4] + lift)
    assert not segment("in")[row["path"]]["mask"].any()


def test_bad_files_get_error_rows_and_odd_names_work():
    good = Path(write("in/good.tif", counts(6, 300, 300))).read_bytes()
    Path("in/cut.tif").write_bytes(good[: len(good) // 2])
    Path("in/empty.tif").touch()
    Path("in/vrt.tif").write_text('<VRTDataset rasterXSize="1" rasterYSize="1"><VRTRasterBand band="1"/></VRTDataset>')
    Path(os.fsdecode(b"in/caf\xe9 [1]\n.TIF")).write_bytes(good)
    write("in/tile_b1.tif", SIX), write("in/tile_b2.tif", SIX)
    errors = {Path(path).stem: row["error"] for path, row in segment("in", status=3).items() if row["error"]}
    assert set(errors) == {"cut", "empty", "vrt"}
    assert "cut short" in errors["cut"]
    assert len(os.listdir("masks")) == 4


@needs_shared
@pytest.mark.parametrize("path", sorted((SCENES / "forms").glob("*.tif")), ids=lambda path: path.name)
@pytest.mark.slow
def test_the_shared_forms(path):
    if path.name == "cog_nodata_nan.tif":
        assert "is radar" in segment_one(path, "--bands", "1,1", status=3)["error"]
        with rasterio.open(path := shutil.copyfile(path, "renamed.tif"), "r+", IGNORE_COG_LAYOUT_BREAK="YES") as scene:
            scene.descriptions = [""]
    assert "--bands" in segment_one(path, status=3)["error"]
    with rasterio.open(path) as scene:
        last = min(scene.count, 2)
        row = segment_one(
            path, "--bands", f"1,{last}", "--no-cloud-mask", "--preview", "--polygons", "polygons.parquet"
        )
        values = scene.read([1, last], masked=True).astype(float)
        hidden = (np.ma.getmaskarray(values) | np.isnan(values.data)).any(axis=0) | ~values.data.any(axis=0)
        green, other = (values.data[n] * scene.scales[i] + scene.offsets[i] for n, i in enumerate([0, last - 1]))
        assert (row["mask"] == np.where(hidden, 255, green > other)).all()
        with rasterio.open(row["mask_path"]) as mask:
            assert (mask.crs, mask.transform, mask.shape) == (scene.crs, scene.transform, scene.shape)
            assert [(p.row, p.col, p.x, p.y) for p in mask.gcps[0]] == [(p.row, p.col, p.x, p.y) for p in scene.gcps[0]]
            assert mask.gcps[1] == scene.gcps[1]
        assert (row["geometry"] is None) == (not scene.crs and not scene.gcps[1])


@needs_shared
def test_the_indices_on_real_scenes():
    assert (segment_one(SPAIN)["mask"] == 1).mean() == pytest.approx(0.4272, abs=3e-4)
    assert (segment_one(SPAIN, model="ndwi")["mask"] == 1).mean() == pytest.approx(0.2123, abs=3e-4)
    assert segment_one(LANDSAT)["mask"].mean() == pytest.approx(0.188, abs=1e-3)

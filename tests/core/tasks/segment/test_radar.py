"""`-m sar`, on speckled scenes whose water is known, and on a labelled flood."""

import numpy as np
import pytest
from rasterio.control import GroundControlPoint

from tests.helpers import needs_shared
from tests.scenes import SCENES, read, segment, segment_one, write

RADAR, LABEL = (SCENES / f"sen1floods11/Spain_7370579_{name}Hand.tif" for name in ("S1", "Label"))
LAKE = np.hypot(*(np.indices((160, 200)) - 80)) < 50
BANDS = ["VV", "VH"]


def power(is_dark, dark=(-21, -27), bright=(-9, -16)):
    decibels = np.array([np.where(is_dark, *levels) for levels in zip(dark, bright, strict=True)])
    return (10 ** (decibels / 10) * np.random.default_rng(0).gamma(4.4, 1 / 4.4, decibels.shape)).astype(np.float32)


def sar(*arguments, **options):
    return segment_one(*arguments, model="sar", **options)


def test_power_and_decibels_files_and_stacks_and_any_tile_give_one_map():
    write("stack.tif", 10 * np.log10(power(LAKE))[::-1], ["Gamma0_VH_db", "Gamma0_VV_db"])
    for name, band in zip(BANDS, power(LAKE), strict=True):
        write(f"rtc/iw-{name.lower()}.rtc.tiff", band)
    stack, files = sar("stack.tif"), sar("rtc", "--tile", 48, "--preview")
    assert [row["scale_from"] for row in (stack, files)] == ["decibels", "linear power"]
    assert (stack["mask"] == files["mask"]).all()
    assert ((stack["mask"] != LAKE).mean() < 0.01, -21 < stack["threshold"] < -16, stack["warnings"]) == (
        True,
        True,
        [],
    )
    assert sar("stack.tif", "--threshold", -30)["classes"][1]["pixels"] == 0


@pytest.mark.parametrize(
    ("ground", "share"), [({"dark": (-13, -21), "bright": (-6, -12)}, 0), ({"bright": (-25, -31)}, 1)]
)
def test_two_kinds_of_land_or_of_water_get_the_fixed_level(ground, share):
    row = sar(write("a.tif", power(LAKE, **ground), BANDS))
    assert (row["mask"].mean(), row["threshold"]) == (pytest.approx(share, abs=0.001), -22)
    assert "fixed -22 dB" in row["warnings"][0]


@pytest.mark.parametrize(
    ("stem", "layer", "clear", "shadow"),
    [
        ("S1A_IW_20240131T161200_DVP_RTC30_G_gpuned_AB12", "ls_map", 1, 17),
        ("OPERA_L2_RTC-S1_T069-147170-IW1_20240131T161200Z_20240201T140222Z_S1A_30_v1.0", "mask", 0, 1),
    ],
)
def test_a_products_shadow_is_not_water(stem, layer, clear, shadow):
    is_shadow = np.indices(LAKE.shape)[1] > 170
    for name, band in zip(
        [*BANDS, "dem" if clear else "incidence_angle"], [*power(LAKE | is_shadow), LAKE * 1.0], strict=True
    ):
        write(f"in/{stem}_{name}.tif", band)
    write(f"in/{stem}_{layer}.tif", np.where(is_shadow, shadow, clear).astype(np.uint8))
    row = sar("in")
    assert ((row["mask"] == 255) == is_shadow).all()
    assert ((row["mask"] == 1) != LAKE).mean() < 0.01
    assert str(row["acquired"]) == "2024-01-31 16:12:00+00:00"


def test_raw_products_and_amplitude_are_refused():
    counts = (400 * np.sqrt(power(LAKE))).astype(np.uint16)
    points = [
        GroundControlPoint(row, column, 15 + column / 1e4, 45 - row / 1e4) for row in (0, 99) for column in (0, 99)
    ]
    write("in/s1a-iw-grd-vv-20240131t161200-20240131t161225-052345-0653ab-001.tiff", counts[0])
    write("in/calibrated.tif", power(LAKE), BANDS, gcps=points, crs="EPSG:4326", transform=None)
    write("in/counts.tif", counts, BANDS), write("in/amplitude.tif", np.sqrt(power(LAKE)), BANDS)
    errors = [row["error"] for _, row in sorted(segment("in", model="sar", status=3).items())]
    assert ["amplitude" in errors[0], *("search.asf.alaska.edu" in error for error in errors[1:])] == [True] * 4


@needs_shared
def test_the_flood_in_spain_and_its_dry_land():
    assert sar(RADAR, "--labels", LABEL)["iou"] >= 0.60
    dry = sar(write("dry.tif", np.where(read(LABEL) == 0, read(RADAR), np.nan), BANDS))
    assert (dry["mask"] == 1).sum() / (dry["mask"] < 2).sum() < 0.02

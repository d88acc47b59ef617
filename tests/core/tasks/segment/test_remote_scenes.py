"""Remote COGs and STAC items give the masks of the same files on disk."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.warp import transform_bounds

from tests.helpers import cli, rows
from tests.kv import write_ids
from tests.scenes import SIX, UTM, counts, read, segment, segment_one, write
from tests.servers import serving

WORDS = ["blue", "green", "red", "nir08", "swir16", "swir22"]


def stac_item(name, values, root="", offset=-0.1, **properties):
    """Its files have names that say nothing."""
    scaling = [{"scale": 0.0001, "offset": offset, "nodata": 0}]
    assets = {
        word: {"href": root + write(f"data/{name}-{number}.tif", band), "raster:bands": scaling, "roles": ["data"]}
        for number, (word, band) in enumerate(zip(WORDS, values, strict=True))
    }
    quality = np.full((20, 25), 4, np.uint8)
    quality[:5] = 9
    coarse = UTM["transform"] @ rasterio.Affine.scale(2)
    assets["scl"] = {"href": root + write(f"data/{name}-q.tif", quality, transform=coarse)}
    assets["visual"] = {"href": "data/absent.tif", "roles": ["visual"]}
    return {"type": "Feature", "id": name, "properties": properties, "assets": dict(reversed(assets.items()))}


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_remote_cog_is_read_by_windows(web, is_plain):
    web.is_plain = is_plain
    write("scene.tif", counts(6, 2048, 2048), SIX, tiled=True, blockxsize=128, blockysize=128)
    box = transform_bounds(UTM["crs"], "EPSG:4326", 505_200, 4_992_000, 507_200, 4_994_000)
    flags = "--aoi", ",".join(map(str, box)), "--tile", 128
    local, found = segment_one("scene.tif", *flags), segment_one(f"{web.url}/scene.tif?token=hush", *flags)
    assert (found["mask"] == local["mask"]).all()
    assert (found["classes"], found["sha256"], "hush" in str(rows("segments.parquet"))) == (
        local["classes"],
        None,
        False,
    )
    assert is_plain or web.sent < 0.1 * os.path.getsize("scene.tif")


@pytest.mark.slow
def test_band_files_masks_and_tables_in_an_object_store(s3, tmp_path_factory, monkeypatch):
    for name, band in zip(SIX, counts() + 1000, strict=True):
        write(f"S2A_x/T33UUP_{name}.tif", band)
    Path("S2A_x/MTD_MSIL2A.xml").write_text("<BOA_ADD_OFFSET band_id='0'>-1000</BOA_ADD_OFFSET>")
    local = segment_one("S2A_x")
    s3.put("S2A_x")
    command = "segment", f"{s3.url}/S2A_x", "-m", "mndwi", "-o", f"{s3.url}/out/", "--masks", f"{s3.url}/masks"
    cli(*command)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    s3.log.clear()
    assert ("1 already done" in cli(*command).stderr, s3.downloaded("S2A_x")) == (True, 0)
    cli(*command, "--preview", "--polygons", "found.geojson")
    (row,) = s3.rows("out")
    assert [f"{s3.url}/{key}" for key in s3.keys("masks")] == [row["mask_path"], row["preview_path"]]
    Path("mask.tif").write_bytes(s3.read(s3.keys("masks")[0]))
    assert ((read("mask.tif") == local["mask"]).all(), row["offset"]) == (True, local["offset"])
    assert local["offset"] == pytest.approx([-0.1, -0.1])
    assert json.loads(Path("found.geojson").read_text())["features"]


@pytest.mark.parametrize("where", ["disk", "web", "s3"])
@pytest.mark.slow
def test_a_stac_collection_gives_bands_scale_offset_and_clouds(where, web, s3):
    values = counts() + 1000
    applied = {"earthsearch:boa_offset_applied": True}
    features = [stac_item("stated", values), stac_item("applied", values, **applied), stac_item("low", counts())]
    Path("page2.json").write_text(json.dumps({"type": "FeatureCollection", "features": [*features[1:], {"id": "bad"}]}))
    links = [{"rel": "next", "href": "page2.json"}]
    Path("items.json").write_text(json.dumps({"type": "FeatureCollection", "features": features[:1], "links": links}))
    s3.put("data", "items.json", "page2.json")
    source = {"disk": "", "web": f"{web.url}/", "s3": f"{s3.url}/"}[where] + "items.json"
    found = {path.partition("#")[2]: row for path, row in segment(source, "--threshold", 0.1, status=3).items()}
    green, swir = values[[1, 4]] / 10000 - 0.1
    index = ((green - swir) / (green + swir))[10:]
    assert (found["stated"]["mask"][10:] == (index > 0.1))[abs(index - 0.1) > 1e-4].all()
    assert (found["stated"]["cloud_pixels"], found["stated"]["scale_from"]) == (500, "the STAC item")
    assert [found[name]["offset"][0] for name in ("stated", "applied", "low")] == pytest.approx([-0.1, 0, 0])
    assert ("been applied" in found["low"]["scale_from"], "not well formed" in found["bad"]["error"]) == (True, True)
    features[0] = stac_item("stated", values, offset=-0.05) if where == "disk" else features[0]
    Path("items.json").write_text(json.dumps({"type": "FeatureCollection", "features": features[:1]}))
    assert segment(source, "--threshold", 0.1, status=(0, 3))[f"{source}#stated"]["offset"][0] == pytest.approx(
        -0.05 if where == "disk" else -0.1
    )


def test_assets_on_other_hosts_fall_under_the_guard(web):
    with serving() as other:
        Path("item.json").write_text(json.dumps(stac_item("one", counts() + 1000, root=f"{other.url}/")))
        for source in "item.json", f"{web.url}/item.json":
            assert "--allow-private-urls" in segment_one(source, status=3)["error"]
        assert other.connections == 0
        assert segment_one(f"{web.url}/item.json", "--allow-private-urls")["cloud_pixels"] == 500


@pytest.mark.slow
def test_calibration_and_profile_in_an_object_store(s3, tiny_model):
    write_ids("ids.jsonl", [20] * 5)
    s3.put("ids.jsonl")
    command = "calibrate-kv", f"{s3.url}/ids.jsonl", "-m", tiny_model("llama"), "-o", f"{s3.url}/kv/"
    assert "local folder" in cli(*command, "--export", "vllm", status=2).stderr
    cli(*command)
    assert "already finished" in cli(*command).stderr
    assert "--format was" in cli(*command, "--format", "int8", status=2).stderr
    cli("calibrate-kv", "ids.jsonl", "-m", tiny_model("llama"), "-o", "local")
    assert (s3.rows("kv/scales"), s3.keys("kv")) == (
        rows("local/scales.parquet"),
        [f"kv/{n}" for n in sorted(os.listdir("local"))],
    )
    flags = "--kv-cache", f"{s3.url}/kv", "--context", 64, "--concurrency", 2, "-o", f"{s3.url}/profile.parquet"
    for _ in range(2):
        cli("profile", "--estimate", "-m", tiny_model("llama"), *flags)
    assert [row["batch_size"] for row in s3.rows("profile")] == [1, 2]


def test_one_id_in_two_collections_and_a_scale_for_only_some_bands():
    features = [stac_item("same", counts() + 1000) | {"collection": name} for name in "xy"]
    del features[1]["assets"]["green"]["raster:bands"]
    Path("items.json").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    found = segment("items.json", status=3)
    assert (found["items.json#x/same"]["error"], "only some" in found["items.json#y/same"]["error"]) == (None, True)
    write("tagged.tif", counts(2), ["B03", "B11"], scales=(1, 1e-4))
    assert "only some" in segment_one("tagged.tif", status=3)["error"]


def test_a_damaged_stac_item_among_good_ones_is_named_with_its_cause():
    text = json.dumps(stac_item("one", counts() + 1000))
    files = {"good": text, "comma": text[:-1] + ",}", "type": text.replace("Feature", "feature"), "stray": "{}"}
    for name, own in files.items():
        Path(f"{name}.json").write_text(own)
    said = " ".join(cli("segment", "*.json", "-m", "mndwi").stderr.split())
    assert "comma.json is not a STAC Item or ItemCollection: it is not valid JSON" in said
    assert 'type.json is not a STAC Item or ItemCollection: it needs a "type"' in said
    assert ("stray.json" in said, len(rows("segments.parquet"))) == (False, 1)

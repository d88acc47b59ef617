"""Prithvi's encoder over scenes."""

import json
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import torch
from rasterio.warp import transform_bounds

from mmtool import core
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.models.prithvi.encoder import position_table
from mmtool.models.prithvi.family import Prithvi
from mmtool.models.prithvi.trained import read_weights
from tests.helpers import cli, needs_shared, rows
from tests.scenes import FLOOD, SPAIN

pytestmark = needs_shared


@torch.inference_mode()
def expected_of(top, left, side):
    """Through the segmentation network's own encoder, which is checked against its authors' outputs."""
    family = Prithvi(checkpoint := ModelChoice(FLOOD).find())
    family.network.load_state_dict(read_weights(checkpoint), assign=True, strict=False)
    with rasterio.open(SPAIN) as scene:
        values = scene.read([2, 3, 4, 9, 12, 13], window=((top, top + side), (left, left + side))) / 10000
    pixels, encoder = family.process_raster(core.Raster(values[:, None])).pixels[None], family.network.encoder
    mean = encoder(pixels, None, None, [len(encoder.blocks) - 1])[0].mean((0, 2, 3))
    return (mean / mean.norm()).numpy()


def test_a_scene_gives_a_geoparquet_row_for_each_tile():
    assert "Embedded 1 scene" in cli("embed", SPAIN, "-m", FLOOD, "--tile", 256, "--precision", "float32").stderr
    tiles = geopandas.read_parquet("embeddings.parquet").sort_values(["top", "left"])
    assert list(zip(tiles.top, tiles.left, strict=True)) == [(0, 0), (0, 256), (256, 0), (256, 256)]
    np.testing.assert_allclose(tiles.embedding.iloc[1], expected_of(0, 256, 256), atol=1e-5)
    with rasterio.open(SPAIN) as scene:
        west, south, east, north = transform_bounds(scene.crs, 4326, *scene.bounds)
    assert tiles.geometry.iloc[1].bounds == pytest.approx(((west + east) / 2, (south + north) / 2, east, north))
    assert "Nothing to do" in cli("embed", SPAIN).stderr
    assert "holds tiles" in cli("dedupe", "embeddings.parquet", status=2).stderr
    assert core.show("embeddings.parquet")["counts"]["rows"] == 4


def test_a_pretrained_encoder_is_read_from_its_own_config():
    tuned = Prithvi(checkpoint := ModelChoice(FLOOD).find())
    sizes = vars(tuned.network.encoder.sizes) | {"patch_size": [1, 16, 16], "bands": [f"B0{n}" for n in range(2, 8)]}
    statistics = {"mean": [10000 * mean for mean in tuned.means], "std": [10000 * std for std in tuned.stds]}
    Path("model").mkdir()
    config = {"architecture": "prithvi_eo_v2_300_tl", "pretrained_cfg": sizes | statistics | {"num_frames": 4}}
    Path("model/config.json").write_text(json.dumps(config))
    state, side = read_weights(checkpoint), tuned.network.encoder.side
    table = position_table(4, side, side, sizes["embed_dim"]).flatten(0, 2)
    state["encoder.pos_embed"] = torch.cat([state["encoder.pos_embed"][:, :1], table[None]], dim=1)
    torch.save(state, "model/Prithvi.pt")
    core.embed(SPAIN, model="./model", precision="float32")
    first = min(rows("embeddings.parquet"), key=lambda row: (row["top"], row["left"]))
    np.testing.assert_allclose(first["embedding"], expected_of(0, 0, 224), atol=1e-4)


def test_a_scene_that_the_model_cannot_read_is_an_error_row_and_image_flags_are_refused():
    with rasterio.open(SPAIN) as scene, rasterio.open("two.tif", "w", **scene.profile | {"count": 2}) as file:
        file.write(scene.read([1, 2]))
    cli("embed", "two.tif", "-m", FLOOD, status=3)
    assert "band" in rows("embeddings.parquet")[0]["error"]
    assert "is for images" in cli("embed", "two.tif", "--score", "txt", status=2).stderr

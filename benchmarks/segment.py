"""Full-size Prithvi beside TerraTorch, and the memory that a large scene takes."""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import shapely
from harness import (
    AVX2_CAP,
    MMTOOL,
    SHARED,
    command_of,
    contender,
    has_bfloat16,
    measure,
    print_header,
    print_machine,
    print_row,
)
from peers import python_of
from prithvi_model import CHIPS, full_size_model
from rasterio.windows import Window
from turns import in_turns

from mmtool.core import segment

TILES = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["tile", "chips", "memory", "area"])
parser.add_argument("--batches", type=int, nargs="+", default=[1], help="batch sizes to try for TerraTorch")
parser.add_argument("--avx2", action="store_true", help="cap all contenders to AVX2")
arguments = parser.parse_args()
os.environ |= AVX2_CAP if arguments.avx2 else {}


def read(path):
    with rasterio.open(path) as file:
        return file.read(1)


def tile(_):
    job = {"model": full_size_model(), "tiles": TILES}
    entries = {
        f"mmtool, {precision}": (command_of("segment_mmtool.py", **job, precision=precision), turn)
        for precision, turn in [("auto", 4), ("int8", 2)]
    }
    for precision in ["float32", "bfloat16"][: 1 + has_bfloat16()]:
        for batch in arguments.batches:
            own = command_of("segment_terratorch.py", python_of("terratorch"), **job, precision=precision, batch=batch)
            entries[f"TerraTorch, {precision}, batch {batch}"] = own, 5
    runs = in_turns(entries)
    own = {name: run for name, run in runs.items() if name.startswith("mmtool")}
    leads = (f"Lead of {name}" for name in own)
    print_header("A tile", "Contender", "Precision", "KL of int8", "s/tile", *leads, "Peak GB")
    for name, run in runs.items():
        chosen = (run.result.get(key, "") for key in ("precision", "int8_kl"))
        leads = (f"{run.seconds / one.seconds:.2f}x" for one in own.values())
        print_row(name, *chosen, f"{run.seconds / TILES:.2f}", *leads, run.gigabytes)


def chips(folder):
    model = full_size_model()
    job = {"model": model, "chips": CHIPS, "masks": folder, "precision": "float32"}
    peer = contender("segment_terratorch.py", python_of("terratorch"), **job)
    expected = np.stack([read(folder / f"{number}.tif") for number in range(len(CHIPS))])
    print_header("Three chips, the whole command", "Contender", "Seconds", "Lead", "Same pixels", "Peak GB")
    print_row("TerraTorch, float32", f"{peer.seconds:.1f}", "", "", peer.gigabytes)
    for precision in ("float32", "int8"):
        run = measure(MMTOOL, "segment", *CHIPS, "-m", model, "--precision", precision, "-qo", "-", "--masks", folder)
        masks = np.stack([read(json.loads(line)["mask_path"]) for line in run.stdout.splitlines()])
        same, lead = (masks == expected)[masks != 255].mean(), peer.seconds / run.seconds
        print_row(f"mmtool, {precision}", f"{run.seconds:.1f}", f"{lead:.2f}x", f"{same:.3%}", run.gigabytes)


def write_scene(path, side):
    """The Spain chip repeated, as 13 bands in compressed strips: the layout that is hardest to read by windows."""
    with rasterio.open(CHIPS[1]) as chip:
        values, profile = chip.read(), chip.profile
    strip = np.tile(values, (1, 1, -(-side // 512)))[:, :, :side]
    layout = {"tiled": False, "blockysize": 1, "compress": "deflate", "zlevel": 1, "interleave": "pixel"}
    with (
        rasterio.Env(GDAL_CACHEMAX=1 << 26),
        rasterio.open(path, "w", **profile | layout | {"width": side, "height": side}) as scene,
    ):
        for top in range(0, side, 512):
            scene.write(strip[:, : side - top], window=Window(0, top, side, min(512, side - top)))


def write_surroundings(folder, side):
    """A cloud layer at half the resolution, a baseline on another grid, 100 zones, and areas of 99% and of 1%."""
    with rasterio.open(folder / "scene.tif") as scene:
        crs, transform, (west, south, east, north) = scene.crs, scene.transform, scene.bounds
    patches = np.random.default_rng(0).random((side // 100 + 1,) * 2)
    for name, step, values in ("scene_SCL", 2, np.where(patches < 0.1, 9, 4)), ("usual", 3, patches > 0.7):
        grown = np.kron(values.astype(np.uint8), np.ones((100 // step + 1,) * 2, np.uint8))[
            : -(-side // step), : -(-side // step)
        ]
        place = {"crs": crs, "transform": transform @ rasterio.Affine.scale(step), "compress": "deflate", "tiled": True}
        with rasterio.open(folder / f"{name}.tif", "w", "GTiff", *grown.shape, 1, dtype="uint8", **place) as file:
            file.write(grown, 1)
    whole = shapely.box(west, south, east, north)
    seeds = shapely.MultiPoint(np.random.default_rng(0).uniform((west, south), (east, north), (100, 2)))
    layers = {
        "zones": [cell & whole for cell in shapely.voronoi_polygons(seeds, extend_to=whole).geoms],
        "most": [shapely.affinity.scale(whole, 0.995, 0.995)],
        "little": [shapely.affinity.scale(whole, 0.1, 0.1)],
    }
    for name, shapes in layers.items():
        geopandas.GeoDataFrame(geometry=shapes, crs=crs).to_crs(3857).to_file(folder / f"{name}.gpkg")


def memory(folder):
    print_header("Scene size", "Model", "Options", "Side", "Seconds", "Peak GB")
    models = {"mndwi": "mndwi", "Tiny Prithvi": SHARED / "checkpoints/prithvi/a-flood-upernet"}
    for side in (1024, 10980):
        write_scene(folder / "scene.tif", side), write_surroundings(folder, side)
        every = ["--aoi", folder / "most.gpkg", "--baseline", folder / "usual.tif", "--zones", folder / "zones.gpkg"]
        every += ["--threshold", "otsu", "--min-area", 1000, "--probabilities", "--report", folder / "report.html"]
        options = {
            "none": ["--no-cloud-mask"],
            "all, polygons as GeoParquet": [*every, "--polygons", folder / "polygons.parquet"],
            "all, polygons as GeoPackage": [*every, "--polygons", folder / "polygons.gpkg"],
        }
        for (name, model), (title, flags) in itertools.product(models.items(), options.items()):
            output = "-qo", folder / "out.parquet", "--masks", folder / "m", "--overwrite"
            run = measure(MMTOOL, "segment", folder / "scene.tif", "-m", model, *flags, *output)
            print_row(name, title, side, f"{run.seconds:.1f}", run.gigabytes)


def area(folder):
    """The full-size model would take an hour over all of the scene, so its share is counted in tiles."""
    write_scene(folder / "scene.tif", 10980), write_surroundings(folder, 10980)
    print_header("An area of 1%", "Model", "Area", "Tiles", "Seconds")
    tiny = SHARED / "checkpoints/prithvi/a-flood-upernet"
    for name, model, aoi in [
        ("Tiny", tiny, None),
        ("Tiny", tiny, "little"),
        ("Full size", full_size_model(), "little"),
    ]:
        options = {"model": model, "masks": folder / "m", "cloud_mask": False, "aoi": aoi and folder / f"{aoi}.gpkg"}
        summary = segment(folder / "scene.tif", None, **options)
        print_row(name, "1%" if aoi else "all", summary.counts["tiles"], f"{summary.seconds:.1f}")


print_machine()
for part in arguments.parts:
    with tempfile.TemporaryDirectory() as scratch:
        {"tile": tile, "chips": chips, "memory": memory, "area": area}[part](Path(scratch))

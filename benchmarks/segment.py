"""Full-size Prithvi beside TerraTorch, and the memory that a large scene takes."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import rasterio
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

TILES = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["tile", "chips", "memory"])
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
        for precision, turn in (("int8", 2), ("float32", 4))
    }
    for precision in ["float32", "bfloat16"][: 1 + has_bfloat16()]:
        for batch in arguments.batches:
            own = command_of("segment_terratorch.py", python_of("terratorch"), **job, precision=precision, batch=batch)
            entries[f"TerraTorch, {precision}, batch {batch}"] = own, 5
    runs = in_turns(entries)
    print_header("A tile", "Contender", "s/tile", "Lead of mmtool, int8", "Peak GB")
    for name, run in runs.items():
        print_row(
            name, f"{run.seconds / TILES:.2f}", f"{run.seconds / runs['mmtool, int8'].seconds:.2f}x", run.gigabytes
        )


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


def memory(folder):
    print_header("Scene size", "Model", "Side", "Seconds", "Peak GB")
    for side in (1024, 10980):
        write_scene(folder / f"{side}.tif", side)
    tiny = SHARED / "checkpoints/prithvi/a-flood-upernet"
    for name, flags in {
        "mndwi": ["mndwi"],
        "Tiny Prithvi, all outputs": [tiny, "--probabilities", "--preview"],
    }.items():
        for side in (1024, 10980):
            run = measure(MMTOOL, "segment", folder / f"{side}.tif", "-m", *flags, "-qo", "-", "--masks", folder / "m")
            print_row(name, side, f"{run.seconds:.1f}", run.gigabytes)


print_machine()
for part in arguments.parts:
    with tempfile.TemporaryDirectory() as scratch:
        {"tile": tile, "chips": chips, "memory": memory}[part](Path(scratch))

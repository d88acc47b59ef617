"""Full-size Prithvi beside TerraTorch, and the memory that a large scene takes."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from harness import MMTOOL, SHARED, contender, measure, print_header, print_machine, print_row
from peers import python_of
from prithvi_model import CHIPS, full_size_model
from rasterio.windows import Window


def read(path):
    with rasterio.open(path) as file:
        return file.read(1)


def speed(folder):
    model = full_size_model()
    peer = contender("segment_terratorch.py", python_of("terratorch"), model=model, chips=CHIPS, masks=folder)
    print_header("Segmentation", "Contender", "s/tile", "Lead", "Three chips, s", "Lead", "Same pixels", "Peak GB")
    print_row("TerraTorch", f"{peer.result['tile']:.2f}", "", f"{peer.seconds:.1f}", "", "", peer.gigabytes)
    for precision in ("float32", "int8"):
        tile = contender("segment_mmtool.py", model=model, precision=precision).result["tile"]
        whole = measure(MMTOOL, "segment", *CHIPS, "-m", model, "--precision", precision, "-qo", "-", "--masks", folder)
        masks = np.stack([read(json.loads(line)["mask_path"]) for line in whole.stdout.splitlines()])
        same = (masks == np.stack([read(folder / f"{number}.tif") for number in range(len(CHIPS))]))[
            masks != 255
        ].mean()
        leads = (f"{ratio:.2f}x" for ratio in (peer.result["tile"] / tile, peer.seconds / whole.seconds))
        cells = (f"{tile:.2f}", next(leads), f"{whole.seconds:.1f}", next(leads), f"{same:.3%}", whole.gigabytes)
        print_row(f"mmtool, {precision}", *cells)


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
for part in sys.argv[1:] or ["speed", "memory"]:
    with tempfile.TemporaryDirectory() as scratch:
        {"speed": speed, "memory": memory}[part](Path(scratch))

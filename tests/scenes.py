"""Writing scenes for tests, and reading what `segment` made of them."""

from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from scipy import ndimage

from tests.helpers import ROOT, SHARED, cli, rows

PRITHVI = SHARED / "checkpoints/prithvi"
FLOOD = PRITHVI / "a-flood-upernet"
SCENES = SHARED / "data/scenes"
SPAIN = SCENES / "sen1floods11/Spain_7370579_S2Hand.tif"
LANDSAT = ROOT / "samples/scenes/L7_ETMs.tif"
UTM = {"crs": "EPSG:32633", "transform": from_origin(500_000, 5_000_000, 10, 10)}


def counts(bands=6, height=40, width=50, seed=0):
    """Plausible reflectance x 10000, with no pixel as bright as thin cloud."""
    return np.random.default_rng(seed).integers(300, 2000, (bands, height, width), dtype=np.uint16)


def write(path, values, names=None, tags=None, scales=None, offsets=None, **profile):
    values = values[None] if values.ndim == 2 else values
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    size = {"count": len(values), "height": values.shape[1], "width": values.shape[2], "dtype": values.dtype}
    with rasterio.open(path, "w", **{"driver": "GTiff", **size, **UTM, **profile}) as file:
        file.write(values)
        file.update_tags(**tags or {})
        for attribute, value in {"descriptions": names, "scales": scales, "offsets": offsets}.items():
            if value:
                setattr(file, attribute, value)
    return path


def read(path):
    with rasterio.open(path) as file:
        return file.read().squeeze(0) if file.count == 1 else file.read()


def segment(*arguments, model="mndwi", status=0):
    """The rows by path, each with its `mask`."""
    cli("segment", "-m", model, *arguments, status=status)
    table = rows("segments.parquet")
    assert len({row["path"] for row in table}) == len(table)
    return {row["path"]: row | {"mask": row["mask_path"] and read(row["mask_path"])} for row in table}


def segment_one(*arguments, **options):
    Path("segments.parquet").unlink(missing_ok=True)  # --overwrite would keep it if the scene fails
    (row,) = segment(*arguments, **options).values()
    return row


BANDS = ["B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12"]
_WATER = [1300, 1000, 900, 600, 500, 450, 420, 350, 300, 120, 10, 150, 80]
_PLANTS = [1300, 1000, 950, 700, 1100, 2200, 2700, 2600, 3000, 800, 12, 1700, 800]
SIX = ["B02", "B03", "B04", "B8A", "B11", "B12"]


def ground(water, names=SIX):
    """Sentinel-2 counts of these bands: water where `water` is true, and plants elsewhere."""
    places = [BANDS.index(name) for name in names]
    return np.array([np.where(water, _WATER[n], _PLANTS[n]) for n in places], np.uint16)


def lakes(height=60, width=80, seed=0, share=0.4):
    """Patches of many sizes."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(height, width)), 1.5)
    return field > np.quantile(field, 1 - share)


def at(metres):
    """The corner of `UTM`, with pixels of this size."""
    return {"transform": from_origin(500_000, 5_000_000, metres, metres)}

"""Opening rasters safely, and GDAL's settings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rasterio
from rasterio.errors import NotGeoreferencedWarning

from mmtool.core.errors import ItemError, describe
from mmtool.core.storage import fs

CACHE_BYTES = 96 << 20
"""GDAL's own default is 5% of the machine's memory."""

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@contextmanager
def gdal_settings() -> Iterator[None]:
    # Listing a folder of a million files for each one's side files would take longer than reading it.
    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
        yield


def open_raster(path: str) -> Any:
    """The driver is named, so that a VRT under a TIFF's name cannot read other files or the network."""
    try:
        start = fs.read_bytes(path, 12)
        driver = "GTiff" if start[:2] in (b"II", b"MM") else "JP2OpenJPEG"
        if driver != "GTiff" and start[4:8] != b"jP  ":
            raise ItemError("not a GeoTIFF or JPEG 2000 file" if start else "the file is empty")
        with fs.utf8_local_path(path) as name:
            return rasterio.open(name, driver=driver)
    except OSError as error:
        action = "read the file" if error.errno else "open the raster, which may be damaged or cut short"
        raise ItemError(f"cannot {action}: {gdal_reason(error)}") from error


def gdal_reason(error: BaseException) -> str:
    """rasterio puts GDAL's own words at the end of the chain of causes."""
    while error.__cause__:
        error = error.__cause__
    return describe(error)

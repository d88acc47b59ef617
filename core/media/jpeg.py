"""Telling a JPEG that lacks only its end marker from one that lacks pixels."""

import rasterio
from rasterio.errors import RasterioError

from mmtool.core.media.jpeg_segments import END_OF_IMAGE, FRAMES, PROGRESSIVE_FRAME, START_OF_SCAN, segments
from mmtool.core.rasters.gdal import gdal_settings


def completed(data: bytes) -> bytes | None:
    """With the end marker, if all else is there.

    Given the marker, libjpeg fills in what is missing and only warns. Pillow drops the warning; GDAL can raise it.
    """
    whole = data.removesuffix(b"\xff") + END_OF_IMAGE
    try:
        with (
            gdal_settings(GDAL_ERROR_ON_LIBJPEG_WARNING="TRUE"),
            rasterio.MemoryFile(whole) as file,
            file.open(driver="JPEG") as image,
        ):
            for top in range(0, image.height, 256):
                image.read(window=((top, min(top + 256, image.height)), (0, image.width)))
        return whole if _has_every_scan(whole) else None
    except (RasterioError, IndexError):
        return None


def _has_every_scan(data: bytes) -> bool:
    """A file that is cut between two scans gives no warning. Each coefficient of each channel needs its last bit."""
    missing: set[tuple[int, int]] = set()
    is_progressive = False
    for kind, _, body in segments(data):
        if kind in FRAMES:
            is_progressive = kind == PROGRESSIVE_FRAME
            missing = {(channel, coefficient) for channel in body[6::3] for coefficient in range(64)}
        elif kind == START_OF_SCAN and not (is_progressive and body[-1] & 0x0F):
            coefficients = range(body[-3], body[-2] + 1) if is_progressive else range(64)
            missing -= {(channel, coefficient) for channel in body[1:-3:2] for coefficient in coefficients}
    return not missing

"""TIFFs of more than 8 bits, through GDAL. Pillow opens few of them, and of some it shows only the first band."""

from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import Image
from rasterio.enums import ColorInterp, Resampling

from mmtool.core.errors import ItemError
from mmtool.core.media.colour import stretched
from mmtool.core.rasters.gdal import gdal_reason, gdal_settings

_MAX_SIDE = 4096
_MAX_BLOCK_BYTES = 2 << 30
_COLOURS = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


def read_deep_tiff(
    file: BinaryIO, directory: int, check_size: Callable[[int, int], None]
) -> tuple[Image.Image, int, int]:
    """An 8-bit image, which is reduced if it is large, and the original's width and height."""
    file.seek(0)
    try:
        with (
            gdal_settings(),
            rasterio.MemoryFile(file.read()) as memory,
            rasterio.open(f"GTIFF_DIR:{directory + 1}:{memory.name}", driver="GTiff") as tiff,
        ):
            check_size(tiff.width, tiff.height)
            if tiff.dtypes[0].startswith("complex"):
                raise ItemError("the TIFF holds complex numbers")
            if np.prod(tiff.block_shapes[0]) * tiff.count * np.dtype(tiff.dtypes[0]).itemsize > _MAX_BLOCK_BYTES:
                raise ItemError(
                    "the TIFF is stored in blocks of over 2 GiB; convert it with gdal_translate -co TILED=YES"
                )
            return _image_of(tiff), tiff.width, tiff.height
    except OSError as error:
        raise ItemError(f"cannot decode the image: {gdal_reason(error)}") from error


def _image_of(tiff: Any) -> Image.Image:
    roles = list(tiff.colorinterp)
    bands = [index for index, role in enumerate(roles, 1) if role != ColorInterp.alpha]
    if all(colour in roles for colour in _COLOURS):
        bands = [roles.index(colour) + 1 for colour in _COLOURS]
    elif len(bands) > 4:
        raise ItemError(
            f"the TIFF has {tiff.count} bands and names none as red, green and blue; choose three with GDAL"
        )
    factor = -(-max(tiff.shape) // _MAX_SIDE)
    size = {"out_shape": tuple(-(-side // factor) for side in tiff.shape), "resampling": Resampling.average}

    def band(index: int) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            values: NDArray[np.float32] = tiff.read(index, masked=True, **size).astype(np.float32).filled(np.nan)
        return values

    is_float = np.dtype(tiff.dtypes[0]).kind == "f"
    if len(bands) < 3:
        image = stretched(band(bands[0]), is_float)
    else:
        image = Image.fromarray(_eight_bits(np.stack([band(index) for index in bands[:3]], axis=-1), is_float))
    if ColorInterp.alpha in roles:
        image.putalpha(Image.fromarray(_eight_bits(band(roles.index(ColorInterp.alpha) + 1), is_float)))
    return image


def _eight_bits(values: NDArray[np.float32], is_float: bool) -> NDArray[np.uint8]:
    """Scale to 8 bits. White is 1, 255 or 65535 if the values come near that level, or else their maximum.

    All channels get one scale, which keeps the hues. The brightest 0.1% do not count, since they may be glints.
    """
    values[~(np.abs(values) < 1e38)] = 0
    top = float(np.quantile(values, 0.999)) or float(values.max())
    usual = [1, 255, 65535] if is_float else [255, 65535]
    white = next((level for level in usual if level / 4 <= top <= level or (level == usual[0] and top <= level)), top)
    return (values * (255 / white)).clip(0, 255).round().astype(np.uint8)

"""A mask's regions as polygons."""

from collections.abc import Sequence

import rasterio
import rasterio.features
import shapely

from mmtool.core.rasters.gdal import open_raster
from mmtool.core.rasters.geometry import area_km2, on_earth
from mmtool.core.rasters.grid import Grid
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.colours import has_background
from mmtool.core.tasks.segment.options import NODATA


def polygon_rows(mask_path: str, grid: Grid, class_names: Sequence[str]) -> list[Row]:
    """A scene with none gets one empty row, which marks it as done."""
    if not grid.is_placed:
        return [{}]
    rows = []
    with open_raster(mask_path) as mask:
        band, to_pixels = rasterio.band(mask, 1), ~mask.transform
        for shape, value in rasterio.features.shapes(band, mask=band if has_background(class_names) else None):
            if value == NODATA:
                continue
            pixels = shapely.affinity.affine_transform(shapely.geometry.shape(shape), to_pixels.to_shapely())
            if placed := on_earth(pixels, grid):
                facts = {"class_id": int(value), "class_name": class_names[int(value)], "pixels": round(pixels.area)}
                rows.append({**facts, "area_km2": area_km2(placed), "geometry": placed.wkb})
    return rows or [{}]

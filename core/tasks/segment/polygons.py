"""A mask's regions as polygons. Only the regions that the current strip crosses are kept in memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import rasterio.features
import shapely
from affine import Affine

from mmtool.core.rasters.gdal import open_raster
from mmtool.core.rasters.geometry import all_on_earth
from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.regions import labelled_strips
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.colours import has_background

_BATCH = 1024


def polygon_rows(mask_path: str, class_names: Sequence[str]) -> Iterator[Row]:
    with open_raster(mask_path) as mask:
        if not (grid := Grid.of(mask)).is_placed:
            return
        regions = _regions(mask, grid, range(has_background(class_names), len(class_names)))
        while batch := list(islice(regions, _BATCH)):
            numbers, sizes, shapes = zip(*batch, strict=True)
            placed, areas = all_on_earth(np.array(shapes), grid)
            for number, size, shape, area in zip(numbers, sizes, shapely.to_wkb(placed), areas.tolist(), strict=True):
                if shape:
                    facts = {"class_id": number, "class_name": class_names[number], "pixels": size}
                    yield {**facts, "area_km2": area, "geometry": shape}


def _regions(mask: Any, grid: Grid, wanted: range) -> Iterator[tuple[int, int, Any]]:
    """Yield each region's class, pixel count and outline in pixel coordinates."""
    unfinished: dict[int, list[Any]] = defaultdict(list)
    for strip in labelled_strips(grid.box, lambda box: mask.read(1, window=box.window), wanted):
        if len(strip.sizes) == 1:
            continue
        classes, ending = np.zeros(len(strip.sizes), np.uint8), {}
        classes[strip.labels] = strip.classes
        transform = Affine.translation(0, strip.box.top)
        for outline, value in rasterio.features.shapes(strip.labels, strip.labels > 0, transform=transform):
            piece, (shell, *holes) = int(value), outline["coordinates"]
            facts, shape = (int(classes[piece]), int(strip.sizes[piece])), shapely.Polygon(shell, holes)
            if (region := int(strip.regions[piece])) < 0:
                yield *facts, shape
            else:
                unfinished[region].append(shape)
                if strip.ends_here[piece]:
                    ending[region] = facts
        for region, facts in ending.items():
            pieces = unfinished.pop(region)
            yield *facts, pieces[0] if len(pieces) == 1 else shapely.union_all(pieces)

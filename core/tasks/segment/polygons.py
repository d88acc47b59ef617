"""A mask's regions as polygons, for a table or for a GeoPackage or GeoJSON file."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import rasterio.features
import shapely
from affine import Affine

from mmtool.core.rasters.gdal import open_raster
from mmtool.core.rasters.geometry import all_on_earth
from mmtool.core.rasters.grid import Grid
from mmtool.core.rasters.regions import labelled_strips
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Footer, Row
from mmtool.core.tasks.segment.columns import POLYGONS, class_names_of, has_background
from mmtool.core.tasks.segment.outputs import Outputs
from mmtool.core.tasks.segment.table_file import TableFile

_BATCH = 1024

log = logging.getLogger(__name__)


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


def write_polygons(
    file: TableFile, label: str, masks: Iterable[tuple[Row, str, Sequence[str]]], footer: Footer, made_of: str
) -> None:
    """Each mask comes with its value for the column `label`, its path and its classes."""
    rows = (own | row for own, path, class_names in masks for row in polygon_rows(path, class_names))
    columns = {name: kind for name, kind in POLYGONS.items() if name != "geometry"}
    file.write({label: pa.string(), **columns}, rows, footer, made_of)


def write_scenes_polygons(file: TableFile, scenes: Sequence[Row], outputs: Outputs, footer: Footer) -> None:
    """`scenes` are rows of the segments table."""

    def masks() -> Iterator[tuple[Row, str, Sequence[str]]]:
        for row in scenes:
            if path := outputs.found(row["mask_path"]):
                yield {"path": row["path"]}, path, class_names_of(row)
            else:
                log.warning("%s is missing, so %s lacks its polygons.", row["mask_path"], file.path.name)

    if names := sorted(row["path"] + os.path.basename(row["mask_path"]) for row in scenes):
        write_polygons(file, "path", masks(), footer, digest(*names))

"""What the mosaics add up to in each zone, on each date."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyproj
import shapely

from mmtool.core.rasters.geometry import area_km2
from mmtool.core.rasters.grid import Box, Doubles, Grid
from mmtool.core.rasters.placing import Placer, pixels_in
from mmtool.core.rasters.regions import Classes
from mmtool.core.rasters.vectors import Features
from mmtool.core.table.spec import Row
from mmtool.core.tasks.segment.baseline import NEW, USUAL, unknown_class
from mmtool.core.tasks.segment.columns import has_background
from mmtool.core.tasks.segment.combining.exposure import Exposure
from mmtool.core.tasks.segment.combining.mosaic import Mosaic, in_threads


@dataclass
class Total:
    """One zone's, on one date."""

    km2: Doubles
    """By class."""
    seen_km2: float
    exposed: Doubles
    """By exposure raster and class."""
    unmeasured_km2: Doubles
    """Likewise: the area that the raster does not cover."""

    def __add__(self, other: "Total") -> "Total":
        return Total(*(own + others for own, others in zip(vars(self).values(), vars(other).values(), strict=True)))


class Totals:
    def __init__(self, outlines: Any, class_names: Sequence[str], exposures: Sequence[Exposure]) -> None:
        """`outlines` are the zones, in longitude and latitude. They may overlap."""
        self.outlines, self.class_names, self.exposures = outlines, class_names, exposures
        self.zone_km2 = [0.0 if outline.is_empty else area_km2(outline) for outline in outlines]
        self._placer = Placer(Features(outlines, pyproj.CRS(4326), pa.table({})))
        self.by_date: dict[str | None, dict[int, Total]] = {}

    def add(self, mosaic: Mosaic) -> None:
        totals = self.by_date.setdefault(mosaic.day, {})
        placed = self.placed_on(mosaic.grid)
        zones, tree = list(placed), shapely.STRtree(list(placed.values()))
        for found in in_threads(partial(self._in_block, mosaic, tree), mosaic.blocks):
            for number, total in found:
                zone = zones[number]
                totals[zone] = totals[zone] + total if zone in totals else total

    def placed_on(self, grid: Grid) -> dict[int, Any]:
        return dict(self._placer.on(grid))

    @property
    def dates(self) -> list[str | None]:
        return sorted(self.by_date, key=lambda day: (day is None, day))

    def rows(self, zone: int, day: str | None) -> Iterator[Row]:
        """One for each class. What was not seen is null, and not 0."""
        total, unknown = self.by_date[day].get(zone), unknown_class(self.class_names)
        share = min(1.0, total.seen_km2 / self.zone_km2[zone]) if total else 0.0
        for number, name in enumerate(self.class_names):
            row = {
                "date": day,
                "class": name,
                "area_km2": None,
                "seen_share": 1.0 if share > 0.999 else round(share, 6),
            }
            row |= {exposure.name: None for exposure in self.exposures}
            is_undecided = total and unknown and total.km2[unknown] and not total.km2[[NEW, USUAL]].any()
            if total and total.km2.any() and not (is_undecided and number in (NEW, USUAL)):
                row["area_km2"] = round(area := float(total.km2[number]), 9)
                for place, exposure in enumerate(self.exposures if number >= has_background(self.class_names) else ()):
                    if not area or total.unmeasured_km2[place, number] < area * (1 - 1e-9):
                        row[exposure.name] = round(float(total.exposed[place, number]), 6)
            yield row

    def _in_block(self, mosaic: Mosaic, zones: shapely.STRtree, box: Box) -> list[tuple[int, Total]]:
        bounds = box.left, box.top, box.left + box.width, box.top + box.height
        if not len(near := zones.query(shapely.box(*bounds))):
            return []
        classes, found = mosaic.read(box), []
        densities = self._densities(mosaic, box, classes)
        for number in near:
            if part_area := (part := shapely.clip_by_rect(zones.geometries[number], *bounds)).area:
                left, top, right, bottom = map(int, part.bounds)
                around = Box(top, left, bottom - top + 1, right - left + 1).within(box)
                is_whole = part_area == around.height * around.width
                window, inside = around.slices_in(box), ... if is_whole else pixels_in(part, around)
                if (values := classes[window][inside]).size:
                    amounts = [density[window][inside] for density in densities]
                    found.append((number, self._total(values, amounts, part_area, mosaic)))
        return found

    def _densities(self, mosaic: Mosaic, box: Box, classes: Classes) -> list[Any]:
        """They are worked out only around the pixels that are not background."""
        densities = [np.zeros(classes.shape, np.float32) for _ in self.exposures]
        is_wanted = (classes >= has_background(self.class_names)) & (classes < len(self.class_names))
        if densities and is_wanted.any():
            (top, *_, bottom), (left, *_, right) = (np.flatnonzero(is_wanted.any(axis))[[0, -1]] for axis in (1, 0))
            around = Box(*map(int, (box.top + top, box.left + left, bottom - top + 1, right - left + 1)))
            for density, exposure in zip(densities, self.exposures, strict=True):
                density[around.slices_in(box)] = exposure.densities(mosaic.grid.cropped(around))
        return densities

    def _total(self, classes: Classes, densities: list[Any], exact_pixels: float, mosaic: Mosaic) -> Total:
        count, pixel_km2 = len(self.class_names), abs(mosaic.grid.transform.determinant) / 1e6
        pixels, exposed, unmeasured = np.zeros(count), *np.zeros((2, len(densities), count))
        for number in range(count):
            pixels[number] = np.count_nonzero(is_class := classes == number)
            for place, density in enumerate(densities if number >= has_background(self.class_names) else ()):
                exposed[place, number] = np.nansum(values := density[is_class], dtype=float)
                unmeasured[place, number] = np.count_nonzero(np.isnan(values))
        seen = pixels.sum() - (pixels[unknown] if (unknown := unknown_class(self.class_names)) else 0)
        seen_km2 = float(seen / classes.size * exact_pixels * pixel_km2)
        return Total(pixels * pixel_km2, seen_km2, exposed * pixel_km2, unmeasured * pixel_km2)

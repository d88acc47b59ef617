"""`--exposure`: a raster of counts or of classes, as an amount for each pixel of a mosaic.

A cell's amount is spread evenly over the cell. That density is averaged by area onto the mosaic, so none is lost.
"""

import os
import re
from dataclasses import dataclass

import numpy as np
import pyproj
import rasterio.warp
from numpy.typing import NDArray

from mmtool.core.errors import ItemError, MmtoolError, UsageError, require
from mmtool.core.rasters.gdal import gdal_reason, gdal_settings, open_raster
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.storage import fs

_FORM = re.compile(r"(?P<name>\w[\w -]*)=(?P<path>.+?)(?::(?P<classes>\d+(?:,\d+)*))?", re.DOTALL)
_MOST_CELLS = 1 << 23
_HECTARES_A_KM2 = 100


@dataclass(frozen=True)
class Exposure:
    name: str
    path: str
    classes: tuple[int, ...]
    """Those whose hectares are wanted. With none, the raster holds a count for each cell."""
    grid: Grid
    allow_remote: bool

    @classmethod
    def parse(cls, text: str, allow_remote: bool) -> "Exposure":
        if not (form := _FORM.fullmatch(text)):
            raise UsageError(f"--exposure takes NAME=RASTER or NAME=RASTER:CLASS, as in people=pop.tif, not {text!r}.")
        path, classes = os.path.expanduser(form["path"]), tuple(map(int, re.findall(r"\d+", form["classes"] or "")))
        require(fs.is_file(path), f"No such file for --exposure: {path}.")
        try:
            with gdal_settings(), open_raster(path, allow_remote=allow_remote) as file:
                grid, count, is_8_bit = Grid.of(file), file.count, file.dtypes[0] == "uint8"
        except ItemError as error:
            raise UsageError(f"Cannot use {path} for --exposure: {error}.") from error
        require(count == 1, f"--exposure takes a raster of one band, and {path} has {count}.")
        require(grid.is_placed and not grid.gcps, f"{path} has no coordinate system to place it by.")
        advice = f"Name one, as in --exposure {text}:40. If they are counts, save it as float32."
        require(classes or not is_8_bit, f"{path} holds 8-bit values, as a map of classes does. {advice}")
        return cls(form["name"], path, classes, grid, allow_remote)

    @property
    def label(self) -> str:
        return f"{self.name} (ha)" if self.classes else self.name

    def densities(self, target: Grid) -> NDArray[np.float32]:
        """The amount for each km2, by pixel. NaN beyond the raster's edges."""
        windows = self._windows(target)
        if sum(box.height * box.width for box in windows) > _MOST_CELLS and (side := max(target.shape) // 2):
            joined = np.empty(target.shape, np.float32)
            for box in target.box.blocks(side):
                joined[box.slices_in(target.box)] = self.densities(target.cropped(box))
            return joined
        total, is_covered = np.zeros(target.shape, np.float32), np.zeros(target.shape, bool)
        for box in windows:
            source, part = self.grid.cropped(box), np.zeros(target.shape, np.float32)
            places = {"src_crs": source.crs, "src_transform": source.transform}
            places |= {"dst_crs": target.crs, "dst_transform": target.transform}
            rasterio.warp.reproject(self._read(box), part, resampling=rasterio.warp.Resampling.average, **places)
            is_covered |= part > 0
            total += part
        return np.where(is_covered, total, np.float32(np.nan))

    def _windows(self, target: Grid) -> list[Box]:
        """The cells around the target, in two parts where it crosses a world map's edge. They may overhang."""
        columns, rows = np.meshgrid(np.linspace(-2, target.width + 2, 9), np.linspace(-2, target.height + 2, 9))
        to_raster = pyproj.Transformer.from_crs(target.system, self.grid.system, always_xy=True)
        x, y = to_raster.transform(*target.transform @ (columns.ravel(), rows.ravel()))
        x, y = (values[np.isfinite(x) & np.isfinite(y)] for values in (x, y))
        turns = [np.unwrap(x, period=360) + turn for turn in (-360, 0, 360)] if self.grid.system.is_geographic else [x]
        windows = []
        for turned in turns if len(x) else ():
            (left, right), (top, bottom) = ((int(at.min()), int(at.max())) for at in self.grid.pixels_at(turned, y))
            windows.append(Box(top, left, bottom - top, right - left).grown(2))
        return [box for box in windows if min(box.within(self.grid.box)[2:])]

    def _read(self, box: Box) -> NDArray[np.float32]:
        """Cells that hold nothing get the least density above 0, which tells them from those beyond the edge."""
        inside, densities = box.within(self.grid.box), np.zeros((box.height, box.width), np.float32)
        try:
            with open_raster(self.path, allow_remote=self.allow_remote) as file:
                cells, scale = file.read(1, window=inside.window, masked=True), file.scales[0]
        except (ItemError, OSError) as error:
            raise MmtoolError(f"Cannot read {self.path}: {gdal_reason(error)}. The masks are saved.") from error
        if self.classes:
            amounts = np.isin(cells.data, self.classes) * float(_HECTARES_A_KM2)
        else:
            counts = np.where((cells.data > 0) & (cells.data < 1e30), cells.data, 0) * scale  # the rest is fill
            amounts = counts / np.maximum(self.grid.cropped(inside).areas(0, 0, *cells.shape), 1e-12)
        densities[inside.slices_in(box)] = np.maximum(amounts * ~np.ma.getmaskarray(cells), 1e-20)
        return densities

"""A raster of classes or flags, read on another raster's grid by nearest neighbour."""

from contextlib import ExitStack
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import MaskFlags
from rasterio.vrt import WarpedVRT

from mmtool.core.errors import ItemError
from mmtool.core.rasters.gdal import gdal_reason, open_raster
from mmtool.core.rasters.geometry import footprint
from mmtool.core.rasters.grid import Box, Grid

OUTSIDE = -(2.0**127)
"""The value read for pixels outside the raster."""
_SURVEY_SIDE = 2048
_TOLERANCE = 0.001
"""In pixels, for the approximation of a change of coordinate system."""


class Overlay:
    """One thread at a time may use it. `role` names it in errors, such as "the baseline"."""

    def __init__(self, path: str, grid: Grid, role: str, *, band: int = 1, allow_remote: bool = False) -> None:
        self._band, self._name, self._grid = band, f"{role} {path}", grid
        with ExitStack() as stack:
            try:
                self.dataset = self._reader = stack.enter_context(open_raster(path, allow_remote=allow_remote))
                source_grid = Grid.of(self.dataset)
                if not source_grid.matches(grid) and grid.crs and source_grid.crs and not grid.gcps:
                    place = {"crs": grid.crs, "transform": grid.transform, "width": grid.width, "height": grid.height}
                    values = {"dtype": "float32", "src_nodata": None, "nodata": OUTSIDE, "tolerance": _TOLERANCE}
                    self._reader = stack.enter_context(WarpedVRT(self.dataset, **place, **values))
                elif source_grid.shape != grid.shape:
                    raise ItemError("it has another size than the scene, and no coordinate system to line them up by")
            except Exception as error:  # GDAL's error classes are private
                raise self.failure(gdal_reason(error)) from error
            self._open = stack.pop_all()
        self.nodata: float | None = self.dataset.nodatavals[band - 1]

    def read(self, box: Box) -> NDArray[np.float32]:
        """NaN where the raster is masked. Its nodata value is left for the caller to judge."""
        try:
            values: NDArray[np.float32] = self._reader.read(self._band, window=box.window, out_dtype="float32")
            if self._reader is self.dataset and MaskFlags.per_dataset in self.dataset.mask_flag_enums[self._band - 1]:
                values[self.dataset.read_masks(self._band, window=box.window) == 0] = np.nan
        except OSError as error:
            raise self.failure(gdal_reason(error)) from error
        return values

    @cached_property
    def values(self) -> frozenset[float]:
        """The distinct values in an even sample of the raster.

        For a huge raster, only the part on the grid is sampled.
        """
        source = self.dataset if max(self.dataset.shape) <= 8 * max(_SURVEY_SIDE, *self._reader.shape) else self._reader
        try:
            sample = source.read(self._band, out_shape=tuple(min(side, _SURVEY_SIDE) for side in source.shape))
        except OSError as error:
            raise self.failure(gdal_reason(error)) from error
        distinct = np.unique(sample).astype(np.float32)
        return frozenset(distinct[np.isfinite(distinct) & (distinct != OUTSIDE)].tolist())

    def covered_share(self, box: Box) -> float:
        """The fraction of the box that the raster covers, by their footprints."""
        if self._reader is self.dataset:
            return 1.0
        covered, wanted = (footprint(grid) for grid in (Grid.of(self.dataset), self._grid.cropped(box)))
        return float((covered & wanted).area / wanted.area) if covered and wanted else 0.0

    def is_nodata(self, values: NDArray[np.float32]) -> NDArray[np.bool_]:
        with np.errstate(over="ignore"):
            return np.asarray(
                np.isnan(values)
                | (values == OUTSIDE)
                | (values == np.float32(np.nan if self.nodata is None else self.nodata))
            )

    @property
    def marks_with_255(self) -> bool:
        """Whether the raster holds only 0 and 255, as image editors save a mask."""
        return 255 in self.values and self.values <= {0, 255} and self.nodata != 255

    def failure(self, reason: str) -> ItemError:
        return ItemError(f"cannot use {self._name}: {reason}")

    def close(self) -> None:
        self._open.close()

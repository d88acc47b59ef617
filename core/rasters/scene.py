"""A scene's bands on one grid, read by windows."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import cycle, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from mmtool.core.errors import ItemError
from mmtool.core.rasters.acquisition import Acquisition, Catalogued
from mmtool.core.rasters.gdal import gdal_reason, gdal_settings, open_raster
from mmtool.core.rasters.grid import Grid

MAX_SIDE = 1_000_000
MAX_BLOCK_BYTES = 2 << 30
_FILL = -9999
"""Values from here down are fill in every product, whether or not the file says so."""


def band_count(path: str) -> int | None:
    try:
        with gdal_settings(), open_raster(path) as dataset:
            return int(dataset.count)
    except ItemError:
        return None


def read_through(acquisition: Acquisition) -> None:
    """Decode every block of the files."""
    for path in filter(None, [*acquisition.rasters, acquisition.clouds]):
        with gdal_settings(), open_raster(path, allow_remote=acquisition.allow_remote) as dataset:
            _check_readable(dataset)
            for _, window in dataset.block_windows(1):
                dataset.read(window=window)


@dataclass(frozen=True)
class Band:
    dataset: Any
    index: int
    """From 1, in its file."""
    description: str
    catalogued: Catalogued = field(default_factory=Catalogued)

    def tags(self) -> dict[str, str]:
        return {**self.dataset.tags(), **dict(self.catalogued.tags)}

    def own(self, attribute: str) -> Any:
        """Its entry in one of the dataset's per-band lists."""
        stated = {"scales": self.catalogued.scale, "offsets": self.catalogued.offset}.get(attribute)
        return getattr(self.dataset, attribute)[self.index - 1] if stated is None else stated


@dataclass(frozen=True)
class Pixels:
    values: NDArray[Any]
    """(bands, height, width), as the file holds them."""
    covered: NDArray[np.bool_]
    """(height, width): false where an alpha band or a mask hides the pixel."""
    nodata: Sequence[float | None]

    def columns(self, start: int, count: int) -> "Pixels":
        return Pixels(self.values[:, :, start : start + count], self.covered[:, start : start + count], self.nodata)

    def valid(self, dates: int = 1) -> NDArray[np.bool_]:
        """(bands, height, width). Fill is 0 in all the bands of any one of the dates."""
        has_data = self.values.reshape(dates, -1, *self.covered.shape).any(axis=1)
        valid = np.repeat(self.covered & has_data, len(self.values) // dates, axis=0)
        for own, values, nodata in zip(valid, self.values, self.nodata, strict=True):
            if values.dtype.kind != "u":
                own &= (values > _FILL) & (values < 1e30)  # false for NaN too
            if nodata is not None:
                own &= values != (values.dtype.type(nodata) if values.dtype.kind == "f" else nodata)
        return valid


class Scene:
    """Call `choose` before reading. One thread at a time may use it."""

    def __init__(self, acquisitions: Sequence[Acquisition], grid: Grid | None = None) -> None:
        self._given_grid = grid
        self.bands: list[Band] = []
        """Those of the first date, then those of the next."""
        with ExitStack() as stack:
            for own in acquisitions:
                datasets = [
                    stack.enter_context(open_raster(path, allow_remote=own.allow_remote)) for path in own.rasters
                ]
                for dataset in datasets:
                    _check_readable(dataset)
                if len(datasets) > 1:
                    bands = [Band(dataset, 1, label) for dataset, label in zip(datasets, own.labels, strict=True)]
                elif own.catalogued and len(own.catalogued) > 1 and len(own.catalogued) != datasets[0].count:
                    raise ItemError(
                        f"the catalogue lists {len(own.catalogued)} bands, and the file has {datasets[0].count}"
                    )
                else:
                    bands = _bands_of(datasets[0], own.labels)
                stated = cycle(own.catalogued or [Catalogued()])
                self.bands += [replace(band, catalogued=next(stated)) for band in bands]
            self._open = stack.pop_all()

    def choose(self, indexes: Sequence[int]) -> None:
        """Read these bands from now on, resampled to the given grid, or else to the finest one among them."""
        self.chosen = [self.bands[index] for index in indexes]
        finest = min((band.dataset for band in self.chosen), key=lambda dataset: abs(dataset.transform.determinant))
        self.grid = self._given_grid or Grid.of(finest)
        self._readers = {dataset: self._on_grid(dataset) for dataset in {band.dataset for band in self.chosen}}
        self.dtype = np.result_type(*(band.own("dtypes") for band in self.chosen))

    def read(self, top: int, left: int, height: int, width: int) -> Pixels:
        window = Window(left, top, width, height)
        values, covered = np.empty((len(self.chosen), height, width), self.dtype), np.ones((height, width), bool)
        nodata: list[float | None] = []
        try:
            for dataset, bands in groupby(self.chosen, key=lambda band: band.dataset):
                own = list(bands)
                reader, indexes = self._readers[dataset], [band.index for band in own]
                reader.read(indexes, window=window, out=values[len(nodata) : len(nodata) + len(indexes)])
                nodata += [_nodata_of(reader, band) for band in own]
                if (alpha := _alpha_band(reader)) and alpha not in indexes:
                    covered &= reader.read(alpha, window=window) > 0
                elif MaskFlags.per_dataset in reader.mask_flag_enums[indexes[0] - 1]:
                    covered &= reader.read_masks(indexes[0], window=window) > 0
        except OSError as error:
            raise ItemError(f"cannot read the raster, which may be cut short: {gdal_reason(error)}") from error
        return Pixels(values, covered, nodata)

    def close(self) -> None:
        self._open.close()

    def _on_grid(self, dataset: Any) -> Any:
        grid = self.grid
        if Grid.of(dataset).matches(grid):
            return dataset
        if not (dataset.crs and grid.crs):
            raise ItemError("the band files differ in size and have no coordinate system to line them up by")
        # Sentinel-2 fills with 0 and does not declare it. Blended into the edge, it would pass for dark ground.
        nodata = _nodata_of(dataset, next(band for band in self.chosen if band.dataset is dataset)) or 0
        place = {"crs": grid.crs, "transform": grid.transform, "width": grid.width, "height": grid.height}
        warped = WarpedVRT(dataset, resampling=Resampling.bilinear, src_nodata=nodata, nodata=nodata, **place)
        return self._open.enter_context(warped)


def _nodata_of(reader: Any, band: Band) -> float | None:
    own: float | None = reader.nodatavals[band.index - 1]
    return band.catalogued.nodata if own is None else own


def _check_readable(dataset: Any) -> None:
    if max(dataset.shape) > MAX_SIDE:
        raise ItemError(f"the scene is {dataset.width:,} x {dataset.height:,}; the limit is {MAX_SIDE:,} pixels a side")
    if dataset.dtypes[0].startswith("complex"):
        raise ItemError("the scene holds complex numbers")
    height, width = dataset.block_shapes[0]
    if height * width * np.dtype(dataset.dtypes[0]).itemsize * dataset.count > MAX_BLOCK_BYTES:
        raise ItemError("the scene is stored in blocks of over 2 GiB; convert it with gdal_translate -co TILED=YES")


def _alpha_band(dataset: Any) -> int | None:
    """GDAL marks the fourth of any four 8-bit bands as alpha, so one with a description is taken at its word."""
    for index, (colour, text) in enumerate(zip(dataset.colorinterp, dataset.descriptions, strict=True), 1):
        if colour == ColorInterp.alpha and (not text or "alpha" in text.lower()):
            return index
    return None


def _bands_of(dataset: Any, labels: Sequence[str]) -> list[Band]:
    alpha = _alpha_band(dataset)
    indexes = [index for index in dataset.indexes if index != alpha or index < dataset.count]
    texts = [dataset.descriptions[index - 1] or (labels[index - 1] if labels else "") for index in indexes]
    if len(indexes) == 3 and not any(texts) and dataset.colorinterp[0] == ColorInterp.red:
        texts = [colour.name for colour in dataset.colorinterp[:3]]
    return [Band(dataset, index, text) for index, text in zip(indexes, texts, strict=True)]

"""A scene's bands on one grid, read by windows."""

from collections.abc import Collection, Sequence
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
from mmtool.core.rasters.band_names import is_sentinel_2, sensor_of
from mmtool.core.rasters.gdal import gdal_reason, gdal_settings, open_raster
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.rasters.side_files import LANDSAT_PRODUCT

ALPHA = "alpha"
"""The description given to a last band marked as alpha. In an aerial photo, that band is really near infrared."""
MAX_SIDE = 1_000_000
MAX_BLOCK_BYTES = 2 << 30
_FILL = -9999
"""Values at or below this are fill in every product, whether or not the file says so."""

_SAMPLE_SIDE = 96
_SAMPLES_A_SIDE = 6


@dataclass(frozen=True)
class Catalogued:
    """A band's metadata from a catalogue. It overrides the file's metadata, and is checked against the values too."""

    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None
    tags: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Acquisition:
    name: str
    """The path that best identifies the product. For one file per band, * replaces the band's name."""
    rasters: tuple[str, ...]
    """The paths that GDAL opens. A path may lead into an archive."""
    labels: tuple[str, ...] = ()
    """The bands' names, where the files' names give them: one for each file, or for each band of a VRT."""
    clouds: str | None = None
    """The product's quality layer."""
    allow_remote: bool = False
    """Whether a VRT may name more than local files."""
    catalogued: tuple[Catalogued, ...] = ()
    """One for each band, if the scene comes from a catalogue."""
    clouds_kind: str | None = None
    """The kind of quality layer, for when its file name does not show it."""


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
    """The band's number in its file, from 1."""
    description: str
    catalogued: Catalogued = field(default_factory=Catalogued)
    zero_is_fill: bool = False
    """Whether 0 means fill, even if the file does not declare it."""

    def tags(self) -> dict[str, str]:
        return {**self.dataset.tags(), **dict(self.catalogued.tags)}

    def own(self, attribute: str) -> Any:
        """This band's entry in a per-band list of the dataset. The catalogue's scale and offset take precedence."""
        stated = {"scales": self.catalogued.scale, "offsets": self.catalogued.offset}.get(attribute)
        return getattr(self.dataset, attribute)[self.index - 1] if stated is None else stated


@dataclass(frozen=True)
class Pixels:
    values: NDArray[Any]
    """(bands, height, width), as the file holds them."""
    covered: NDArray[np.bool_]
    """(height, width): false where an alpha band or a mask hides the pixel."""
    nodata: Sequence[Collection[float]]
    """Each band's values for fill."""

    def columns(self, start: int, count: int) -> "Pixels":
        return Pixels(self.values[:, :, start : start + count], self.covered[:, start : start + count], self.nodata)

    def valid(self, dates: int = 1) -> NDArray[np.bool_]:
        """A (bands, height, width) mask of valid values.

        A pixel that is 0 in all bands of a date is fill on that date.
        """
        has_data = self.values.reshape(dates, -1, *self.covered.shape).any(axis=1)
        valid = np.repeat(self.covered & has_data, len(self.values) // dates, axis=0)
        for band_valid, values, nodata in zip(valid, self.values, self.nodata, strict=True):
            if values.dtype.kind != "u":
                band_valid &= (values > _FILL) & (values < 1e30)  # false for NaN too
            for fill in nodata:
                band_valid &= values != (values.dtype.type(fill) if values.dtype.kind == "f" else fill)
        return valid


class Scene:
    """Call `choose` before reading. One thread at a time may use it."""

    def __init__(self, acquisitions: Sequence[Acquisition], grid: Grid | None = None) -> None:
        self._given_grid = grid
        self.bands: list[Band] = []
        """The first date's bands, then the next date's."""
        with ExitStack() as stack:
            for acquisition in acquisitions:
                datasets = [
                    stack.enter_context(open_raster(path, allow_remote=acquisition.allow_remote))
                    for path in acquisition.rasters
                ]
                for dataset in datasets:
                    _check_readable(dataset)
                if len(datasets) > 1:
                    bands = [
                        Band(dataset, 1, label) for dataset, label in zip(datasets, acquisition.labels, strict=True)
                    ]
                elif (
                    acquisition.catalogued
                    and len(acquisition.catalogued) > 1
                    and len(acquisition.catalogued) != datasets[0].count
                ):
                    raise ItemError(
                        f"the catalogue lists {len(acquisition.catalogued)} bands, and the file has {datasets[0].count}"
                    )
                else:
                    bands = _bands_of(datasets[0], acquisition.labels)
                stated = cycle(acquisition.catalogued or [Catalogued()])
                zero_is_fill = _fills_with_zero(bands, acquisition.name)
                self.bands += [replace(band, catalogued=next(stated), zero_is_fill=zero_is_fill) for band in bands]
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
        nodata: list[set[float]] = []
        try:
            for dataset, bands in groupby(self.chosen, key=lambda band: band.dataset):
                file_bands = list(bands)
                reader, indexes = self._readers[dataset], [band.index for band in file_bands]
                reader.read(indexes, window=window, out=values[len(nodata) : len(nodata) + len(indexes)])
                nodata += [_fills_of(reader, band) for band in file_bands]
                flags = reader.mask_flag_enums[indexes[0] - 1]
                if (alpha := _alpha_band(reader)) and alpha not in indexes:
                    covered &= reader.read(alpha, window=window) > 0
                elif MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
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
    nodata: float | None = reader.nodatavals[band.index - 1]
    return band.catalogued.nodata if nodata is None else nodata


def _fills_of(reader: Any, band: Band) -> set[float]:
    return {value for value in (_nodata_of(reader, band), 0 if band.zero_is_fill else None) if value is not None}


def _fills_with_zero(bands: Sequence[Band], name: str) -> bool:
    """Whether 0 in a single band is fill.

    It is in raw Sentinel-2 and Landsat counts, where one band's coverage may end before the others'. Converted values
    can truly be 0.
    """
    descriptions, dtype = [band.description for band in bands], bands[0].own("dtypes")
    if is_sentinel_2(descriptions, name):
        return bool(dtype == "uint16" or (dtype != "uint8" and sensor_of(name)))
    is_landsat = LANDSAT_PRODUCT.search(name) or any(text.upper().startswith("SR_B") for text in descriptions)
    return bool(is_landsat and dtype == "uint16")


def _check_readable(dataset: Any) -> None:
    if max(dataset.shape) > MAX_SIDE:
        raise ItemError(f"the scene is {dataset.width:,} x {dataset.height:,}; the limit is {MAX_SIDE:,} pixels a side")
    if dataset.dtypes[0].startswith("complex"):
        raise ItemError("the scene holds complex numbers")
    height, width = dataset.block_shapes[0]
    if height * width * np.dtype(dataset.dtypes[0]).itemsize * dataset.count > MAX_BLOCK_BYTES:
        raise ItemError("the scene is stored in blocks of over 2 GiB; convert it with gdal_translate -co TILED=YES")


def _alpha_band(dataset: Any) -> int | None:
    """The alpha band's number.

    GDAL marks the fourth of any four 8-bit bands as alpha, so a description overrides that.
    """
    for index, (colour, text) in enumerate(zip(dataset.colorinterp, dataset.descriptions, strict=True), 1):
        if colour == ColorInterp.alpha and (not text or "alpha" in text.lower()):
            return index
    return None


def _bands_of(dataset: Any, labels: Sequence[str]) -> list[Band]:
    texts = [text or (labels[place] if place < len(labels) else "") for place, text in enumerate(dataset.descriptions)]
    has_alpha = _alpha_band(dataset) == dataset.count
    if dataset.count - has_alpha == 3 and not any(texts[:3]) and dataset.colorinterp[0] == ColorInterp.red:
        texts[:3] = [colour.name for colour in dataset.colorinterp[:3]]
    if has_alpha and len(labels) < dataset.count:
        texts[-1] = ALPHA
    return [Band(dataset, index, text) for index, text in enumerate(texts, 1)]


def sample_of(scene: Scene, box: Box) -> NDArray[Any]:
    """(bands, pixels) of valid values from all over the box. Empty only if the box has no valid pixel."""
    tall, wide = min(box.height, _SAMPLE_SIDE), min(box.width, _SAMPLE_SIDE)
    tops, lefts = (
        np.linspace(start, start + size - side, min(_SAMPLES_A_SIDE, -(-size // side))).astype(int).tolist()
        for start, size, side in ((box.top, box.height, tall), (box.left, box.width, wide))
    )
    sample = np.concatenate(
        [_valid_values(scene, Box(top, left, tall, wide)) for top in tops for left in lefts], axis=1
    )
    for strip in box.strips():  # a sliver of data may lie between the samples
        if sample.size:
            break
        sample = _valid_values(scene, strip)
    return sample


def _valid_values(scene: Scene, box: Box) -> NDArray[Any]:
    pixels = scene.read(*box)
    return pixels.values[:, pixels.valid().all(axis=0)]

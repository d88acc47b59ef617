"""Writing a Cloud Optimized GeoTIFF by windows. It appears whole or not at all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from rasterio.windows import Window

from mmtool.core.errors import WriteFailure
from mmtool.core.rasters.gdal import gdal_reason, gdal_settings
from mmtool.core.rasters.grid import Box, Grid
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside, replacing


class CogWriter:
    """A COG can only be written in one pass, so the windows are first collected in a hidden draft GeoTIFF."""

    def __init__(
        self,
        path: Path,
        grid: Grid,
        dtype: str,
        nodata: float,
        descriptions: Sequence[str],
        tags: Mapping[str, str],
        colours: Mapping[int, tuple[int, ...]] | None = None,
    ) -> None:
        self._path = path
        self._draft_path = hidden_beside(path, "draft")
        self._is_classes = colours is not None
        self._nodata_checksum = _checksum(np.array([nodata], dtype))
        self._checksum = self._nodata_checksum * grid.width * grid.height * len(descriptions)
        layout = {"tiled": True, "interleave": "band", "bigtiff": "if_safer", "sparse_ok": True}
        with self._explained():
            fs.make_folder(path.parent)
            fs.remove(self._draft_path)
            self._draft = rasterio.open(
                fs.local_path(self._draft_path),
                "w+",
                driver="GTiff",
                count=len(descriptions),
                dtype=dtype,
                nodata=nodata,
                **grid.profile,
                **layout,
            )
            self._draft.descriptions = descriptions
            self._draft.update_tags(**tags)
            if colours:
                self._draft.write_colormap(1, colours)

    def write(self, top: int, left: int, values: NDArray[Any]) -> None:
        """`values` is (bands, height, width). Write each pixel at most once; unwritten pixels are nodata."""
        self._checksum += _checksum(values) - values.size * self._nodata_checksum
        with self._explained():
            self._draft.write(values, window=Window(left, top, values.shape[2], values.shape[1]))

    def read(self, box: Box) -> NDArray[Any]:
        """The first band, as written so far."""
        with self._explained():
            return np.asarray(self._draft.read(1, window=box.window))

    def finish(self, threads: int = 1) -> None:
        floats = {"resampling": "average", "predictor": "yes", "level": "1"}  # floats hardly compress at any level
        options = {"resampling": "mode"} if self._is_classes else floats
        with self._explained(), replacing(self._path) as target, gdal_settings(GDAL_PAM_ENABLED="NO"):
            self._draft.close()
            fs.remove(target)
            source = fs.local_path(self._draft_path)
            rasterio.shutil.copy(
                source,
                fs.local_path(target),
                "COG",
                compress="deflate",
                bigtiff="if_safer",
                num_threads=threads,
                **options,
            )
            # GDAL does not always report a failed write, so the pixels are read back.
            with rasterio.open(fs.local_path(target)) as written:
                if sum(_checksum(written.read(window=w)) for _, w in written.block_windows(1)) != self._checksum:
                    raise OSError("what was written does not read back")
        self.discard()

    def discard(self) -> None:
        with suppress(Exception):
            self._draft.close()
        fs.remove(self._draft_path)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # GDAL's error classes are private
            folder = self._path.parent
            full = fs.is_folder(folder) and fs.free_bytes(folder) < 1 << 20
            raise WriteFailure(
                f"Cannot write {self._path}: {'No space left on device' if full else gdal_reason(error)}.\n"
                "Finished work is kept. Put that right and run the same command to finish."
            ) from error


def _checksum(values: NDArray[Any]) -> int:
    return int(np.nan_to_num(values, nan=-1).view(f"u{values.itemsize}").sum(dtype=np.uint64))

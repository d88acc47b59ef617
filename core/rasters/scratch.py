"""Planes of a raster in a plain file, without a header or a cache, so that a killed run leaves them usable."""

import os
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mmtool.core.rasters.grid import Box


class ScratchPlane:
    """Rows of the box's width, from `offset` in the file. What was never written reads as 0."""

    def __init__(self, file: BinaryIO, offset: int, box: Box, dtype: DTypeLike) -> None:
        self._file, self._offset, self._box, self._dtype = file, offset, box, np.dtype(dtype)
        self.end = offset + box.height * box.width * self._dtype.itemsize

    def write(self, top: int, left: int, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values, self._dtype)
        start, step, descriptor = self._place(top, left), self._box.width * self._dtype.itemsize, self._file.fileno()
        for number, row in enumerate([values] if values.shape[1] == self._box.width else values):
            data, place = row.data.cast("B"), start + number * step
            while data:  # a nearly full disk accepts a partial write before it fails
                written = os.pwrite(descriptor, data, place)
                data, place = data[written:], place + written

    def read(self, strip: Box) -> NDArray[Any]:
        """Read a strip, which must span the box's full width."""
        values = np.zeros((strip.height, strip.width), self._dtype)
        os.preadv(self._file.fileno(), [values.data.cast("B")], self._place(strip.top, strip.left))
        return values

    def _place(self, top: int, left: int) -> int:
        pixels = (top - self._box.top) * self._box.width + left - self._box.left
        return self._offset + pixels * self._dtype.itemsize

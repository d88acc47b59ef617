"""Covering a scene with overlapping tiles, and blending their results as they arrive."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmtool.core.rasters.grid import Box

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Tile:
    row: int
    column: int
    top: int
    left: int
    height: int
    width: int

    @property
    def box(self) -> Box:
        return Box(self.top, self.left, self.height, self.width)


class Axis:
    """Tiles of one length, spread evenly, so that none hangs over the edge."""

    def __init__(self, size: int, tile: int, overlap: int, wanted: range) -> None:
        """Keep only the tiles that overlap `wanted`. Their positions and weights are the same as in the full tiling."""
        self.length = min(size, tile)
        gaps = -(-(size - self.length) // (tile - overlap))
        self.starts = [(size - self.length) * index // max(gaps, 1) for index in range(gaps + 1)]
        # Feathering: a tile has least context at its edge, so its weight falls towards it.
        self._ramp = np.minimum(np.arange(self.length) + 0.5, self.length - np.arange(self.length) - 0.5) ** 2
        self._total = np.zeros(size)
        for start in self.starts:
            self._total[start : start + self.length] += self._ramp
        self.starts = [start for start in self.starts if wanted.start - self.length < start < wanted.stop]
        self.extent = self.starts[-1] + self.length - self.starts[0]

    def weights(self, index: int) -> Floats:
        """A tile's blending weights. At each pixel, the weights of all tiles add up to 1."""
        start = self.starts[index]
        return np.asarray(self._ramp / self._total[start : start + self.length], np.float32)

    def settled(self, index: int) -> int:
        """The length of this tile that no later tile overlaps."""
        return self.starts[index + 1] - self.starts[index] if index + 1 < len(self.starts) else self.length


class Tiling:
    def __init__(self, height: int, width: int, tile: int, overlap: int, wanted: Box | None = None) -> None:
        top, left, tall, wide = wanted or Box(0, 0, height, width)
        self.rows = Axis(height, tile, overlap, range(top, top + tall))
        self.columns = Axis(width, tile, overlap, range(left, left + wide))
        self.box = Box(self.rows.starts[0], self.columns.starts[0], self.rows.extent, self.columns.extent)
        """The box that the tiles cover."""

    def __len__(self) -> int:
        return len(self.rows.starts) * len(self.columns.starts)

    def __iter__(self) -> Iterator[Tile]:
        for row, top in enumerate(self.rows.starts):
            for column, left in enumerate(self.columns.starts):
                yield Tile(row, column, top, left, self.rows.length, self.columns.length)


class Blender:
    """Takes tiles in the tiling's order. It holds only the overlaps that later tiles have yet to add to."""

    def __init__(self, tiling: Tiling, channels: int) -> None:
        self._rows, self._columns = tiling.rows, tiling.columns
        self._channels = channels
        self._left = self._above = self._below = np.zeros((channels, 0, tiling.columns.extent), np.float32)

    @property
    def overlaps(self) -> list[Floats]:
        """The blender's whole state. Setting it lets another blender resume from the same tile."""
        return [self._left, self._above, self._below]

    @overlaps.setter
    def overlaps(self, arrays: list[Floats]) -> None:
        self._left, self._above, self._below = arrays

    def add(self, tile: Tile, scores: Floats) -> Floats:
        """Returns the part at the tile's top left that is now final: (channels, height, width)."""
        height, width = self._rows.settled(tile.row), self._columns.settled(tile.column)
        total = scores * np.outer(self._rows.weights(tile.row), self._columns.weights(tile.column))
        if tile.column == 0:
            self._above = self._below
            self._below = np.zeros((self._channels, tile.height - height, self._columns.extent), np.float32)
        else:
            total[:, :, : self._left.shape[2]] += self._left
        total, self._left = total[:, :, :width], total[:, :, width:]
        start = tile.left - self._columns.starts[0]
        span = slice(start, start + width)
        total[:, : self._above.shape[1]] += self._above[:, :, span]
        self._below[:, :, span] = total[:, height:]
        return total[:, :height]

"""The contract between the segmentation loop and a family."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtool.core.flags.segment import DEFAULT_TILE
from mmtool.core.loading.checkpoint import Checkpoint
from mmtool.core.rasters.band_names import SIX_BANDS
from mmtool.core.registry.family import Family
from mmtool.core.registry.inputs import Raster

if TYPE_CHECKING:
    from torch import Tensor

    from mmtool.core.compute.runtime import Runtime


@dataclass(frozen=True, eq=False)
class TileInput:
    pixels: Tensor
    """(bands, frames, height, width), normalised."""
    dates: Tensor | None = None
    """(frames, 2): year and day of the year."""
    location: Tensor | None = None
    """(2,): latitude and longitude."""

    @property
    def form(self) -> tuple[object, ...]:
        """Tiles with the same form can share a batch."""
        return self.pixels.shape, self.dates is None, self.location is None


@dataclass(frozen=True)
class SceneFilter:
    """What one radar scene's decibels go through before they reach the model."""

    margin: int
    """How far a pixel's result depends on its neighbours."""
    apply: Callable[[NDArray[np.float32]], NDArray[np.float32]]
    """(bands, height, width) with NaN for no data -> the model's (bands, height, width)."""
    level: float
    warnings: Sequence[str]


class Segmenter(Family):
    """A model that `mmtool segment` runs: on scenes, or on photos."""

    command: ClassVar[str] = "segment"

    class_names: tuple[str, ...]
    per_pixel = False
    assumed_version: str | None = None
    """The TerraTorch version that it runs as, where that matters and the user names none."""

    def __init__(self, checkpoint: Checkpoint, trained_with: tuple[int, ...] | None = None) -> None:
        """`trained_with` is the TerraTorch version, where the user names one."""
        self.checkpoint = checkpoint

    @classmethod
    def with_defaults(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint)


class PhotoFamily(Segmenter):
    """A model that sees a whole photo at once. The constructor sets `class_names`."""

    @abstractmethod
    def process_images(self, images: Sequence[Image.Image]) -> Any:
        """One upright RGB image to the network's input. Runs in several threads."""

    @abstractmethod
    def classify(self, processed: Any, size: tuple[int, int]) -> NDArray[np.uint8]:
        """Each pixel's class, for a photo of this height and width."""


class SceneReader(Family):
    """How a model takes in a scene. The constructor sets `bands`, and whichever other attributes differ."""

    bands: tuple[str, ...]
    """Common names, such as GREEN and SWIR_1, in the order that the model reads them."""
    frames = 1
    layout: tuple[str, ...] = SIX_BANDS
    """The order that is assumed for a file with as many unnamed bands."""
    band_major = False
    """Whether such a file holds all dates of one band, then all of the next."""
    means: Sequence[float] | None = None
    stds: Sequence[float] | None = None
    """Each band's reflectance statistics in training. None for a rule that depends only on band ratios."""
    raw_scale: float | None = None
    """For a model whose input is not reflectance: what the file's values are multiplied by."""
    least_value = -math.inf
    """For such a model: a band whose median is lower is on another scale."""
    is_index = False
    """Whether its logits are 0 and an index from -1 to 1, which `--threshold` then applies to."""
    per_pixel = False
    """Whether a pixel's result depends on that pixel alone, so that tiles need no overlap."""
    reads_decibels = False
    """Whether it takes calibrated radar, through its `filter_for` the scene. `--threshold` is then in decibels."""
    takes_coords = False
    trained_with_coords = False
    tile = DEFAULT_TILE
    """Set before `load`."""

    def filter_for(self, tiles: Iterable[NDArray[np.float32]], level: float | None) -> SceneFilter:
        """`tiles` are small, and from all over the scene. `level` is the user's threshold."""
        raise NotImplementedError

    def process_raster(self, raster: Raster) -> TileInput:
        import torch

        pixels = torch.as_tensor(raster.values, dtype=torch.float32)
        if self.means is not None and self.stds is not None:
            pixels = (pixels - torch.tensor(self.means).view(-1, 1, 1, 1)) / torch.tensor(self.stds).view(-1, 1, 1, 1)
        dates, location = (None if v is None else torch.tensor(v).float() for v in (raster.dates, raster.location))
        return TileInput(pixels, dates, location)

    def dummy_input(self) -> Raster:
        return Raster(np.full((len(self.bands), self.frames, self.tile, self.tile), 0.1, np.float32))

    def positions(self, processed: TileInput) -> int:
        return processed.pixels[0].numel()


class SegmentFamily(SceneReader, Segmenter):
    """For scenes. The constructor also sets `class_names`."""

    @abstractmethod
    def predict(self, tiles: Sequence[TileInput]) -> Tensor:
        """Tiles of one `form` -> (tiles, classes, height, width) logits."""


class PixelRule(SegmentFamily):
    """A formula on each pixel's bands. It has no weights and runs in NumPy, so torch is never imported."""

    per_pixel = True

    @abstractmethod
    def logits(self, bands: NDArray[np.float32]) -> NDArray[np.float32]:
        """(bands, height, width) -> (classes, height, width)."""

    def load(self, runtime: Runtime) -> None:
        """There is nothing to load."""

    def predict(self, tiles: Sequence[TileInput]) -> Tensor:
        import torch

        return torch.from_numpy(np.stack([self.logits(tile.pixels[:, 0].numpy()) for tile in tiles]))

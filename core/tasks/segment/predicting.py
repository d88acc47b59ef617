"""Running a batch of tiles through a family."""

from collections.abc import Iterator, Sequence
from functools import partial

from mmtool.core.compute.backends.base import Backend
from mmtool.core.compute.out_of_memory import TOO_LARGE, attempt, halved
from mmtool.core.errors import ItemError
from mmtool.core.rasters.tiling import Floats
from mmtool.core.registry.segment_family import SegmentFamily, TileInput


class Predictor:
    def __init__(self, family: SegmentFamily, backend: Backend, batch: int) -> None:
        self._family = family
        self._backend = backend
        self.batch = batch

    def logits(self, tiles: Sequence[TileInput]) -> Iterator[Floats | ItemError]:
        """When memory runs out, the batch size is halved and stays so.

        A tile that does not fit alone yields an error.
        """
        while tiles:
            batch = tiles[: self.batch]
            outputs = attempt(self._backend, partial(self._predict, batch))
            if outputs is None and len(batch) > 1:
                self.batch = halved(len(batch))
                continue
            yield from outputs or [ItemError(f"{TOO_LARGE}; use a smaller --tile")]
            tiles = tiles[len(batch) :]

    def _predict(self, tiles: Sequence[TileInput]) -> list[Floats | ItemError]:
        return list(self._family.predict(tiles).float().cpu().numpy())

"""Running a batch of tiles through a family."""

from collections.abc import Iterator, Sequence

from mmtool.core.compute.out_of_memory import TOO_LARGE, is_out_of_memory, note_halving
from mmtool.core.errors import ItemError
from mmtool.core.rasters.tiling import Floats
from mmtool.core.registry.segment_family import SegmentFamily, TileInput


class Predictor:
    def __init__(self, family: SegmentFamily, batch: int) -> None:
        self._family = family
        self.batch = batch

    def logits(self, tiles: Sequence[TileInput]) -> Iterator[Floats | ItemError]:
        """Out of memory, the batch is halved for good. A tile that fails alone gives an error."""
        while tiles:
            some = tiles[: self.batch]
            outputs: Sequence[Floats | ItemError] | None = None
            try:
                outputs = list(self._family.predict(some).float().cpu().numpy())
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            if outputs is None and len(some) > 1:
                self.batch = note_halving(len(some))
                continue
            yield from outputs or [ItemError(f"{TOO_LARGE}; use a smaller --tile")]
            tiles = tiles[len(some) :]

"""A layer's calibration statistics, and the quantizers fitted to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmtool.core.errors import MmtoolError
from mmtool.quant.formats import Quantizer, Range
from mmtool.quant.rope import NONE
from mmtool.quant.rotated import RotatedQuantizer
from mmtool.quant.settings import Scheme

AnyQuantizer = Quantizer | RotatedQuantizer


@dataclass(frozen=True)
class LayerStatistics:
    """Each pair is for the keys, then the values."""

    ranges: tuple[Range, Range]
    """The ranges of the tensors as they are cached, after RoPE."""
    moments: list[tuple[Tensor, Tensor]] | None = None
    """The mean and the deviation, before RoPE and without the first token.

    They are taken only for the rotated scheme.
    """
    ropes: tuple[str, ...] = (NONE, NONE)
    is_latent: bool = False
    """With latent attention, the "keys" are the latent and the "values" the rotary key."""

    def ranges_for(self, scheme: Scheme) -> tuple[Range, Range]:
        """Engines store a latent and its rotary key as one vector, under one fp8 scale."""
        if not (self.is_latent and scheme.format == "fp8"):
            return self.ranges
        largest = max(float(value_range.absmax.max()) for value_range in self.ranges)
        keys, values = (
            Range(torch.full_like(value_range.low, -largest), torch.full_like(value_range.low, largest))
            for value_range in self.ranges
        )
        return keys, values

    def quantizers(self, scheme: Scheme, layer: int) -> list[AnyQuantizer]:
        names = f"keys of layer {layer}", f"values of layer {layer}"
        if scheme.format == "int4" and any(value_range.low.shape[1] % 2 for value_range in self.ranges):
            raise MmtoolError("int4 needs an even head size.")
        if not scheme.is_rotated:
            return [Quantizer.fit(scheme, *pair) for pair in zip(self.ranges_for(scheme), names, strict=True)]
        assert self.moments
        parts = zip(self.moments, self.ropes, names, strict=True)
        return [RotatedQuantizer.fit(scheme.format, *moments, rope, name) for moments, rope, name in parts]

"""Operations that MPS lacks, in a form that runs on any device."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def e4m3_codes(values: Tensor) -> Tensor:
    """Convert float32 values within +-448 to e4m3 bit patterns, as int8."""
    if values.is_cpu or values.is_cuda:
        return values.to(torch.float8_e4m3fn).view(torch.int8)
    return e4m3_codes_by_arithmetic(values)


def e4m3_codes_by_arithmetic(values: Tensor) -> Tensor:
    bits = values.view(torch.int32)
    exponent = ((bits >> 23 & 0xFF) - 127).clamp_(min=-6)  # below 2 ** -6, the codes are evenly spaced
    eighths = (values.abs() * ((130 - exponent) << 23).view(torch.float32)).round_()  # times 2 ** (3 - exponent)
    # Rounding up to 16 eighths carries into the exponent by itself.
    return ((exponent + 6) * 8 + eighths.to(torch.int32) - (bits < 0) * 128).to(torch.int8)


class AdaptiveAveragePool(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cpu:
            return functional.adaptive_avg_pool2d(maps, self._side)
        down, across = (functional.adaptive_avg_pool1d(torch.eye(old), self._side).to(maps) for old in maps.shape[2:])
        return down.T @ maps @ across

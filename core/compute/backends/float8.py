"""Rounding to FP8 (e4m3) on any device. MPS has no such type before torch 2.15."""

import torch
from torch import Tensor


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

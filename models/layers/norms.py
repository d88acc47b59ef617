"""transformers' norm modules as the prologues of fused projections."""

from typing import Any

import torch
from torch import nn

from mmtool.core.compute.backends.ops import Prologue


def prologue_of(norm: Any, dtype: torch.dtype) -> Prologue:
    if isinstance(norm, nn.LayerNorm):
        return Prologue("layer_norm", norm.weight.detach().to(dtype), norm.bias.detach().to(dtype), norm.eps)
    weight = norm.weight.detach()
    if type(norm).__name__ == "Gemma3RMSNorm":  # Gemma 3 stores the weight minus one
        return Prologue("rms_norm", (1 + weight.float()).to(dtype), None, norm.eps)
    return Prologue("rms_norm", weight.to(dtype), None, norm.variance_epsilon)

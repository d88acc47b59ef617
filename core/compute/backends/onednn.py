"""Float products through oneDNN, on prepacked weights. This is the only module that calls torch's private operators.

torch's own product repacks the weights on every call, which can triple the time of a decoding step.
"""

import logging
import os
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

log = logging.getLogger(__name__)

_DECODING_ROWS = 64
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.04}
"""The error allowed, as a share of the largest output."""


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, usual_rows: int = 0) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=weight.dtype)  # transformers' models read their input's type from `weight`
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), usual_rows or _DECODING_ROWS)
        self._bias = None if bias is None else bias.detach().clone()

    def forward(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1])
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(flat, self._packed, self._bias, "none", (), "")
        return product.view(*rows.shape[:-1], -1)


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Whether oneDNN's operators exist here and agree with torch's. They have been tested only on x86."""
    if dtype not in _TOLERANCES or not torch.cpu.get_capabilities().get("avx2"):
        return False
    generator = torch.Generator().manual_seed(0)
    weight, bias, rows = (torch.randn(size, generator=generator).to(dtype) for size in [(96, 200), (96,), (70, 200)])
    expected = functional.linear(rows, weight, bias)
    with suppress(AttributeError, RuntimeError, TypeError):
        layer, allowed = PackedLinear(weight, bias), _TOLERANCES[dtype] * expected.abs().max()
        if all((layer(rows[:count]) - expected[:count]).abs().max() <= allowed for count in (1, 16, 70)):
            return True
    log.debug("oneDNN has no right product in %s here, so torch's own is used.", dtype)
    return False


def bfloat16_unit() -> str | None:
    """The hardware unit that multiplies bfloat16: "AMX", "AVX-512" or None. Respects oneDNN's instruction set cap."""
    flags = torch.cpu.get_capabilities()
    cap = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT").upper()
    allows_amx = cap in ("ALL", "DEFAULT") or "AMX" in cap
    if flags.get("amx_bf16") and allows_amx and torch.cpu._init_amx():  # a virtual machine can list AMX and withhold it
        return "AMX"
    return "AVX-512" if flags.get("avx512_bf16") and (allows_amx or cap.endswith(("BF16", "FP16"))) else None

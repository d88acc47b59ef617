"""Faster matrix products on CPUs. This is the only module that calls torch's private operators."""

import logging
from functools import cache

import torch
from torch import Tensor, nn

from mmtool.core.errors import describe

log = logging.getLogger(__name__)

_USUAL_ROWS = 64


class PackedLinear(nn.Module):
    """float32 weights laid out once for oneDNN. torch's own product does that on every call, which can triple the
    time of a decoding step."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
        self.bias = None if bias is None else bias.detach().clone()

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        return product


@cache
def _can_pack() -> bool:
    if torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return False
    try:
        return bool(PackedLinear(torch.ones(8, 8), None)(torch.ones(2, 8)).eq(8).all())
    except (AttributeError, RuntimeError) as error:
        log.warning("This torch cannot pack weights, so its slower float32 product is used: %s", describe(error))
        return False


def then_gelu(layer: nn.Module, rows: Tensor, approximate: str) -> Tensor:
    result: Tensor = torch.ops.aten.gelu_(layer(rows), approximate=approximate)
    return result


def speed_up_linears(model: nn.Module, precision: str) -> None:
    """Swap the model's float32 CPU linear layers for packed ones, in place."""
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear)]:
        for name in [name for name, _ in parent.named_children()]:  # by name, so that each old weight is freed at once
            layer = getattr(parent, name)
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32 and _can_pack():
                setattr(parent, name, PackedLinear(layer.weight, layer.bias))

"""Replacing torch's linear layers with a back end's."""

from collections.abc import Callable

from torch import Tensor, nn


def replace_linears(model: nn.Module, make: Callable[[Tensor, Tensor | None], nn.Module]) -> None:
    """`make` takes the weight and the bias."""
    # nn.MultiheadAttention reads its layers' weights directly, so they must stay.
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear | nn.MultiheadAttention)]:
        for name in [name for name, _ in parent.named_children()]:  # by name, so that each old weight is freed at once
            if type(layer := getattr(parent, name)) is nn.Linear:
                setattr(parent, name, make(layer.weight, layer.bias))

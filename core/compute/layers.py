"""Putting a back end's linear layers in the place of torch's own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends.int8 import Int8Linear

LinearFactory = Callable[[Tensor, Tensor | None], nn.Module]
"""Takes the weight and the bias."""


def fused_linear(layers: Sequence[nn.Linear], make: LinearFactory) -> nn.Module:
    """One product in place of several on the same input. The outputs lie side by side."""
    if len(layers) == 1:
        return make(layers[0].weight, layers[0].bias)
    biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
    return make(torch.cat([layer.weight for layer in layers]), torch.cat(biases) if biases else None)


def replace_linears(model: nn.Module, make: LinearFactory) -> None:
    # torch's own attention module reads its layers' weights itself.
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear | nn.MultiheadAttention)]:
        for name in [name for name, _ in parent.named_children()]:  # by name, so that each old weight is freed at once
            if type(layer := getattr(parent, name)) is nn.Linear:
                setattr(parent, name, make(layer.weight, layer.bias))


def calibrate_int8(layer: nn.Module, run: Callable[[], Tensor]) -> Tensor:
    """Call `run`, then make the layer's own linear layers int8, with the inputs that they got as examples."""
    inputs: dict[nn.Module, Tensor] = {}
    linears = {name: child for name, child in layer.named_children() if isinstance(child, nn.Linear)}
    for linear in linears.values():
        linear.register_forward_pre_hook(lambda module, arguments: inputs.update({module: arguments[0]}))
    result = run()
    for name, linear in linears.items():
        setattr(layer, name, Int8Linear(linear.weight, linear.bias, inputs.pop(linear)))
    return result

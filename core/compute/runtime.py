"""Where a model runs, and in which number format."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mmtool.core.compute.backends.base import STREAMED, Backend
from mmtool.core.compute.backends.devices import backend_for
from mmtool.core.compute.backends.ops import Ops


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    """float32, bfloat16, float16 or int8."""
    further_devices: tuple[torch.device, ...] = ()
    """For a model that is split by layers. Its input and its logits are on `device`."""
    kernels: str | None = None
    """The int8 kernel set, or None for the best available. Sets round differently, so a table uses only one."""
    backend: Backend = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "backend", backend_for(*self.devices))

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return self.device, *self.further_devices

    @property
    def device_names(self) -> str:
        return ", ".join(map(str, self.devices))

    @property
    def dtype(self) -> torch.dtype:
        """The type of the activations."""
        dtype: torch.dtype = torch.float32 if self.precision == "int8" else getattr(torch, self.precision)
        return dtype

    @property
    def saves_memory(self) -> bool:
        """Whether no float32 copy of a linear layer's weights may be held: in int8, and in its streamed reference."""
        return self.precision == "int8" or self.kernels == STREAMED

    @property
    def packs(self) -> bool:
        """Whether linear layers take their weights in any stored type, and keep them in a form of their own."""
        return self.saves_memory or self.backend.packs(self.dtype)

    @property
    def ops(self) -> Ops:
        """The operations that fused layers are built from."""
        return self.backend.ops(self.precision, self.kernels)

    def send(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device."""
        return self.backend.send(tensor)

    def linear(self, weight: Tensor, bias: Tensor | None = None, *, rows: int = 0) -> nn.Module:
        """A linear layer in this precision, on the fastest kernel. Give `rows` if every call will have that many."""
        return self.ops.linear(weight, bias, rows)


def replace_linears(model: nn.Module, make: Callable[[Tensor, Tensor | None], nn.Module]) -> None:
    """`make` takes the weight and the bias."""
    # nn.MultiheadAttention reads its layers' weights directly, so they must stay.
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear | nn.MultiheadAttention)]:
        for name in [name for name, _ in parent.named_children()]:  # by name, so that each old weight is freed at once
            if type(layer := getattr(parent, name)) is nn.Linear:
                setattr(parent, name, make(layer.weight, layer.bias))

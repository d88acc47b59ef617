"""Convolutions as matrix products over channels-last maps, so that they can run on a back end's int8 kernels."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from mmtool.core.compute.backends.ops import Ops, Prologue, plain_linear

MakeLinear = Callable[[Tensor, Tensor | None], nn.Module]


class RowwiseConvolution(nn.Module):
    """A product for each row of the kernel, summed. The map keeps its size.

    In channels-last memory, the pixels under one row of the kernel lie side by side, so im2col needs no copy.
    """

    def __init__(self, layer: nn.Conv2d, make: MakeLinear) -> None:
        super().__init__()
        rows = layer.weight.permute(2, 0, 3, 1).flatten(2)
        self.rows = nn.ModuleList(make(row, None if index else layer.bias) for index, row in enumerate(rows))

    def forward(self, maps: Tensor) -> Tensor:
        (batch, channels, height, width), side = maps.shape, len(self.rows)
        padded = functional.pad(maps.permute(0, 2, 3, 1), (0, 0, *[side // 2] * 4)).contiguous()
        line, plane = padded.shape[2], padded.shape[1] * padded.shape[2]
        windows = padded.view(-1).unfold(0, side * channels, channels)
        count = len(windows) - (side - 1) * line  # this includes windows that wrap around an edge, which go unused
        total: Tensor = self.rows[0](windows[:count])
        for index in range(1, side):
            total = self.rows[index](windows[index * line :][:count], total)
        step = total.stride(0)
        return total.as_strided((batch, total.shape[1], height, width), (plane * step, 1, line * step, step))


class SubpixelConvolution(nn.Module):
    """A transposed convolution whose stride is its size: one product gives all the pixels that a pixel becomes."""

    def __init__(self, layer: nn.ConvTranspose2d, make: MakeLinear) -> None:
        super().__init__()
        self._side = side = layer.stride[0]
        bias = None if layer.bias is None else layer.bias.repeat(side**2)
        self.product = make(layer.weight.permute(2, 3, 1, 0).flatten(0, 2), bias)

    def forward(self, maps: Tensor) -> Tensor:
        (batch, _, height, width), side = maps.shape, self._side
        blocks: Tensor = self.product(maps.permute(0, 2, 3, 1)).view(batch, height, width, side, side, -1)
        return blocks.transpose(2, 3).reshape(batch, height * side, width * side, -1).permute(0, 3, 1, 2)


def replace_convolutions(model: nn.Module, ops: Ops) -> None:
    """Replace the convolutions that `RowwiseConvolution` or `SubpixelConvolution` can express."""

    def make(weight: Tensor, bias: Tensor | None) -> nn.Module:
        return ops.projection([plain_linear(weight, bias, ops.dtype)], Prologue())

    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or (layer.groups, layer.dilation) != (1, (1, 1)):
                continue
            side = layer.kernel_size[0]
            shape = layer.kernel_size, layer.stride, layer.padding
            if isinstance(layer, nn.Conv2d) and side % 2 and shape == ((side, side), (1, 1), (side // 2, side // 2)):
                setattr(parent, name, RowwiseConvolution(layer, make))
            elif isinstance(layer, nn.ConvTranspose2d) and shape == ((side, side), (side, side), (0, 0)):
                setattr(parent, name, SubpixelConvolution(layer, make))

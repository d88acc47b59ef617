"""Faster kernels for CPUs, mostly oneDNN's. This is the only module that calls torch's private operators."""

import logging
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mmtool.core.errors import describe

log = logging.getLogger(__name__)

_USUAL_ROWS = 64
_MIXED_CHANNELS = 32
_CHUNK_VALUES = 1 << 19
_LARGEST_STEP = torch.tensor(127.0)
_TO_LAST_BITS = torch.tensor(2.0**23 + 128)
"""Past 2^23 a float's last bits are its rounded value. Reading them is ten times quicker than torch's cast."""
_LEAST_PEAK = 1e-30
_POINTWISE = ([1, 1], [0, 0], [1, 1], 1)
"""Stride, padding, dilation and groups."""
_PLAIN = ([0, 0], [1, 1], [1, 1], 1)
"""The float32 operators take the padding first."""


class PackedLinear(nn.Module):
    """float32 weights laid out once for oneDNN. torch's own product does that on every call, which can triple the
    time of a decoding step."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
        self.bias = None if bias is None else bias.detach().clone()

    def forward(self, rows: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, self.weight, self.bias, "none", [], "")
        return product


class ConvolvedLinear(nn.Module):
    """The same as a 1 x 1 convolution, for which oneDNN's AVX2 kernel is a tenth faster.

    Its layout suits one `count` of rows. With another, every call may lay the weights out again, which is slow.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, count: int) -> None:
        super().__init__()
        image = [1, weight.shape[1], 1, count]
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(weight.detach()[:, :, None, None], *_PLAIN, image)
        self.bias = None if bias is None else bias.detach().clone()

    def forward(self, rows: Tensor) -> Tensor:
        image = _as_image(rows.reshape(-1, rows.shape[-1]).contiguous())
        maps: Tensor = torch.ops.mkldnn._convolution_pointwise(image, self.weight, self.bias, *_PLAIN, "none", [], "")
        return maps.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


class Int8Linear(nn.Module):
    """int8 weights with a scale for each output, and inputs with a scale for each row, so no row affects another.

    A few huge channels would take up a row's whole range. So inputs and weights are both turned by an orthogonal
    matrix, which leaves their product as it is and spreads each channel over its neighbours. Given `examples` of the
    input, each channel's usual value moves into the bias, and the input and the weights share what size is left.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, examples: Tensor | None = None) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # transformers' models read the type and the device of their input off this
        weight, (self._outputs, self._width) = weight.detach(), weight.shape
        self._mixed = math.gcd(self._width, _MIXED_CHANNELS)
        self._turned = PackedLinear(_hadamard(self._mixed), None).forward
        centre = balance = None
        if examples is not None:
            examples = examples.flatten(0, -2)
            centre = _centre(examples)
            balance = _balance(examples - centre, weight)
            bias = (weight * centre).sum(1) + (0 if bias is None else bias)
        self._centre, self._balance, self._bias = centre, balance, None if bias is None else bias.detach().clone()
        parts = torch.split(weight, _CHUNK_VALUES // self._width + 1)
        chunks = [self._quantized(rows.float() if balance is None else rows / balance) for rows in parts]
        steps, scales, sums = (torch.cat(own) for own in zip(*chunks, strict=True))
        # As a 1 x 1 convolution, because with AVX2 oneDNN's matrix product lays the weights out again on every call.
        usual = [1, self._width, 1, _USUAL_ROWS]
        packed = torch.ops.onednn.qconv_prepack(steps[:, :, None, None], scales, 1.0, 0, *_POINTWISE, usual)
        unshift = -128 * sums * scales  # the input is stored with 128 added
        zeros = torch.zeros(len(weight), dtype=torch.long)
        self._operands: tuple[Any, ...] = (
            1.0,
            0,
            packed,
            scales,
            zeros,
            unshift,
            *_POINTWISE,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )

    def forward(self, rows: Tensor) -> Tensor:
        evened = rows if self._centre is None or self._balance is None else (rows - self._centre).mul_(self._balance)
        turned = self._turned(evened.reshape(-1, self._mixed)).view(-1, self._width)
        scales = torch.maximum(turned.amax(1, keepdim=True), turned.amin(1, keepdim=True).neg_())
        scales.clamp_(min=_LEAST_PEAK).div_(_LARGEST_STEP)
        steps = turned.div_(scales).add_(_TO_LAST_BITS).view(torch.int32).to(torch.uint8)
        maps = torch.ops.onednn.qconv_pointwise.default(_as_image(steps), *self._operands)
        product: Tensor = maps.permute(0, 2, 3, 1).reshape(-1, self._outputs).mul_(scales)
        return (product if self._bias is None else product.add_(self._bias)).view(*rows.shape[:-1], self._outputs)

    def _quantized(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Without VNNI, two neighbouring products are added in 16 bits. That is exact as long as the two weights add
        # up to at most 128, which costs less than the usual remedy of 7-bit weights.
        turned = self._turned(rows.reshape(-1, self._mixed)).view(len(rows), -1)
        pairs = turned[:, :-1:2] + turned[:, 1::2]
        scales = torch.maximum(turned.abs().amax(1), pairs.abs_().amax(1)).clamp_(min=_LEAST_PEAK).div_(127)
        steps = turned.div_(scales[:, None]).round_().to(torch.int8)
        return steps, scales, steps.sum(1)


def _as_image(rows: Tensor) -> Tensor:
    """One line of pixels, with the channels last in memory."""
    count, width = rows.shape
    return rows.as_strided((1, width, 1, count), (rows.numel(), 1, rows.numel(), width))


def _centre(examples: Tensor) -> Tensor:
    """Without the largest rows, since a few positions can be hundreds of times larger than the rest."""
    sizes = examples.norm(dim=1)
    return examples[sizes <= 3 * sizes.median()].mean(0)


def _balance(examples: Tensor, weight: Tensor) -> Tensor:
    """Factors for the input's channels."""
    inputs, weights = nn.functional.normalize(examples).square().sum(0), weight.square().sum(0)
    ratio = (weights + 0.01 * weights.mean() + 1e-30) / (inputs + 0.01 * inputs.mean() + 1e-30)
    return (ratio / ratio.median()).pow(0.25)


@cache
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(size // 2))


@cache
def _can_pack() -> bool:
    if torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return False
    try:
        layers = PackedLinear(torch.ones(8, 8), None), ConvolvedLinear(torch.ones(8, 8), None, 2)
        return all(layer(torch.ones(2, 8)).eq(8).all() for layer in layers)
    except (AttributeError, RuntimeError) as error:
        log.warning("This torch cannot pack weights, so its slower float32 product is used: %s", describe(error))
        return False


@cache
def why_no_int8(device_type: str) -> str | None:
    """None where the int8 product is there, and gives right answers at the ends of its range."""
    if device_type != "cpu" or not torch.cpu.get_capabilities().get("avx2"):
        return "it needs an x86 CPU with AVX2"
    generator = torch.Generator().manual_seed(0)
    weight, rows = (torch.randn(size, 256, generator=generator) for size in (64, 32))
    rows = (rows.sign().view(-1, _MIXED_CHANNELS) @ _hadamard(_MIXED_CHANNELS)).view_as(rows)  # turns into +-1
    try:
        error = (Int8Linear(weight, None)(rows) - rows @ weight.T).abs().max()
    except (AttributeError, RuntimeError) as failure:
        return f"this torch lacks the operators ({describe(failure)})"
    return None if error < 1 else "this CPU's int8 product gave wrong answers"


def fast_linear(weight: Tensor, bias: Tensor | None, precision: str | None, rows: int = 0) -> nn.Module:
    """With no `precision` the layer is a plain one, in float32. Give `rows` if every call will have that many."""
    if precision == "int8" and weight.shape[1] > 1:  # it converts the weights by parts, as a head can be huge
        return Int8Linear(weight, None if bias is None else bias.float())
    if precision in (None, "int8", "float32"):
        weight, bias = weight.float(), None if bias is None else bias.float()
    if precision and weight.is_cpu and weight.dtype == torch.float32 and _can_pack():
        convolve = rows and torch.backends.cpu.get_cpu_capability() == "AVX2"
        return ConvolvedLinear(weight, bias, rows) if convolve else PackedLinear(weight, bias)
    plain = nn.Linear(1, 1, bias is not None, device="meta")
    plain.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        plain.bias = nn.Parameter(bias, requires_grad=False)
    return plain


def fused_linear(layers: list[nn.Linear], precision: str | None, rows: int = 0) -> nn.Module:
    """One product in place of several on the same input. The outputs lie side by side."""
    biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
    weight = torch.cat([layer.weight for layer in layers])
    return fast_linear(weight, torch.cat(biases) if biases else None, precision, rows)


def speed_up_linears(model: nn.Module, precision: str) -> None:
    """Swap the model's linear layers for faster ones, in place."""
    # torch's own attention module reads its layers' weights itself.
    for parent in [module for module in model.modules() if not isinstance(module, nn.Linear | nn.MultiheadAttention)]:
        for name in [name for name, _ in parent.named_children()]:  # by name, so that each old weight is freed at once
            if type(layer := getattr(parent, name)) is nn.Linear:
                setattr(parent, name, fast_linear(layer.weight, layer.bias, precision))


def quantize_on_the_way(layer: nn.Module, run: Callable[[], Tensor]) -> Tensor:
    """Call `run`, then make the layer's own linear layers int8, with the inputs that they got as examples."""
    inputs: dict[nn.Module, Tensor] = {}
    linears = {name: child for name, child in layer.named_children() if isinstance(child, nn.Linear)}
    for linear in linears.values():
        linear.register_forward_pre_hook(lambda module, arguments: inputs.update({module: arguments[0]}))
    result = run()
    for name, linear in linears.items():
        setattr(layer, name, Int8Linear(linear.weight, linear.bias, inputs.pop(linear)))
    return result


def rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """On a CPU, torch's own takes eight calls and several copies."""
    if not rows.is_cpu or rows.dtype != torch.float32:
        return nn.functional.rms_norm(rows, rows.shape[-1:], weight, epsilon)
    sizes = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).numpy()
    return (rows * torch.from_numpy(1 / np.sqrt(sizes * sizes / rows.shape[-1] + epsilon))).mul_(weight)


def gelu_in_place(rows: Tensor, approximate: str) -> Tensor:
    if approximate == "none" or not rows.is_cpu or rows.dtype != torch.float32:
        result: Tensor = torch.ops.aten.gelu_(rows, approximate=approximate)
        return result
    # The same function through a sigmoid, because torch's tanh is three times slower on AVX2.
    slope = 2 * math.sqrt(2 / math.pi)
    for part in torch.split(rows.view(-1), _CHUNK_VALUES):
        part.mul_(torch.addcmul(part.new_tensor(slope), part, part, value=0.044715 * slope).mul_(part).sigmoid_())
    return rows

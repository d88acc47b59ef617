"""Faster layers for CPUs."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from mmtool.core.compute.backends import onednn
from mmtool.core.compute.backends.kernels import Product, plain_kernel
from mmtool.core.compute.backends.selection import KernelChoice, TunedProduct
from mmtool.core.compute.backends.trials import Shape, keeps_up

ANY_ROWS = (1, 16, 64, 384)
"""One row, two decoding batches and a prefill."""
_MIN_TUNED_WEIGHTS = 1 << 16
_MIXED_CHANNELS = 32
_CHUNK_VALUES = 1 << 19
_LARGEST_STEP = torch.tensor(127.0)
_TO_LAST_BITS = torch.tensor(2.0**23 + 128)
"""Past 2^23 a float's last bits are its rounded value. Reading them is ten times quicker than torch's cast."""
_LEAST_PEAK = 1e-30


@cache
def _choice(shape: Shape, rows: tuple[int, ...], threads: int) -> KernelChoice:
    return KernelChoice(onednn.KERNELS.get(shape.dtype, ()), shape, rows)


def _product(weight: Tensor, rows: Sequence[int]) -> Product:
    if weight.numel() < _MIN_TUNED_WEIGHTS or min(weight.shape) < 16:
        return plain_kernel(weight.dtype).pack(weight, 0)
    return TunedProduct(
        weight, _choice(Shape(len(weight), weight.shape[1], weight.dtype), tuple(rows), torch.get_num_threads())
    )


def time_against_float32(dtype: torch.dtype) -> float:
    """A typical layer's time in this type over its time in float32; infinite if it is slower at any row count."""
    own, exact = (
        _choice(Shape(4096, 1024, kind), ANY_ROWS, torch.get_num_threads()) for kind in (dtype, torch.float32)
    )
    pairs = [(own.seconds(rows), exact.seconds(rows)) for rows in ANY_ROWS]
    return fmean(a / b if keeps_up(a, b) else math.inf for a, b in pairs)


class PackedLinear(nn.Module):
    def __init__(self, product: Product, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype)
        self._product, self._bias = product, None if bias is None else bias.detach().clone()

    def forward(self, rows: Tensor) -> Tensor:
        return self._product(rows.reshape(-1, rows.shape[-1]), self._bias).view(*rows.shape[:-1], -1)


class Int8Linear(nn.Module):
    """int8 weights with a scale for each output, and inputs with a scale for each row, so no row affects another.

    A few huge channels would take up a row's whole range. So inputs and weights are both turned by an orthogonal
    matrix, which leaves their product as it is and spreads each channel over its neighbours. Given `examples` of the
    input, each channel's usual value moves into the bias, and the input and the weights share what size is left.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, examples: Tensor | None = None, rows: Sequence[int] = ANY_ROWS
    ) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # transformers' models read the type and the device of their input off this
        weight, (self._outputs, self._width) = weight.detach(), weight.shape
        self._mixed = math.gcd(self._width, _MIXED_CHANNELS)
        self._turned = _hadamard(self._mixed).T.contiguous().__rmatmul__
        centre = balance = None
        if examples is not None:
            examples = examples.flatten(0, -2)
            centre = _centre(examples)
            balance = _balance(examples - centre, weight)
            bias = (weight * centre).sum(1) + (0 if bias is None else bias)
        self._centre, self._balance, self._bias = centre, balance, None if bias is None else bias.detach().clone()
        parts = torch.split(weight, _CHUNK_VALUES // self._width + 1)
        chunks = [self._quantized(part.float() if balance is None else part / balance) for part in parts]
        steps, scales, sums = (torch.cat(own) for own in zip(*chunks, strict=True))
        self._product, self._scales = _product(steps, rows), scales
        self._unshift = -128 * sums * scales  # the input is stored with 128 added

    def forward(self, rows: Tensor) -> Tensor:
        evened = rows if self._centre is None or self._balance is None else (rows - self._centre).mul_(self._balance)
        turned = self._turned(evened.reshape(-1, self._mixed)).view(-1, self._width)
        scales = torch.maximum(turned.amax(1, keepdim=True), turned.amin(1, keepdim=True).neg_())
        scales.clamp_(min=_LEAST_PEAK).div_(_LARGEST_STEP)
        steps = turned.div_(scales).add_(_TO_LAST_BITS).view(torch.int32).to(torch.uint8)
        product = self._product(steps, self._scales).add_(self._unshift).mul_(scales)
        return (product if self._bias is None else product.add_(self._bias)).view(*rows.shape[:-1], self._outputs)

    def _quantized(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Without VNNI, two neighbouring products are added in 16 bits. That is exact as long as the two weights add
        # up to at most 128, which costs less than the usual remedy of 7-bit weights.
        turned = self._turned(rows.reshape(-1, self._mixed)).view(len(rows), -1)
        pairs = turned[:, :-1:2] + turned[:, 1::2]
        scales = torch.maximum(turned.abs().amax(1), pairs.abs_().amax(1)).clamp_(min=_LEAST_PEAK).div_(127)
        steps = turned.div_(scales[:, None]).round_().to(torch.int8)
        return steps, scales, steps.sum(1)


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


def why_no_int8(device_type: str) -> str | None:
    if device_type != "cpu":
        return "it is for CPUs"
    return None if time_against_float32(torch.int8) < 0.9 else "no int8 kernel is both right and fast on this CPU"


def fast_linear(weight: Tensor, bias: Tensor | None, precision: str | None, rows: int = 0) -> nn.Module:
    """With no `precision` the layer is a plain one, in float32. Give `rows` if every call will have that many."""
    row_counts = (rows,) if rows else ANY_ROWS
    if precision == "int8" and weight.shape[1] > 1:  # it converts the weights by parts, as a head can be huge
        return Int8Linear(weight, None if bias is None else bias.float(), None, row_counts)
    if precision in (None, "int8", "float32"):
        weight, bias = weight.float(), None if bias is None else bias.float()
    if precision and weight.is_cpu and weight.dtype in onednn.KERNELS:
        return PackedLinear(_product(weight.detach(), row_counts), bias, weight.dtype)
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

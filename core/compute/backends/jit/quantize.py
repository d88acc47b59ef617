"""Quantizing to int8, with all that comes before it fused in: a norm or an activation, smoothing, and the rotation.

The rotation is a fast Walsh-Hadamard transform on blocks of 64 channels, without its factor of 1/8. The weights' scales
make up for both sides.
"""

import math
from collections.abc import Callable

from mmtool.core.compute.backends.jit.compiler import Bytes, Float, Floats, Int, Words
from mmtool.core.compute.backends.jit.language import F16, F32, I8, I16, I32, Builder, Pointer, Value, Variable
from mmtool.core.compute.backends.jit.matmul import BLOCK

LEAST_PEAK = 1e-30
_LOG2_E = math.log2(math.e)


def _times_sigmoid(x: Value, negated_log2_argument: Value) -> Value:
    return x / (negated_log2_argument.exp2() + 1.0)


def _gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return _times_sigmoid(x, (x * x).fma(0.044715 * slope, slope) * x)


def _gelu(x: Value) -> Value:
    """The normal distribution's logit is fitted by an odd polynomial. The result is within 3e-5."""
    square = (x * x).min(50.0)
    return _times_sigmoid(
        x, square.fma(0.00070303 * _LOG2_E, -0.07401129 * _LOG2_E).fma(square, -1.59501577 * _LOG2_E) * x
    )


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": _gelu,
    "gelu_pytorch_tanh": _gelu_tanh,
    "quick_gelu": lambda x: _times_sigmoid(x, x * (-1.702 * _LOG2_E)),
    "silu": lambda x: _times_sigmoid(x, x * -_LOG2_E),
}


def _rotated(k: Builder, block: list[Value]) -> list[Value]:
    for distance in (1 << step for step in range(k.lanes.bit_length() - 1)):
        signs = k.vector([-1.0 if lane & distance else 1.0 for lane in range(k.lanes)])
        block = [vector.fma(signs, vector.swapped(distance)) for vector in block]
    for distance in (1 << step for step in range(len(block).bit_length() - 1)):
        block = [
            block[i ^ distance] - block[i] if i & distance else block[i] + block[i ^ distance]
            for i in range(len(block))
        ]
    return block


def _rotate_row(k: Builder, read: Callable[[Value], Value], row: Pointer, size: Value, *, pairs: bool = False) -> Value:
    """Rotate into `row`. Returns the peak magnitude (NaN if any is NaN). `pairs` also counts sums of neighbours."""
    peak = Variable(k.vector(LEAST_PEAK).bits_as(I32))  # as integers, so that NaN is the largest
    for start in k.range(0, size, BLOCK):
        places = [start + offset for offset in range(0, BLOCK, k.lanes)]
        for place, vector in zip(places, _rotated(k, [read(place) for place in places]), strict=True):
            row.store(place, vector)
            for candidate in [vector, vector + vector.swapped(1)] if pairs else [vector]:
                peak.value = peak.value.max(abs(candidate).bits_as(I32))
    return peak.value.largest().bits_as(F32)


def quantize_rows(
    k: Builder,
    source: Floats,
    gains: Floats,
    shifts: Floats,
    codes: Bytes,
    scales: Floats,
    rows: Int,
    stride: Int,
    width: Int,
    size: Int,
    epsilon: Float,
    *,
    function: str,
    gated: bool,
) -> None:
    """codes = zero code + rotated(function(source) x gains + shifts) / scale, with a scale for each row.

    `size` is `width` padded. With `gated`, a row is twice as wide, and its second half multiplies the function.
    """
    rotated = k.scratch(F32, size)
    for index in k.shared(rows):
        row = source + index * stride
        normalise = (
            _normaliser(k, row, width, epsilon, function == "layer_norm") if function.endswith("_norm") else None
        )

        def read(place: Value, row: Pointer = row, normalise: Callable[[Value], Value] | None = normalise) -> Value:
            value = row.load(place, width)
            if apply := normalise or ACTIVATIONS.get(function):
                value = apply(value)
            if gated:
                value *= (row + width).load(place, width)
            return value.fma(gains.load(place), shifts.load(place))

        peak = _rotate_row(k, read, rotated, size)
        scales[index] = peak / 127.0
        inverse = k.vector(127.0) / peak
        for place in k.range(0, size, k.lanes):
            (codes + index * size).store(place, ((rotated.load(place) * inverse).rounded() + k.target.zero_code).to(I8))


def _normaliser(k: Builder, row: Pointer, width: Value, epsilon: Value, centres: bool) -> Callable[[Value], Value]:
    total, squares, count = Variable(k.vector(0.0)), Variable(k.vector(0.0)), width.to(F32)
    for place in k.range(0, width, k.lanes) if centres else ():
        total.value += row.load(place, width)
    mean = total.value.sum() / count
    for place in k.range(0, width, k.lanes):
        value = k.select(k.before(place, width), row.load(place, width) - mean, 0.0)
        squares.value = value.fma(value, squares.value)
    inverse = k.vector(1.0) / (squares.value.sum() / count + epsilon).sqrt()
    return lambda value: (value - mean) * inverse


def pack_weights(
    k: Builder,
    source: Bytes,
    gains: Floats,
    means: Floats,
    panels: Words,
    zero_points: Words,
    scales: Floats,
    bias: Floats,
    first: Int,
    rows: Int,
    width: Int,
    size: Int,
    *,
    stored_as: str,
) -> None:
    """Quantize rotated(source x gains) by rows, into the panels from output `first` on. Adds source @ means to bias."""
    element = {"float32": F32, "float16": F16, "bfloat16": I16}[stored_as]
    rotated, codes, panel = k.scratch(F32, size), k.scratch(I8, size), k.target.panel
    padded_row = k.scratch(element, size)
    for place in k.range(0, size, k.lanes):
        padded_row.store(place, k.vector(0, element))
    for index in k.shared(rows):
        output, product = first + index, Variable(k.vector(0.0))
        padded_row.copy_from(source.of(element) + index * width, width)

        def read(place: Value, product: Variable = product) -> Value:
            value = (
                (padded_row.load(place).to(I32) << 16).bits_as(F32)
                if element == I16
                else padded_row.load(place).to(F32)
            )
            product.value = value.fma(means.load(place), product.value)
            return value * gains.load(place)

        # Without VNNI, `vpmaddubsw` adds two neighbouring products in 16 bits. That cannot saturate as long as the two
        # weights add up to at most 128, which costs less than the usual remedy of 7-bit weights.
        peak = _rotate_row(k, read, rotated, size, pairs=k.target.saturates)
        inverse, total = k.vector(127.0) / peak, Variable(k.vector(0, I32))
        for place in k.range(0, size, k.lanes):
            steps = (rotated.load(place) * inverse).rounded()
            total.value += steps
            codes.store(place, steps.to(I8))
        column = panels + output // panel * (size // 4 * panel) + output % panel
        for word in k.range(size // 4):
            column[word * panel] = codes.of(I32)[word]
        zero_points[output], scales[output] = total.value.sum() * k.target.zero_code, peak / (127.0 * BLOCK)
        bias[output] += product.value.sum()

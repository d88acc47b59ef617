"""Bidirectional attention for vision towers, in 16-bit integers with the softmax fused in.

int16 products run at up to twice the rate of float32, and their 11 to 13 bits are finer than bfloat16's 8.
A head's keys and values are quantized and packed once. Then a few queries at a time get their scores, softmax and
weighted sum, without leaving the cache.
"""

import math

import torch
from torch import Tensor

from mmtool.core.compute.backends.jit.compiler import Float, Floats, Int, Words, compiled
from mmtool.core.compute.backends.jit.instructions import coarse_exp2, dot_int16
from mmtool.core.compute.backends.jit.language import F32, I16, I32, Builder, Pointer, Value, Variable
from mmtool.core.compute.backends.jit.matmul import padded, register_tile
from mmtool.core.compute.backends.jit.quantize import LEAST_PEAK
from mmtool.core.compute.backends.jit.targets import Target

_WEIGHT_BITS, _LARGEST_VALUE, _KEYS_AT_ONCE = 13, 1023.0, 256
"""Chosen so that the sum of `_KEYS_AT_ONCE` products of a softmax weight and a value fits in an int32."""
_ROWS_AHEAD = 8


def attend(target: Target, mixed: Tensor, heads: int, scale: float, result: Tensor) -> None:
    """`mixed` is (positions, queries | keys | values), and `result` a dense (positions, heads, padded head size)."""
    count, size = len(mixed), mixed.shape[1] // 3 // heads
    width, length = result.shape[2], padded(count)
    assert result.is_contiguous()
    assert result.shape == (count, heads, padded(size, 16))
    words = length * (width + 1 + 2 * target.tile_rows)
    scratch = torch.empty(torch.get_num_threads(), words, dtype=torch.int32)
    compiled(attention, target, size=size)(mixed, result, scratch, words, mixed.stride(0), count, length, heads, scale)


def attention(
    k: Builder,
    mixed: Floats,
    result: Floats,
    scratch: Words,
    scratch_words: Int,
    stride: Int,
    count: Int,
    length: Int,
    heads: Int,
    scale: Float,
    *,
    size: int,
) -> None:
    """`length` is `count` padded."""
    tile_rows, panel, width = k.target.tile_rows, k.target.panel, padded(size, 16)
    queries, value_scales = k.scratch(I16, tile_rows * width), k.scratch(F32, width)
    factors, sums = k.scratch(F32, tile_rows), k.scratch(F32, tile_rows * width)
    for head in k.shared(heads):
        keys = scratch + k.share * scratch_words
        values, key_scales = keys + length * width // 2, (keys + length * width).of(F32)
        scores = key_scales + length
        weights = (scores + length * tile_rows).of(I16)
        _pack_keys(k, mixed + (heads + head) * size, stride, count, length, size, queries, keys, key_scales)
        _pack_values(k, mixed + (2 * heads + head) * size, stride, count, length, size, values, value_scales)
        for first in k.range(0, count, tile_rows):
            for row in k.range(tile_rows):
                source = mixed + (first + row).min(count - 1) * stride + head * size
                _prefetch(source + tile_rows * stride, size)
                _prefetch(result + ((first + row) * heads + head) * width, size)
                factors[row] = _quantize(k, source, size, queries + row * width) * scale * math.log2(math.e)
            for start in k.range(0, length, panel):
                rows = [(queries + row * width).of(I32) for row in range(tile_rows)]
                tile = register_tile(k, dot_int16, rows, keys + start * (width // 2), width // 2, k.target.tile_vectors)
                for tile_row, row_sums in enumerate(tile):
                    for at, total in zip(range(0, panel, k.lanes), row_sums, strict=True):
                        scores.store(length * tile_row + start + at, total.to(F32) * key_scales.load(start + at))
            for row in k.range(tile_rows):
                factors[row] = _softmax(k, scores + row * length, count, length, factors[row], weights + row * length)
            _weighted_sums(k, weights, values, length, width, sums)
            for row in k.range((count - first).min(tile_rows)):
                for at in range(0, width, k.lanes):
                    value = sums.load(row * width + at) * value_scales.load(at) / factors[row]
                    result.store(((first + row) * heads + head) * width + at, value)


def _prefetch(row: Pointer, size: int) -> None:
    """A head's rows lie pages apart, which the CPU's own prefetcher does not follow."""
    for at in range(0, size, 16):
        row.prefetch(at)


def _channels(k: Builder, row: Pointer, size: int) -> list[Value]:
    return [row.load(at, size if at + k.lanes > size else None) for at in range(0, padded(size, 16), k.lanes)]


def _quantize(k: Builder, row: Pointer, size: int, codes: Pointer) -> Value:
    """Quantize a query or a key to the most bits for which their dot product fits in an int32. Returns the scale."""
    largest, vectors = float(math.isqrt(2**31 // size) - 1), _channels(k, row, size)
    peaks = k.vector(LEAST_PEAK)
    for vector in vectors:
        peaks = peaks.max(abs(vector))
    peak = peaks.largest()
    inverse = k.vector(largest) / peak
    for number, vector in enumerate(vectors):
        codes.store(number * k.lanes, (vector * inverse).rounded().to(I16))
    return peak / largest


def _pack_keys(
    k: Builder,
    source: Pointer,
    stride: Value,
    count: Value,
    length: Value,
    size: int,
    codes: Pointer,
    keys: Pointer,
    scales: Pointer,
) -> None:
    """The last key fills the padding too, so that the padding cannot raise a row's largest score."""
    panel, words = k.target.panel, padded(size, 16) // 2
    for key in k.range(length):
        _prefetch(source + (key + _ROWS_AHEAD) * stride, size)
        scales[key] = _quantize(k, source + key.min(count - 1) * stride, size, codes)
        column = keys + key // panel * (words * panel) + key % panel
        for word in k.range(words):
            column[word * panel] = codes.of(I32)[word]


def _value_panels(k: Builder, width: int) -> list[tuple[int, int]]:
    """Each value panel's first channel and its number of registers."""
    return [(at, min(k.target.panel, width - at) // k.lanes) for at in range(0, width, k.target.panel)]


def _pack_values(
    k: Builder, source: Pointer, stride: Value, count: Value, length: Value, size: int, values: Pointer, scales: Pointer
) -> None:
    """Quantize and pack the values per channel. A word holds two positions a register apart, as in `_softmax`."""
    width = padded(size, 16)
    peaks = [Variable(k.vector(LEAST_PEAK)) for _ in range(width // k.lanes)]
    for position in k.range(count):
        _prefetch(source + (position + _ROWS_AHEAD) * stride, size)
        for peak, vector in zip(peaks, _channels(k, source + position * stride, size), strict=True):
            peak.value = peak.value.max(abs(vector))
    inverses = [k.vector(_LARGEST_VALUE) / peak.value for peak in peaks]
    for number, peak in enumerate(peaks):
        scales.store(number * k.lanes, peak.value / _LARGEST_VALUE)
    for pair in k.range(length // 2):
        first = pair + pair // k.lanes * k.lanes
        sides = [_channels(k, source + (first + step).min(count - 1) * stride, size) for step in (0, k.lanes)]
        for at, vectors in _value_panels(k, width):
            for register in range(vectors):
                index = at // k.lanes + register
                low, high = ((side[index] * inverses[index]).rounded() for side in sides)
                values.store(length // 2 * at + (pair * vectors + register) * k.lanes, low & 0xFFFF | high << 16)


def _softmax(k: Builder, scores: Pointer, count: Value, length: Value, factor: Value, weights: Pointer) -> Value:
    """Write the softmax as integer weights, the largest of which is 2^13. Returns their sum."""
    peaks = [Variable(scores.load(0)) for _ in range(4)]
    for start in k.range(0, length, 4 * k.lanes):
        for number, peak in enumerate(peaks):
            peak.value = peak.value.max(scores.load(start + number * k.lanes))
    peak_score = peaks[0].value.max(peaks[1].value).max(peaks[2].value.max(peaks[3].value)).largest()
    for place in k.range(count, length):
        scores[place] = k.vector(-math.inf).lane(0)
    total = Variable(k.vector(0, I32))
    ones = k.vector(0x10001, I32)
    for place in k.range(0, length, 2 * k.lanes):
        powers = ((scores.load(place + at) - peak_score).fma(factor, float(_WEIGHT_BITS)) for at in (0, k.lanes))
        low, high = ((coarse_exp2(k, power) + 2.0**23).bits_as(I32) for power in powers)  # rounded, in the last bits
        pairs = low & 0xFFFF | high << 16
        total.value = dot_int16(k, total.value, pairs, ones)
        weights.of(I32).store(place // 2, pairs)
    return total.value.to(F32).sum()


def _weighted_sums(k: Builder, weights: Pointer, values: Pointer, length: Value, width: int, sums: Pointer) -> None:
    for place in k.range(0, k.target.tile_rows * width, k.lanes):
        sums.store(place, k.vector(0.0))
    for at, vectors in _value_panels(k, width):
        for start in k.range(0, length, _KEYS_AT_ONCE):
            rows = [(weights + length * row + start).of(I32) for row in range(k.target.tile_rows)]
            panel = values + length // 2 * at + start // 2 * (vectors * k.lanes)
            tile = register_tile(k, dot_int16, rows, panel, (length - start).min(_KEYS_AT_ONCE) // 2, vectors)
            for row, row_sums in enumerate(tile):
                for vector, total in enumerate(row_sums):
                    offset = row * width + at + vector * k.lanes
                    sums.store(offset, sums.load(offset) + total.to(F32))

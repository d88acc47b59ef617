"""A decoding step's attention over a quantized KV cache. Codes are decoded in registers, and never written out."""

import math
from collections.abc import Sequence
from itertools import pairwise

from mmtool.core.compute.backends.coding import FP8_LARGEST, LLOYD_MAX, ROTATED, code_bytes, hadamard_block
from mmtool.core.compute.backends.jit.compiler import Bytes, Float, Floats, Halves, Int, Ints
from mmtool.core.compute.backends.jit.decoding import LARGEST_HALF
from mmtool.core.compute.backends.jit.instructions import signed_lookup
from mmtool.core.compute.backends.jit.language import F16, F32, I8, I16, I32, Builder, Pointer, Value, Variable

Vector = list[Value]
"""One head's channels, in registers."""


def quantized_attention(
    k: Builder,
    mixed: Floats,
    keys: Bytes,
    values: Bytes,
    firsts: Floats,
    angles: Halves,
    affine: Floats,
    columns: Ints,
    result: Floats,
    scratch: Floats,
    rows: Int,
    stride: Int,
    kv_heads: Int,
    capacity: Int,
    window: Int,
    scale: Float,
    *,
    size: int,
    group: int,
    kind: str,
    turns: bool,
) -> None:
    """Like `cached_attention`, for a cache that is quantized as `Coding` describes.

    `affine` is (KV heads, 4, size): the keys' scales and zeros, then the values'. `firsts` is (rows, KV heads, 2,
    size). With `turns`, keys are stored without RoPE, and `angles` is (rows, capacity, size): cosines, then sines.
    """
    codec, room = _Codec(k, kind, size), capacity + 16
    width, is_rotated = code_bytes(kind, size), kind in ROTATED
    for task in k.shared(rows * kv_heads):
        scores = scratch + k.share * room * group
        row, head = task // kv_heads, task % kv_heads
        column, source = columns[row], mixed + row * stride
        head_keys, head_values = keys + task * capacity * width, values + task * capacity * width
        row_angles, first = angles + row * capacity * size, firsts + task * 2 * size
        key_scale, key_zero, value_scale, value_zero = (affine + (head * 4 + part) * size for part in range(4))
        new_key = codec.load(source + (kv_heads * group + head) * size)
        new_key = codec.turned(new_key, row_angles + column * size, back=True) if turns else new_key
        codec.encode(new_key, key_scale, key_zero, head_keys + column * width)
        new_value = codec.load(source + (kv_heads * (group + 1) + head) * size)
        codec.encode(new_value, value_scale, value_zero, head_values + column * width)

        start = (column + 1 - window).max(0)
        count = column + 1 - start
        skipped = (k.integer(1) - start).max(0) if is_rotated else k.integer(0)  # the first token is stored unquantized
        queries = [source + (head * group + member) * size for member in range(group)]
        for _ in k.range(skipped):
            _score(k, codec.load(first), queries, scores, room, k.integer(0))
        for place in k.range(skipped, count):
            position = start + place
            head_values.prefetch(position * width)
            key = codec.restored(*codec.decode(head_keys + position * width), key_scale, key_zero)
            _score(k, codec.turned(key, row_angles + position * size) if turns else key, queries, scores, room, place)
        for number in k.range(group):
            _softmax(k, scores + room * number, count, scale)

        # The rotation and the affine map are linear, so they are undone once, on the weighted sum of the codes.
        at_once = max(1, k.lanes // len(codec.places))  # as many sums as fit in registers
        for members in (range(group)[offset : offset + at_once] for offset in range(0, group, at_once)):
            sums = [[Variable(k.vector(0.0)) for _ in codec.places] for _ in members]
            for place in k.range(skipped, count):
                levels, norm = codec.decode(head_values + (start + place) * width)
                for member, member_sums in zip(members, sums, strict=True):
                    weight = scores[room * member + place] * norm
                    for running, level in zip(member_sums, levels, strict=True):
                        running.value = level.fma(weight, running.value)
            for member, member_sums in zip(members, sums, strict=True):
                attended = codec.restored([running.value for running in member_sums], 1.0, value_scale, value_zero)
                weight = scores[room * member] * skipped.to(I32).to(F32)
                for at, part in zip(codec.places, attended, strict=True):
                    whole = (first.load(size + at) - value_zero.load(at)).fma(weight, part) if is_rotated else part
                    result.store((task * group + member) * size + at, whole)


def _score(k: Builder, key: Vector, queries: Sequence[Pointer], scores: Pointer, room: Value, place: Value) -> None:
    for number, query in enumerate(queries):
        total = k.vector(0.0)
        for index, part in enumerate(key):
            total = part.fma(query.load(index * k.lanes), total)
        scores[room * number + place] = total.sum()


def _softmax(k: Builder, weights: Pointer, count: Value, scale: Value) -> None:
    weights.store(count, k.vector(-math.inf))
    peak, total = Variable(k.vector(-math.inf)), Variable(k.vector(0.0))
    for place in k.range(0, count, k.lanes):
        peak.value = peak.value.max(weights.load(place))
    largest = peak.value.largest()
    for place in k.range(0, count, k.lanes):
        weight = ((weights.load(place) - largest) * (scale * math.log2(math.e))).exp2()
        total.value += weight
        weights.store(place, weight)
    inverse = k.vector(1.0) / total.value.sum()
    for place in k.range(0, count, k.lanes):
        weights.store(place, weights.load(place) * inverse)


class _Codec:
    def __init__(self, k: Builder, kind: str, size: int) -> None:
        self._k, self._kind, self._size = k, kind, size
        self.places = range(0, size, k.lanes)
        self._is_rotated, self._is_nibbles = kind in ROTATED, kind.endswith("4")
        self._block = hadamard_block(size)

    def load(self, source: Pointer) -> Vector:
        return [source.load(at) for at in self.places]

    def turned(self, vector: Vector, angles: Pointer, *, back: bool = False) -> Vector:
        """RoPE, or its inverse."""
        half, firsts, seconds = len(vector) // 2, [], []
        for at, first, second in zip(self.places, vector[:half], vector[half:], strict=False):
            cos, sin = angles.load(at).to(F32), angles.load(self._size // 2 + at).to(F32)
            if back:
                square = cos.fma(cos, sin * sin)
                cos, sin = cos / square, sin * -1.0 / square
            firsts.append(first.fma(cos, second * sin * -1.0))
            seconds.append(second.fma(cos, first * sin))
        return firsts + seconds

    def encode(self, vector: Vector, scale: Pointer, zero: Pointer, target: Pointer) -> None:
        steps = [(part - zero.load(at)) / scale.load(at) for at, part in zip(self.places, vector, strict=True)]
        if self._is_rotated:
            steps = [part * self._block**-0.5 for part in self._hadamard(steps)]
            norm = self._norm(steps).min(LARGEST_HALF).to(F16)
            (target + (code_bytes(self._kind, self._size) - 2)).of(F16)[0] = norm
            steps = [part / norm.to(F32).max(1e-12) for part in steps]
        codes = list(map(self._code, steps))
        if self._is_nibbles:
            half = len(codes) // 2
            codes = [first << 4 | second & 15 for first, second in zip(codes[:half], codes[half:], strict=True)]
        for at, code in zip(self.places, codes, strict=False):
            target.store(at, code.to(I8))

    def decode(self, source: Pointer) -> tuple[Vector, Value | float]:
        """Each code's level, and the norm that multiplies them all."""
        norm = (source + (code_bytes(self._kind, self._size) - 2)).of(F16)[0].to(F32) if self._is_rotated else 1.0
        if self._is_nibbles:
            pairs = [source.load(at).to(I32) for at in self.places[: len(self.places) // 2]]
            return [self._level(codes) for codes in [*(pair >> 4 for pair in pairs), *pairs]], norm
        if self._kind == "fp8":  # shifted into a float16, with an exponent that is 8 too small
            wide = [source.load(at).to(I16) for at in self.places]
            return [((code & 0x7F) << 7 | (code & 0x80) << 8).bits_as(F16).to(F32) for code in wide], 256.0
        return [source.load(at).to(F32) for at in self.places], norm

    def restored(self, levels: Vector, norm: Value | float, scale: Pointer, zero: Pointer) -> Vector:
        if self._is_rotated:
            levels, norm = self._hadamard(levels), norm * self._block**-0.5
        levels = levels if isinstance(norm, float) and norm == 1 else [level * norm for level in levels]
        return [level.fma(scale.load(at), zero.load(at)) for at, level in zip(self.places, levels, strict=True)]

    def _hadamard(self, vector: Vector) -> Vector:
        """The fast Walsh-Hadamard transform, not normalised."""
        k = self._k
        for distance in (1 << power for power in range(self._block.bit_length() - 1)):
            if distance < k.lanes:
                signs = k.vector([-1.0 if lane & distance else 1.0 for lane in range(k.lanes)])
                vector = [part.fma(signs, part.swapped(distance)) for part in vector]
            else:
                apart = distance // k.lanes
                vector = [
                    vector[n ^ apart] - part if n & apart else part + vector[n ^ apart] for n, part in enumerate(vector)
                ]
        return vector

    def _norm(self, steps: Vector) -> Value:
        total = self._k.vector(0.0)
        for part in steps:
            total = part.fma(part, total) if self._is_nibbles else total.max(abs(part))
        return (total.sum() / float(self._size)).sqrt() if self._is_nibbles else total.largest() / 127.0

    def _code(self, steps: Value) -> Value:
        k, sign = self._k, steps.bits_as(I32) >> 31
        if self._kind == "fp8":
            size = abs(steps).min(FP8_LARGEST)
            exponent = ((size.bits_as(I32) >> 23) - 127).max(-6)
            eighths = (size * ((k.vector(130, I32) - exponent) << 23).bits_as(F32)).rounded()
            return (exponent + 6) * 8 + eighths | sign << 7
        if self._kind == "rotated4":
            code = sign << 3
            for lower, upper in pairwise(LLOYD_MAX):
                code += (k.vector((lower + upper) / 2) < abs(steps)).to(I32)
            return code
        half = 8.0 if self._is_nibbles else 128.0
        return steps.max(-half).min(half - 1).rounded()

    def _level(self, codes: Value) -> Value:
        """The level that each code's lowest four bits stand for."""
        return signed_lookup(self._k, LLOYD_MAX, codes) if self._is_rotated else ((codes + 8 & 15) - 8).to(F32)

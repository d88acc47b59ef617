"""RoPE, and a decoding step's attention over a float16 KV cache."""

import math

from mmtool.core.compute.backends.jit.compiler import Float, Floats, Halves, Int, Ints
from mmtool.core.compute.backends.jit.language import F16, F32, Builder, Variable

LARGEST_HALF = 65504.0


def rope(
    k: Builder,
    mixed: Floats,
    cos: Floats,
    sin: Floats,
    norms: Floats,
    rows: Int,
    stride: Int,
    heads: Int,
    epsilon: Float,
    *,
    size: int,
    normalises: bool,
) -> None:
    """RoPE in place on each row's first `heads`. With `normalises`, QK-norm comes first, with (heads, size) weights."""
    half = size // 2
    for row in k.shared(rows):
        for head in k.range(heads):
            channels = mixed + row * stride + head * size
            vectors = {at: channels.load(at) for at in range(0, size, k.lanes)}
            if normalises:
                squares = k.vector(0.0)
                for vector in vectors.values():
                    squares = vector.fma(vector, squares)
                inverse = k.vector(1.0) / (squares.sum() / float(size) + epsilon).sqrt()
                vectors = {at: vector * inverse * norms.load(head * size + at) for at, vector in vectors.items()}
            for at, vector in vectors.items():
                other = vectors[at + half] * -1.0 if at < half else vectors[at - half]
                channels.store(at, vector.fma(cos.load(row * size + at), other * sin.load(row * size + at)))


def cached_attention(
    k: Builder,
    mixed: Floats,
    keys: Halves,
    values: Halves,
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
) -> None:
    """Store each row's new key and value at its column, and attend to the `window` positions up to there.

    `mixed` is (rows, queries | keys | values), and the caches are (rows, KV heads, capacity, size). GQA: a `group` of
    query heads shares each key, which is read once for all of them.
    """
    places, room = range(0, size, k.lanes), capacity + 16
    for task in k.shared(rows * kv_heads):
        scores = scratch + k.share * room * group
        row, head = task // kv_heads, task % kv_heads
        column, source = columns[row], mixed + row * stride
        head_keys, head_values = keys + task * capacity * size, values + task * capacity * size
        for cache, first_head in (head_keys, kv_heads * group), (head_values, kv_heads * (group + 1)):
            for at in places:
                new = source.load((first_head + head) * size + at)
                bounded = k.select(k.vector(LARGEST_HALF) < abs(new), new / abs(new) * LARGEST_HALF, new)
                cache.store(column * size + at, bounded.to(F16))
        start = (column + 1 - window).max(0)
        count, head_keys, head_values = column + 1 - start, head_keys + start * size, head_values + start * size
        queries = [source + (head * group + member) * size for member in range(group)]
        for position in k.range(count):
            key = [head_keys.load(position * size + at).to(F32) for at in places]
            for at in range(0, size, 32):
                head_values.prefetch(position * size + at)
            for number, query in enumerate(queries):
                total = k.vector(0.0)
                for at, part in zip(places, key, strict=True):
                    total = part.fma(query.load(at), total)
                scores[room * number + position] = total.sum()
        for member in k.range(group):
            weights = scores + room * member
            weights.store(count, k.vector(-math.inf))
            peak, weight_sum = Variable(k.vector(-math.inf)), Variable(k.vector(0.0))
            for place in k.range(0, count, k.lanes):
                peak.value = peak.value.max(weights.load(place))
            largest = peak.value.largest()
            for place in k.range(0, count, k.lanes):
                weight = ((weights.load(place) - largest) * (scale * math.log2(math.e))).exp2()
                weight_sum.value += weight
                weights.store(place, weight)
            for block in (
                places[first : first + 8] for first in range(0, len(places), 8)
            ):  # as many as fit in registers
                sums = [Variable(k.vector(0.0)) for _ in block]
                for position in k.range(count):
                    for at, running in zip(block, sums, strict=True):
                        running.value = (
                            head_values.load(position * size + at).to(F32).fma(weights[position], running.value)
                        )
                for at, running in zip(block, sums, strict=True):
                    result.store((task * group + member) * size + at, running.value / weight_sum.value.sum())

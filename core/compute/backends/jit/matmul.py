"""The integer matrix product, on weights that are packed in panels.

A 32-bit word holds 4 int8 or 2 int16 values of consecutive inputs. A panel is (words, outputs of one register tile), so
that the inner loop reads it from front to back.
"""

from collections.abc import Callable, Sequence

from mmtool.core.compute.backends.jit.compiler import Bytes, Floats, Int, Words
from mmtool.core.compute.backends.jit.instructions import dot_int8
from mmtool.core.compute.backends.jit.language import F32, I32, Builder, Operand, Pointer, Value, Variable

BLOCK = 64
"""Inputs and outputs are padded with zeros to a multiple of this."""
_ROWS_AT_ONCE = 192
"""A block of this many rows stays in the L2 cache while it is multiplied by each panel."""
_TAIL_ROWS = 2

Dot = Callable[[Builder, Value, Value, Value], Value]


def padded(size: int, multiple: int = BLOCK) -> int:
    return -(-size // multiple) * multiple


def register_tile(
    k: Builder,
    dot: Dot,
    rows: Sequence[Pointer],
    panel: Pointer,
    words: Operand,
    vectors: int,
    upcoming: Pointer | None = None,
) -> list[list[Value]]:
    """The microkernel: int32 sums, by row and register. It prefetches one cache line of `upcoming` for each word."""
    sums = [[Variable(k.vector(0, I32)) for _ in range(vectors)] for _ in rows]
    for first in k.range(0, words, 2):
        for word in first, first + 1:
            if upcoming:
                upcoming.prefetch(word * 16)
            weights = [panel.load((word * vectors + vector) * k.lanes) for vector in range(vectors)]
            for row, row_sums in zip(rows, sums, strict=True):
                repeated = k.vector(0, I32) + row[word]
                for total, weight in zip(row_sums, weights, strict=True):
                    total.value = dot(k, total.value, repeated, weight)
    return [[total.value for total in row_sums] for row_sums in sums]


def int8_matmul(
    k: Builder,
    codes: Bytes,
    row_scales: Floats,
    weights: Words,
    zero_points: Words,
    scales: Floats,
    bias: Floats,
    result: Floats,
    rows: Int,
    inputs: Int,
    outputs: Int,
    accumulates: Int,
) -> None:
    """result (+)= (codes @ weights - zero_points) x scales x row_scales + bias. All arrays are padded and dense."""
    target, words = k.target, inputs // 4
    panels, panel_words = outputs // target.panel, words * target.panel

    def tile(first: Value, end: Value, count: int, column: Value, upcoming: Pointer) -> None:
        starts = [codes.of(I32) + (first + row).min(end - 1) * words for row in range(count)]
        sums = register_tile(k, dot_int8, starts, weights + column * words, words, target.tile_vectors, upcoming)
        for row, row_sums in enumerate(sums):
            with k.when(first + row < end):
                place, row_scale = result + (first + row) * outputs, row_scales[first + row]
                columns = [column + vector * k.lanes for vector in range(target.tile_vectors)]
                values = [
                    ((total - zero_points.load(at)).to(F32) * scales.load(at)).fma(row_scale, bias.load(at))
                    for total, at in zip(row_sums, columns, strict=True)
                ]
                with k.when(accumulates < 1):
                    for at, value in zip(columns, values, strict=True):
                        place.store(at, value)
                with k.when(k.integer(0) < accumulates):
                    for at, value in zip(columns, values, strict=True):
                        place.store(at, value + place.load(at))

    blocks = (rows + (_ROWS_AT_ONCE - 1)) // _ROWS_AT_ONCE
    tiles = (rows + (target.tile_rows - 1)) // target.tile_rows
    for task in k.shared(blocks * panels):
        block, column = task // panels, task % panels * target.panel
        # Blocks of equal size, so that all threads end together.
        start, end = ((edge * tiles // blocks * target.tile_rows).min(rows) for edge in (block, block + 1))
        tail = end - (end - start) % target.tile_rows
        following = weights + column * words + panel_words
        for first in k.range(start, tail, target.tile_rows):
            # The first few tiles each fetch a part of the next panel from memory.
            part = ((first - start) // target.tile_rows).min(target.panel // 16 - 1)
            tile(first, end, target.tile_rows, column, following + part * words * 16)
        for first in k.range(tail, end, _TAIL_ROWS):
            tile(first, end, _TAIL_ROWS, column, following)

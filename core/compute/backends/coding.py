"""How a quantized KV cache is laid out, for the kernels that read it in place.

A code stands for level x scale + zero, with a scale and a zero for each head and channel. In the rotated kinds, a
vector's levels are first multiplied by a Hadamard matrix and by a float16 norm, which is stored after its codes. With
4-bit codes, channel i takes the high bits of a byte and channel i + head size / 2 the low bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

FP8_LARGEST = 448.0
LLOYD_MAX = (0.128, 0.388, 0.657, 0.942, 1.256, 1.618, 2.069, 2.733)
"""The best 16 levels for a Gaussian are these and their negatives. A code's fourth bit is its sign."""
ROTATED = ("rotated8", "rotated4")
NORM_BYTES = 2
FORMATS = {"fp8": "fp8", "int8": "rotated8", "int4": "rotated4"}
"""The default kind for each format name."""
VLLM_CACHE_DTYPES = {"fp8": "fp8", "int8": "int8_per_token_head", "int4": "int4_per_token_head", "nvfp4": "nvfp4"}
"""vLLM's own formats, whose integers are coded otherwise than ours."""


@dataclass(frozen=True)
class Coding:
    kind: str
    """fp8, int8, int4, or one of `ROTATED`."""
    affine: Tensor
    """(KV heads, 4, head size): the keys' scales and zeros, then the values'."""
    turns: bool
    """Whether keys are stored without RoPE and rotated when read. RoPE pairs channel i with i + head size / 2."""


@dataclass(frozen=True)
class CodedLayer:
    """One layer of all slots of the cache."""

    coding: Coding
    keys: Tensor
    values: Tensor
    """(slots, KV heads, capacity, bytes)."""
    firsts: Tensor | None
    """(slots, KV heads, 2, head size) in float32: the first token's key and value, for the rotated kinds."""
    angles: Tensor | None
    """(slots, 1, capacity, head size) in float16: RoPE's cosines, then its sines."""


def code_bytes(kind: str, size: int) -> int:
    return (size // 2 if kind.endswith("4") else size) + NORM_BYTES * (kind in ROTATED)


def vllm_vector_bytes(format: str | None, size: int, itemsize: int) -> int:
    """The integer formats have a float32 scale for each vector, and nvfp4 a byte for each 16 values."""
    sizes = {None: size * itemsize, "fp8": size, "int8": size + 4, "int4": size // 2 + 4}
    return sizes.get(format, size // 2 + size // 16)


def hadamard_block(size: int) -> int:
    """The Hadamard rotation's block size: the largest power of two that divides the head size."""
    return size & -size


def bits_of(name: str, size: int) -> float:
    """Bits per cached value in a format's default kind, including its share of the norm."""
    return 8 * code_bytes(FORMATS[name], size) / size

"""The caches that vLLM runs on a GPU, emulated: each function gives back what attention would read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mmtool.core.compute.backends.coding import VLLM_CACHE_DTYPES, hadamard_block, vllm_vector_bytes
from mmtool.quant.formats import UNSCALED_FP8, Quantizer
from mmtool.quant.rotated import hadamard

_LEAST_SCALE = 1e-6
_SIGNS_SEED = 0x9E3779B9
_FP4_GROUP, _FP4_LARGEST = 16, 6


@dataclass(frozen=True)
class VllmCache:
    """One of vLLM's formats, in which some layers or the keys may keep more bits."""

    format: str
    exact_layers: tuple[int, ...] = ()
    wide_keys: bool = False
    """Whether the keys have twice the bits. vLLM has no setting for that."""

    @property
    def name(self) -> str:
        """Unique, and fit for a file's name."""
        return "-".join(["vllm", self.format, *map(str, self.exact_layers), *["keys"] * self.wide_keys])

    @property
    def flags(self) -> str | None:
        skipped = f" --kv-cache-dtype-skip-layers {' '.join(map(str, self.exact_layers))}" * bool(self.exact_layers)
        return None if self.wide_keys else f"--kv-cache-dtype {VLLM_CACHE_DTYPES[self.format]}{skipped}"

    def formats(self, layer: int) -> tuple[str | None, str | None]:
        """Of the keys and of the values. None is 16 bits."""
        if layer in self.exact_layers:
            return None, None
        return ("int8" if self.format.endswith("4") else None) if self.wide_keys else self.format, self.format

    def rounds_queries(self, layer: int) -> bool:
        """The kernels for these formats multiply queries and keys in fp8."""
        return self.formats(layer)[0] in ("fp8", "nvfp4")

    def restored(self, layer: int, which: int, states: Tensor, fp8: Quantizer) -> Tensor:
        """`fp8` has the scale that the checkpoint would give vLLM."""
        if (name := self.formats(layer)[which]) == "fp8":
            return fp8.unpack(fp8.pack(states), states.dtype)
        return _EMULATIONS[name](states.float()).to(states.dtype) if name else states

    def token_bytes(self, layer: int, shapes: Sequence[Sequence[int]]) -> int:
        """`shapes` has the heads and the head size of the layer's keys, then of its values."""
        pairs = zip(shapes, self.formats(layer), strict=True)
        return sum(heads * vllm_vector_bytes(name, size, 2) for (heads, size), name in pairs)


def int8_per_token_head(states: Tensor) -> Tensor:
    scale = (states.abs().amax(-1, True) / 127).clamp_(min=_LEAST_SCALE)
    return (states / scale).round_().mul_(scale)


def int4_per_token_head(states: Tensor) -> Tensor:
    """Each vector is turned by a Hadamard matrix with random signs, and gets a scale and a zero point of its own."""
    turn = _signed_hadamard(states.shape[-1], states.device)
    turned = states @ turn
    low, high = turned.amin(-1, True).clamp_(max=0), turned.amax(-1, True).clamp_(min=0)
    scale = ((high - low) / 15).clamp_(min=_LEAST_SCALE)
    zero = (0.5 - low / scale).floor_()
    return turned.div_(scale).add_(zero + 0.5).floor_().clamp_(0, 15).sub_(zero).mul_(scale) @ turn.T


def nvfp4(states: Tensor) -> Tensor:
    """Values of 4 bits, with an fp8 scale for each 16. The scale of the whole tensor is left at 1."""
    groups = torch.unflatten(states, -1, (-1, _FP4_GROUP))
    scale = _in_fp8(groups.abs().amax(-1, True) / _FP4_LARGEST)
    steps = (groups / scale).nan_to_num_(0, 0, 0).clamp_(-_FP4_LARGEST, _FP4_LARGEST)
    gap = torch.where(steps.abs() < 2, 0.5, torch.where(steps.abs() < 4, 1.0, 2.0))
    return steps.div_(gap).round_().mul_(gap * scale).flatten(-2)


_EMULATIONS = {"int8": int8_per_token_head, "int4": int4_per_token_head, "nvfp4": nvfp4}


@contextmanager
def queries_in_fp8() -> Iterator[None]:
    """Round the queries on their way into transformers' attention functions. A few old models use none of those."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    find = functions.get_interface

    def rounding(*arguments: Any) -> Callable[..., Any]:
        return lambda module, queries, *rest, **more: find(*arguments)(module, _in_fp8(queries), *rest, **more)

    vars(functions)["get_interface"] = rounding
    try:
        yield
    finally:
        del vars(functions)["get_interface"]


def _in_fp8(values: Tensor) -> Tensor:
    fp8 = UNSCALED_FP8.to(values.device)
    return fp8.unpack(fp8.pack(values), values.dtype)


@cache
def _signed_hadamard(size: int, device: torch.device) -> Tensor:
    block = hadamard_block(size)
    with torch.inference_mode(False):
        signs = 2 * torch.bernoulli(torch.full((block,), 0.5), generator=torch.Generator().manual_seed(_SIGNS_SEED)) - 1
        return signs.repeat(size // block).to(device)[:, None] * hadamard(size, device)

"""Whether the compiled kernels may be used on this machine: they must agree with plain torch, and be faster."""

import logging
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from mmtool.core.compute.backends.compiled_ops import CompiledOps
from mmtool.core.compute.backends.jit.compiler import source_digest
from mmtool.core.compute.backends.jit.target import Target, supported_targets
from mmtool.core.compute.backends.ops import Heads, Ops, Prologue, plain_linear
from mmtool.core.compute.backends.products import compiled_kernel_wins
from mmtool.core.compute.backends.trials import keeps_up, machine_key, timed
from mmtool.core.storage.cache import read_cached, write_cached
from mmtool.core.storage.names import digest

log = logging.getLogger(__name__)

_TOLERANCE = 0.03
"""Of the result's norm. int8 itself costs about 0.01."""


@cache
def compiled_target() -> Target | None:
    """The best target that passes, or None with a warning that says why."""
    problem: str | None = "they need an x86 CPU with AVX2, and torch's OpenMP"
    for target in supported_targets()[:1]:
        problem = _cached_problem(target) if compiled_kernel_wins() else "their product lost its trial"
        if problem is None:
            log.debug("int8 runs on the kernels compiled for %s.", target.name)
            return target
    log.warning("int8 runs through torch, which is slower than the compiled kernels: %s.", problem)
    return None


def _cached_problem(target: Target) -> str | None:
    """Only a pass is cached, so that a failure is looked at again."""
    key = digest(machine_key(), source_digest(), target.name)
    if read_cached("self-tests", key) == "passed":
        return None
    if (problem := find_problem(CompiledOps(target))) is None:
        write_cached("self-tests", key, "passed")
    return problem


@torch.inference_mode()
def find_problem(ops: Ops) -> str | None:
    """Run a small transformer layer's operations through both."""
    generator, heads, plain = torch.Generator().manual_seed(0), Heads(2, 2, 64, 0.125), Ops(torch.float32)
    random = partial(torch.randn, generator=generator)
    rows, mixed, angles = random(1, 50, 128), random(1, 512, 384), random(512, 64)
    layer, norm = (
        plain_linear(random(128, 128), random(128), torch.float32),
        Prologue("layer_norm", random(128), random(128), 1e-6),
    )

    def rotated(own: Ops) -> Tensor:
        own.rope_(copy := mixed.clone(), heads, angles.cos(), angles.sin())
        return copy

    checks: dict[str, Callable[[Ops], Tensor]] = {
        "projection": lambda own: own.projection([layer], norm)(rows, rows.clone()),
        "RoPE": rotated,
        "attention": lambda own: own.full_attention(mixed, heads),
    }
    for name, check in checks.items():
        if not _agree(check(ops), check(plain)):
            return f"their {name} is wrong here"
    own, other = (min(timed(partial(checks["attention"], one))[1] for _ in range(5)) for one in (ops, plain))
    if not keeps_up(own, other):
        return "their attention is slower than torch's here"
    queries, keys, values = heads.split(mixed)
    found = ops.attend_in_cache(
        mixed[:, -1:], heads, keys.half().contiguous(), values.half().contiguous(), torch.tensor([511])
    )
    expected = functional.scaled_dot_product_attention(queries[:, :, -1:], keys, values)
    return None if _agree(found.flatten(), expected.flatten()) else "their attention over the KV cache is wrong here"


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())

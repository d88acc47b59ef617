"""Whether the compiled kernels may be used on this machine: they must agree with plain torch. Nothing is timed."""

import json
import logging
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from mmtool.core.compute.backends.compiled_ops import CompiledOps
from mmtool.core.compute.backends.jit.compiler import source_digest
from mmtool.core.compute.backends.jit.targets import Target
from mmtool.core.compute.backends.ops import Heads, Ops, Prologue, plain_linear
from mmtool.core.storage.cache import read_cached, write_cached
from mmtool.core.storage.names import digest

log = logging.getLogger(__name__)

_TOLERANCE = 0.03
"""The error allowed, relative to the result's norm. int8 quantization alone gives about 0.01."""


@cache
def passes(target: Target) -> bool:
    """Whether the target's kernels pass. Only a pass is cached on disk, so that a failure is tested again."""
    cpu = json.dumps(dict(torch.cpu.get_capabilities()), sort_keys=True)
    key = digest(cpu, torch.__version__, source_digest(), repr(target))
    if read_cached("self-tests", key) == "passed":
        return True
    if problem := find_problem(CompiledOps(target)):
        log.warning("The kernels compiled for %s are not used: %s.", target.name, problem)
        return False
    write_cached("self-tests", key, "passed")
    return True


@torch.inference_mode()
def find_problem(ops: Ops) -> str | None:
    """Run a small transformer layer through `ops` and plain torch. Returns the first mismatch, or None."""
    generator, heads, plain = torch.Generator().manual_seed(0), Heads(2, 2, 64, 0.125), Ops(torch.float32)
    random = partial(torch.randn, generator=generator)
    rows, mixed, angles = random(1, 50, 128), random(1, 512, 384), random(512, 64)
    layer = plain_linear(random(128, 128), random(128), torch.float32)
    norm = Prologue("layer_norm", random(128), random(128), 1e-6)

    def rotated(implementation: Ops) -> Tensor:
        implementation.rope_(copy := mixed.clone(), heads, angles.cos(), angles.sin())
        return copy

    checks: dict[str, Callable[[Ops], Tensor]] = {
        "projection": lambda implementation: implementation.projection([layer], norm)(rows, rows.clone()),
        "RoPE": rotated,
        # 501 is no multiple of a register's lanes, so the padding is checked too.
        "attention": lambda implementation: implementation.full_attention(mixed[:, :501], heads),
    }
    for name, check in checks.items():
        if not _agree(check(ops), check(plain)):
            return f"their {name} is wrong here"
    queries, keys, values = heads.split(mixed)
    actual = ops.attend_in_cache(
        mixed[:, -1:], heads, keys.half().contiguous(), values.half().contiguous(), torch.tensor([511])
    )
    expected = functional.scaled_dot_product_attention(queries[:, :, -1:], keys, values)
    return None if _agree(actual.flatten(), expected.flatten()) else "their attention over the KV cache is wrong here"


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())

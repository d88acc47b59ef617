"""Whether the compiled kernels may be used on this machine: they must agree with plain torch, and be faster."""

import logging
import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from mmtool.core.compute.backends.compiled_ops import Bfloat16Ops, CompiledOps
from mmtool.core.compute.backends.jit.compiler import source_digest
from mmtool.core.compute.backends.jit.target import Target, supported_targets
from mmtool.core.compute.backends.ops import Heads, Ops, Prologue, plain_linear
from mmtool.core.compute.backends.products import compiled_kernel_wins
from mmtool.core.compute.backends.trials import keeps_up, machine_key, timed, wins_or_wins_alone
from mmtool.core.storage.cache import read_cached, write_cached
from mmtool.core.storage.names import digest

log = logging.getLogger(__name__)

_TOLERANCE = 0.03
"""Of the result's norm. int8 itself costs about 0.01."""
_FEWEST_TURNS, _MOST_TURNS = 4, 40


@cache
def compiled_target() -> Target | None:
    """The best target that passes, or None with a warning that says why."""
    problem: str | None = "they need an x86 CPU with AVX2, and torch's OpenMP"
    for target in supported_targets()[:1]:
        problem = "their product lost its trial"
        if compiled_kernel_wins():
            problem = _cached_problem(CompiledOps(target), target, find_problem)
        if problem is None:
            log.debug("int8 runs on the kernels compiled for %s.", target.name)
            return target
    log.warning("int8 runs through torch, which is slower than the compiled kernels: %s.", problem)
    return None


@cache
def bfloat16_target() -> Target | None:
    """The best target, if its attention is right, and faster than torch's in bfloat16. With AMX it may not be."""
    for target in supported_targets()[:1]:
        problem = _cached_problem(Bfloat16Ops(target), target, _attention_problem)
        log.debug("The kernels compiled for %s, in bfloat16: %s.", target.name, problem or "passed")
        if problem is None:
            return target
    return None


def _cached_problem(ops: Ops, target: Target, check: Callable[[Ops], str | None]) -> str | None:
    """Only a pass is cached, so that a failure is looked at again."""
    key = digest(machine_key(), source_digest(), target.name, type(ops).__name__)
    if read_cached("self-tests", key) == "passed":
        return None
    if (problem := check(ops) or _speed_problem(ops)) is None:
        write_cached("self-tests", key, "passed")
    return problem


@torch.inference_mode()
def find_problem(ops: Ops) -> str | None:
    """Run a small transformer layer's operations through both."""
    generator, heads, plain = torch.Generator().manual_seed(0), Heads(2, 2, 64, 0.125), Ops(torch.float32)
    random = partial(torch.randn, generator=generator)
    rows, mixed, angles = random(1, 50, 128), random(1, 512, 384), random(512, 64)
    layer = plain_linear(random(128, 128), random(128), torch.float32)
    norm = Prologue("layer_norm", random(128), random(128), 1e-6)

    def rotated(own: Ops) -> Tensor:
        own.rope_(copy := mixed.clone(), heads, angles.cos(), angles.sin())
        return copy

    checks: dict[str, Callable[[Ops], Tensor]] = {
        "projection": lambda own: own.projection([layer], norm)(rows, rows.clone()),
        "RoPE": rotated,
    }
    for name, check in checks.items():
        if not _agree(check(ops), check(plain)):
            return f"their {name} is wrong here"
    if problem := _attention_problem(ops):
        return problem
    queries, keys, values = heads.split(mixed)
    found = ops.attend_in_cache(
        mixed[:, -1:], heads, keys.half().contiguous(), values.half().contiguous(), torch.tensor([511])
    )
    expected = functional.scaled_dot_product_attention(queries[:, :, -1:], keys, values)
    return None if _agree(found.flatten(), expected.flatten()) else "their attention over the KV cache is wrong here"


@torch.inference_mode()
def _attention_problem(ops: Ops) -> str | None:
    return None if _agree(*(call().float() for call in _attention_calls(ops))) else "their attention is wrong here"


def _speed_problem(ops: Ops) -> str | None:
    keeps_pace = wins_or_wins_alone(partial(_attention_keeps_up, ops))
    return None if keeps_pace else "their attention is slower than torch's here"


@torch.inference_mode()
def _attention_keeps_up(ops: Ops) -> bool:
    """The two take turns, and a loss is timed again, so that one busy moment decides nothing."""
    calls, best = _attention_calls(ops), [math.inf, math.inf]
    for turn in range(1, _MOST_TURNS + 1):
        best = [min(seconds, timed(call)[1]) for seconds, call in zip(best, calls, strict=True)]
        if turn >= _FEWEST_TURNS and keeps_up(*best):
            return True
    return False


def _attention_calls(ops: Ops) -> list[Callable[[], Tensor]]:
    """Theirs and torch's. The number of positions is no multiple of a register's, so the padding is checked too."""
    mixed = torch.randn(1, 501, 384, generator=torch.Generator().manual_seed(0)).to(ops.dtype)
    return [partial(one.full_attention, mixed, Heads(2, 2, 64, 0.125)) for one in (ops, Ops(ops.dtype))]


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())

"""Choosing kernels. The clock is simulated, so each kernel takes exactly the time that a test gives it."""

import logging
from functools import cache
from pathlib import Path

import pytest
import torch

from mmtool.core.compute.backends import onednn, products, selection, trials
from mmtool.core.compute.backends.cpu import CpuBackend
from mmtool.core.compute.backends.kernels import Kernel, plain_kernel, unpack
from mmtool.core.compute.backends.selection import KernelChoice, TunedProduct
from mmtool.core.compute.backends.trials import Shape
from tests.helpers import needs_avx2

ROWS = (1, 16, 64, 384)
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.int8])


class Bench:
    """Makes kernels that take simulated time, and records which of them ran."""

    def __init__(self):
        self.now, self.ran = 0.0, []

    def perf_counter(self):
        return self.now

    def kernel(self, name, dtype, cost, error=lambda rows: 0):
        def pack(weight, usual_rows):
            real = plain_kernel(dtype).pack(weight, usual_rows)

            def product(rows, vector):
                self.now += cost(len(rows)) * len(rows) * 1e-3
                self.ran.append(name)
                return real(rows, vector) * (1 + error(len(rows)))

            return product

        return Kernel(name, pack)

    def used(self, tuned, dtype, row_counts):
        """The kernel that each row count ends up with. Every result must be right."""
        weight, vector = operands(dtype)
        product, names = TunedProduct(weight, KernelChoice(tuned, Shape(*weight.shape, dtype), ROWS)), []
        for count in row_counts:
            rows = inputs(dtype, count)
            for _ in range(2):
                assert torch.equal(product(rows, vector), plain_kernel(dtype).pack(weight, 0)(rows, vector))
            names.append(self.ran[-1])
        return names


def operands(dtype, outputs=24, width=40):
    torch.manual_seed(0)
    weight = (
        torch.randint(-64, 65, (outputs, width), dtype=dtype) if dtype == torch.int8 else torch.randn(outputs, width)
    )
    return weight, torch.rand(outputs)


def inputs(dtype, count, width=40):
    return (
        torch.randint(1, 256, (count, width), dtype=torch.uint8) if dtype == torch.int8 else torch.randn(count, width)
    )


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setenv("MMTOOL_CACHE", "cache")
    monkeypatch.setattr(trials, "time", bench)
    monkeypatch.setattr(selection, "plain_kernel", lambda dtype: bench.kernel("torch", dtype, lambda rows: 1))
    return bench


@both_types
def test_the_fastest_right_kernel_is_used(bench, dtype):
    tuned = [bench.kernel(name, dtype, lambda rows, cost=cost: cost) for name, cost in {"a": 0.5, "b": 0.3}.items()]
    assert bench.used(tuned, dtype, [1, 7, 64, 1000]) == ["b"] * 4


@both_types
@pytest.mark.parametrize("cost", [1.1, 25])
def test_a_slow_kernel_is_never_used(bench, dtype, cost):
    assert bench.used([bench.kernel("slow", dtype, lambda rows: cost)], dtype, [1, 7, 64, 1000]) == ["torch"] * 4


@both_types
@pytest.mark.parametrize("wrong_at", ROWS)
def test_a_kernel_that_is_wrong_at_one_row_count_is_never_used(bench, dtype, wrong_at):
    error = 1e-6 if dtype == torch.int8 else 1e-2
    wrong = bench.kernel("wrong", dtype, lambda rows: 0.1, lambda rows: error * (rows == wrong_at))
    assert bench.used([wrong, bench.kernel("right", dtype, lambda rows: 0.5)], dtype, ROWS) == ["right"] * 4


def test_a_kernel_that_this_torch_lacks_is_passed_over(bench):
    missing = Kernel("missing", lambda weight, rows: torch.ops.mkldnn.no_such_operator(weight))
    assert bench.used([missing], torch.float32, [1, 64]) == ["torch"] * 2


@both_types
def test_a_kernel_that_repacks_its_weights_for_few_rows_serves_only_many(bench, dtype):
    """As oneDNN's int8 convolution does with AVX-512, at 32 rows or fewer."""
    convolution = bench.kernel("convolution", dtype, lambda rows: 100 if rows <= 32 else 0.1)
    assert bench.used([convolution], dtype, [1, 32, 33, 64, 500]) == ["torch"] * 3 + ["convolution"] * 2
    matmul = bench.kernel("matmul", dtype, lambda rows: 0.2)
    assert bench.used([convolution, matmul], dtype, [1, 32, 33, 64, 500]) == ["matmul"] * 5
    assert KernelChoice([convolution, matmul], Shape(24, 40, dtype), ROWS).shortlist() == [matmul]


@both_types
def test_a_slow_row_count_between_the_trials_is_caught_by_its_first_call(bench, dtype):
    erratic = bench.kernel("erratic", dtype, lambda rows: 100 if rows in (5, 1000) else 0.2)
    assert bench.used([erratic], dtype, [1, 5, 16, 1000, 384]) == ["erratic", "torch", "erratic", "torch", "erratic"]


@needs_avx2
@pytest.mark.parametrize(("busy_for", "wins"), [(0.5, True), (1e9, False)])
def test_one_busy_moment_does_not_rule_out_the_compiled_kernel(bench, monkeypatch, busy_for, wins):
    name = products.as_kernel(products.supported_targets()[0]).name
    first_trial = KernelChoice([bench.kernel(name, torch.int8, lambda rows: 5)], Shape(24, 40, torch.int8), ROWS)
    ends = bench.now + busy_for
    kernel = bench.kernel(name, torch.int8, lambda rows: 5 if bench.now < ends else 0.5)
    choice = KernelChoice([kernel], first_trial.shape, ROWS)  # it reads the lost trial from the cache
    monkeypatch.setattr(products, "_typical", lambda dtype, threads: choice)
    assert products.compiled_kernel_wins() == wins


def test_the_choice_is_cached_by_machine_and_a_damaged_cache_is_made_again(bench, monkeypatch, caplog):
    tuned = [bench.kernel("fast", torch.int8, lambda rows: 0.5)]
    monkeypatch.setattr(logging.getLogger("mmtool"), "propagate", True)
    caplog.set_level(logging.DEBUG, "mmtool")

    def runs_trials():
        before = len(bench.ran)
        assert KernelChoice(tuned, Shape(24, 40, torch.int8), ROWS).favourite.name == "fast"
        return len(bench.ran) > before

    assert [runs_trials(), runs_trials()] == [True, False]
    assert "24 x 40 int8, rows 16" in caplog.text
    assert "fast (torch 16.00 ms, fast 8.00 ms; cached)" in caplog.text
    (path,) = Path("cache/kernels").iterdir()
    for damage in ("", "[[1, 1", "{}", "[1]", path.read_text().replace("0.0", "-0.0")):
        path.write_text(damage)
        assert [runs_trials(), runs_trials()] == [True, False]
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    assert runs_trials()
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert runs_trials()
    monkeypatch.setenv("MMTOOL_CACHE", str(path))  # a file, so nothing can be stored
    assert [runs_trials(), runs_trials()] == [True, True]


@needs_avx2
@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [(dtype, kernel) for dtype in (torch.float32, torch.int8) for kernel in onednn.KERNELS[dtype]],
    ids=lambda value: getattr(value, "name", str(value)),
)
@pytest.mark.parametrize(("outputs", "width"), [(24, 40), (70, 1100)])
def test_each_real_kernel_gives_the_exact_sums(dtype, kernel, outputs, width):
    weight, vector = operands(dtype, outputs, width)
    product = kernel.pack(weight, 64)
    assert torch.equal(unpack(product, width, outputs, dtype), weight)
    for count in (1, 3, 32, 33, 130):
        rows = inputs(dtype, count, width)
        sums = (rows.double() @ weight.double().T).float()
        if dtype == torch.int8:
            assert torch.equal(product(rows, vector), sums * vector)
            assert torch.equal(plain_kernel(dtype).pack(weight, 0)(rows, vector), sums * vector)
        else:
            torch.testing.assert_close(product(rows, vector), sums + vector, atol=2e-4, rtol=1e-5)


@needs_avx2
@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("cost_alone", "error_together", "pays", "compiled"),
    [(0.3, 0, True, True), (5, 0, False, False), (0.3, 1e-3, True, False)],
)
def test_a_team_that_stalls_on_a_busy_machine_changes_no_result(
    bench, monkeypatch, cost_alone, error_together, pays, compiled
):
    def is_team():
        return torch.get_num_threads() > 1

    name = products.as_kernel(products.supported_targets()[0]).name
    kernel = bench.kernel(
        name, torch.int8, lambda rows: 5 if is_team() else cost_alone, lambda rows: error_together * is_team()
    )

    @cache
    def typical(dtype, threads):
        return KernelChoice([kernel] if dtype == torch.int8 else [], Shape(24, 40, dtype), ROWS)

    monkeypatch.setattr(products, "_typical", typical)
    assert (CpuBackend(torch.device("cpu")).why_no_int8() is None) == pays
    assert (products.compiled_kernel_wins(), torch.get_num_threads()) == (compiled, 2)

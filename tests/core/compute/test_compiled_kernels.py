"""The compiled kernels against plain torch, for every instruction set that this CPU can run."""

import json
import logging
from pathlib import Path

import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad, scaled_dot_product_attention

from mmtool.core.compute.backends import host, self_test
from mmtool.core.compute.backends.compiled_ops import Bfloat16Ops, CompiledOps
from mmtool.core.compute.backends.jit import compiler, decoding, matmul
from mmtool.core.compute.backends.jit.language import Builder
from mmtool.core.compute.backends.jit.targets import supported_targets
from mmtool.core.compute.backends.ops import ACTIVATIONS, Heads, Ops, Prologue, plain_linear
from tests.helpers import SAMPLES, captions, cli, footer, needs_avx2

pytestmark = needs_avx2
each_target = pytest.mark.parametrize("target", supported_targets(), ids=lambda target: target.name)
few = settings(max_examples=20)
PLAIN = Ops(torch.float32)


def hadamard(size):
    return torch.from_numpy(scipy.linalg.hadamard(size)).float() / size**0.5


def bare_product(target, codes, weight):
    outputs, inputs = matmul.padded(len(weight)), matmul.padded(weight.shape[1])
    whole = pad(weight, (0, inputs - weight.shape[1], 0, outputs - len(weight)))
    panels = whole.view(torch.int32).view(-1, target.panel, inputs // 4).transpose(1, 2).contiguous()
    codes, result = pad(codes, (0, inputs - codes.shape[1])), torch.empty(len(codes), outputs)
    zeros, ones = torch.zeros(outputs), torch.ones(outputs)
    arrays = codes, torch.ones(len(codes)), panels, zeros.view(torch.int32), ones, zeros, result
    compiler.compiled(matmul.int8_matmul, target)(*arrays, len(codes), inputs, outputs, 0)
    return result[:, : len(weight)]


def error(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def test_a_cpu_with_avx2_has_a_target_that_passes_its_self_test():
    assert {self_test.find_problem(CompiledOps(target)) for target in supported_targets()} == {None}


@each_target
@few
@given(st.integers(1, 400), st.integers(1, 300), st.integers(1, 200))
def test_the_product_gives_the_exact_sums(target, count, width, outputs):
    torch.manual_seed(count)
    weight, codes = torch.randint(-64, 65, (outputs, width)).char(), torch.randint(0, 256, (count, width)).byte()
    assert torch.equal(bare_product(target, codes, weight), (codes.double() @ weight.double().T).float())


@each_target
@pytest.mark.parametrize(
    ("function", "gated"),
    [
        *((name, False) for name in ["identity", "rms_norm", "layer_norm", *ACTIVATIONS]),
        ("silu", True),
        ("gelu_pytorch_tanh", True),
    ],
)
@few
@given(st.integers(1, 20), st.sampled_from([48, 64, 200]), st.sampled_from([40, 64]), st.booleans())
def test_a_projection_is_close_and_no_row_affects_another(target, function, gated, count, width, outputs, calibrated):
    torch.manual_seed(count)
    layers = [plain_linear(torch.randn(outputs, width), bias, torch.float32) for bias in (torch.randn(outputs), None)]
    norm = [torch.rand(width) + 0.5, torch.randn(width) if function == "layer_norm" else None, 1e-5]
    prologue = Prologue(function, *norm) if function.endswith("norm") else Prologue(function, gated=gated)
    rows, residual = 3 * torch.randn(count + 1, width * (1 + gated)) + 0.3, torch.randn(count + 1, 2 * outputs)
    projection = CompiledOps(target).projection(layers, prologue, calibrated=calibrated)
    projection(3 * torch.randn(50, rows.shape[1]))
    together = projection(rows, residual.clone())
    assert error(together, PLAIN.projection(layers, prologue)(rows.clone(), residual)) < 0.025
    rows[-1] = float("nan")
    apart = projection(rows, residual.clone())
    assert (torch.equal(apart[:-1], together[:-1]), bool(apart[-1].isnan().all())) == (True, True)
    assert torch.equal(projection(rows[:1], residual[:1].clone()), together[:1])


@each_target
@pytest.mark.parametrize("function", ACTIVATIONS)
def test_each_activation_is_torchs_far_within_what_int8_resolves(target, function):
    """A row with one value is quantized without error, and the identity's weights are too."""
    values = torch.linspace(-12, 12, 999)
    layer = plain_linear(torch.eye(64), None, torch.float32)
    found = CompiledOps(target).projection([layer], Prologue(function))(
        torch.nn.functional.pad(values[:, None], (0, 63))
    )[:, 0]
    found *= 63.5 / 64 if target.saturates else 1  # its weights are 63.5 steps, rounded to even
    torch.testing.assert_close(found, ACTIVATIONS[function](values), atol=1e-4, rtol=1e-4)


@each_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_are_packed_from_their_stored_type(target, dtype):
    weight, rows, ops = torch.randn(70, 100).to(dtype), torch.randn(3, 100), CompiledOps(target)
    assert torch.equal(ops.linear(weight, None)(rows), ops.linear(weight.float(), None)(rows))


@each_target
def test_sums_do_not_saturate(target):
    weight = torch.ones(4, 256) @ torch.block_diag(*[hadamard(64)] * 4)
    assert CompiledOps(target).linear(weight, None)(weight[:1]).flatten().tolist() == pytest.approx([256] * 4, rel=0.01)


@each_target
@pytest.mark.parametrize("size", [16, 64, 72])
@few
@given(st.integers(1, 600), st.integers(1, 3), st.sampled_from([0.0, 1.0, 3.0]))
def test_full_attention(target, size, count, heads, sharpness):
    """With no sharpness every weight is the largest, and with equal values so is every sum."""
    torch.manual_seed(count)
    mixed, shape = torch.randn(2, count, 3 * heads * size), Heads(heads, heads, size, size**-0.5)
    mixed[..., : heads * size] *= sharpness
    mixed[1, :, 2 * heads * size :] = 5
    assert error(CompiledOps(target).full_attention(mixed, shape), PLAIN.full_attention(mixed, shape)) < 3e-3


@each_target
def test_full_attention_in_bfloat16(target):
    mixed, heads = torch.randn(2, 77, 3 * 2 * 72).bfloat16(), Heads(2, 2, 72, 72**-0.5)
    found = Bfloat16Ops(target).full_attention(mixed, heads)
    assert found.dtype == torch.bfloat16
    assert error(found.float(), PLAIN.full_attention(mixed.float(), heads)) < 4e-3


@each_target
@pytest.mark.parametrize("normalises", [False, True])
def test_rope(target, normalises):
    mixed, angles, heads = torch.randn(2, 19, 7 * 64), torch.randn(1, 19, 64), Heads(3, 2, 64, 1.0)
    norm, expected = Prologue("rms_norm", torch.randn(5, 64), None, 1e-6) if normalises else None, mixed.clone()
    CompiledOps(target).rope_(mixed, heads, angles.cos(), angles.sin(), norm)
    PLAIN.rope_(expected, heads, angles.cos(), angles.sin(), norm)
    torch.testing.assert_close(mixed, expected)


@each_target
@pytest.mark.parametrize(("size", "group"), [(64, 3), (256, 2)])
@few
@given(st.lists(st.integers(0, 63), min_size=1, max_size=5), st.sampled_from([None, 1, 20]))
def test_attention_in_the_cache(target, size, group, columns, window):
    torch.manual_seed(0)
    heads, mixed = Heads(2 * group, 2, size, size**-0.5, window), torch.randn(len(columns), 1, (2 * group + 4) * size)
    keys, values = (torch.randn(6, 2, 64, size).half() for _ in range(2))
    for row, column in enumerate(columns):  # what an earlier sequence left must not be read
        keys[row, :, column:] = values[row, :, column:] = float("nan")
    found = CompiledOps(target).attend_in_cache(mixed, heads, keys, values, torch.tensor(columns))
    queries, new_keys, new_values = heads.split(mixed)
    for row, column in enumerate(columns):
        assert torch.equal(keys[row, :, column], new_keys[row, :, 0].half())
        assert torch.equal(values[row, :, column], new_values[row, :, 0].half())
        seen = (store[row, :, max(0, column + 1 - (window or 64)) : column + 1].float() for store in (keys, values))
        expected = scaled_dot_product_attention(queries[row], *seen, enable_gqa=True)
        torch.testing.assert_close(found[row, 0], expected.flatten(), atol=1e-4, rtol=1e-4)


@each_target
def test_the_number_of_threads_changes_no_bit(target, request):
    ops, mixed = CompiledOps(target), torch.randn(1, 250, 3 * 3 * 64)
    linear = ops.linear(torch.randn(200, 576), None)
    alone = linear(mixed), ops.full_attention(mixed, Heads(3, 3, 64, 0.125))
    request.getfixturevalue("two_threads")
    assert all(map(torch.equal, alone, (linear(mixed), ops.full_attention(mixed, Heads(3, 3, 64, 0.125)))))


def test_machine_code_is_cached_and_damaged_code_is_compiled_again(monkeypatch, caplog):
    monkeypatch.setenv("MMTOOL_CACHE", "cache")
    monkeypatch.setattr(logging.getLogger("mmtool"), "propagate", True)
    caplog.set_level(logging.DEBUG, "mmtool")

    def compiles():
        caplog.clear()
        kernel = compiler.CompiledKernel(decoding.rope, supported_targets()[0], {"size": 32, "normalises": False})
        kernel(row := torch.ones(32), torch.full((32,), 2.0), torch.zeros(32), row, 1, 32, 1, 0.0)
        assert row.tolist() == [2] * 32
        return "Compiled rope" in caplog.text

    assert [compiles(), compiles()] == [True, False]
    (path,) = Path("cache/machine-code").iterdir()
    checksum, code = json.loads(path.read_text())
    for damage in (
        "",
        "[]",
        json.dumps([checksum, code[:-3]]),
        json.dumps([checksum, code[:200] + "AAAA" * 9 + code[236:].lower()]),
    ):
        path.write_text(damage)
        assert [compiles(), compiles()] == [True, False]


def test_a_wrong_kernel_gives_way_to_float32_with_a_warning(tiny_model, monkeypatch, request):
    command = ("caption", SAMPLES, "-m", tiny_model("smolvlm_wide"), "--precision", "int8", "--max-new-tokens", 1)
    assert "Warning" not in cli(*command, "-o", "compiled.parquet").stderr
    monkeypatch.setenv("MMTOOL_CACHE", "cache")
    monkeypatch.setattr(
        CompiledOps, "full_attention", lambda self, mixed, heads: PLAIN.full_attention(mixed, heads) * 1.1
    )
    self_test.passes.cache_clear()
    request.addfinalizer(self_test.passes.cache_clear)
    assert "are not used: their attention is wrong" in cli(*command).stderr
    assert footer()["precision"] == "float32"
    assert sum(captions("compiled.parquet")[path] == text for path, text in captions().items()) >= 3


@pytest.mark.parametrize("misuse", [lambda value: bool(value < 1), lambda value: value == 1])
def test_python_cannot_branch_on_a_kernels_value(misuse):
    with pytest.raises(TypeError, match=r"k\.when"):
        misuse(Builder("kernel", supported_targets()[0]).arguments[0])


def test_only_pages_that_a_file_backs_are_released():
    torch.save(torch.ones(100_000), "weights.pt")
    mapped, own = torch.load("weights.pt", mmap=True), torch.ones(10_000_000)
    host.note_mapped([mapped, own])
    assert [tensor in host._mapped for tensor in (mapped, own)] == [True, False]
    for tensor in (mapped, own):
        host.release_pages(tensor)
        assert tensor.min() == 1

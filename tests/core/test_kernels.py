import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmtool.core.compute import layers as kernels
from tests.helpers import SAMPLES, cli, footer, rows
from tests.scenes import FLOOD, SPAIN, segment_one

needs_int8 = pytest.mark.skipif(kernels.why_no_int8("cpu") is not None, reason="this CPU has no int8 product")


@needs_int8
@given(st.integers(1, 40), st.sampled_from([6, 48, 64, 200]), st.integers(1, 70), st.booleans(), st.integers(0, 99))
def test_int8_is_close_and_no_row_affects_another(count, width, outputs, calibrated, seed):
    torch.manual_seed(seed)
    inputs, weight, bias = torch.randn(count + 1, width), torch.randn(outputs, width), torch.randn(outputs)
    inputs[:, 3] *= 20
    inputs[-1] *= 1e4
    layer = kernels.Int8Linear(weight, bias, inputs[:-1] + torch.randn(8, 1, width) if calibrated else None)
    together = layer(inputs)
    assert torch.equal(together[:1], layer(inputs[:1].repeat(count + 1, 1))[:1])
    sizes = (inputs.norm(dim=1, keepdim=True) + 20) * weight.norm(dim=1)
    assert ((together - inputs @ weight.T - bias).abs() < 0.03 * sizes).all()


@pytest.mark.parametrize("rows_expected", [0, 64])
@given(st.lists(st.integers(1, 9), max_size=3), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_packed_products_are_torchs(rows_expected, shape, width, outputs, biased):
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(width, outputs, biased).requires_grad_(False), torch.randn(*shape, 2 * width)
    packed = kernels.fast_linear(plain.weight, plain.bias, "float32", rows_expected)
    for rows_given in inputs[..., :width], inputs[..., ::2], inputs[..., :width].contiguous():
        torch.testing.assert_close(packed(rows_given), plain(rows_given))


@needs_int8
def test_sums_do_not_saturate():
    weight = torch.ones(4, 64) @ torch.block_diag(*[kernels._hadamard(32)] * 2)
    assert kernels.Int8Linear(weight, None)(weight[:1]).flatten().tolist() == pytest.approx([64] * 4, rel=0.01)


def test_gelu_is_torchs():
    values = torch.linspace(-30, 30, 10001)
    expected = torch.nn.functional.gelu(values, approximate="tanh")
    torch.testing.assert_close(kernels.gelu_in_place(values, "tanh"), expected, atol=1e-6, rtol=1e-6)


def test_the_fallback_to_float32_announces_itself(tiny_model, monkeypatch):
    monkeypatch.setattr(kernels, "why_no_int8", lambda _: "it needs an x86 CPU with AVX2")
    result = cli("caption", SAMPLES, "-m", tiny_model("llava"), "--precision", "int8", "--max-new-tokens", 2)
    assert "Running in float32, not int8: it needs an x86 CPU" in result.stderr
    assert footer()["precision"] == "float32"


@needs_int8
@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_every_tuned_family_runs_in_int8(tiny_model, name):
    for precision in ("auto", "int8"):
        flags = ("--device", "cpu", "--precision", precision, "--max-new-tokens", 1, "-o", f"{precision}.parquet")
        cli("caption", SAMPLES, "-m", tiny_model(name), *flags)
    assert [footer(f"{precision}.parquet")["precision"] for precision in ("auto", "int8")] == ["float32", "int8"]
    pairs = zip(rows("auto.parquet"), rows("int8.parquet"), strict=True)
    assert sum(exact["caption"] == fast["caption"] for exact, fast in pairs) >= 3


@needs_int8
@pytest.mark.skipif(not FLOOD.exists(), reason="needs the data in ../shared")
def test_prithvi_reports_its_agreement_with_float32():
    exact = segment_one(SPAIN, model=FLOOD)["mask"]
    message = cli("segment", SPAIN, "-m", FLOOD, "--precision", "int8", "-o", "int8.parquet").stderr
    agreement = (segment_one(SPAIN, "--precision", "int8", model=FLOOD)["mask"] == exact).mean()
    assert 0.98 < agreement < 1
    assert float(message.split("agree on ")[1].split("%")[0]) == pytest.approx(100 * agreement, abs=0.02)

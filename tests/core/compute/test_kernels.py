import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmtool.core import Runtime
from mmtool.core.compute.backends import cpu, cpu_ops
from mmtool.core.compute.backends.compiled_ops import CompiledOps, CompiledProjection
from mmtool.core.compute.backends.cpu import cpu_limits
from mmtool.core.compute.backends.jit.targets import AVX2, AVX512_VNNI, supported_targets
from mmtool.core.compute.backends.ops import Prologue
from mmtool.core.compute.hardware import Hardware, PrecisionTraits, resolve_precision
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.models.layers.convolutions import replace_convolutions
from mmtool.models.prithvi.family import Prithvi
from tests.forcing import forced_logits, loaded_family
from tests.helpers import SAMPLES, cli, footer, needs_avx2, needs_shared, rows
from tests.scenes import FLOOD, PRITHVI, SPAIN, read, segment_one


def int8_layer(weight, bias=None, examples=None):
    return CompiledProjection(supported_targets()[0], [weight], [bias], Prologue(), examples)


@needs_avx2
@given(st.integers(1, 40), st.sampled_from([6, 48, 64, 200]), st.integers(1, 70), st.booleans(), st.integers(0, 99))
def test_int8_is_close_and_no_row_affects_another(count, width, outputs, calibrated, seed):
    torch.manual_seed(seed)
    inputs, weight, bias = torch.randn(count + 1, width), torch.randn(outputs, width), torch.randn(outputs)
    inputs[:, 3] *= 20
    inputs[-1] *= 1e4
    layer = int8_layer(weight, bias, (inputs[:-1] + torch.randn(8, 1, width)).flatten(0, 1) if calibrated else None)
    together = layer(inputs)
    assert torch.equal(together[:1], layer(inputs[:1].repeat(count + 1, 1))[:1])
    sizes = (inputs.norm(dim=1, keepdim=True) + 20) * weight.norm(dim=1)
    assert ((together - inputs @ weight.T - bias).abs() < 0.03 * sizes).all()


@needs_avx2
def test_an_int8_row_is_the_same_at_every_row_count():
    torch.manual_seed(0)
    layer, inputs = int8_layer(torch.randn(320, 256)), torch.randn(400, 256)
    whole = layer(inputs)
    assert all(torch.equal(layer(inputs[:count]), whole[:count]) for count in (1, 2, 16, 32, 33, 64, 200))


@pytest.mark.parametrize("rows_expected", [0, 64, 1024])
@given(
    st.lists(st.integers(1, 9), max_size=3),
    st.sampled_from([1, 7, 70, 260]),
    st.sampled_from([1, 70, 300]),
    st.booleans(),
)
def test_packed_products_are_torchs(rows_expected, shape, width, outputs, biased):
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(width, outputs, biased).requires_grad_(False), torch.randn(*shape, 2 * width)
    packed = Runtime(torch.device("cpu"), "float32").linear(plain.weight, plain.bias, rows=rows_expected)
    for rows_given in inputs[..., :width], inputs[..., ::2], inputs[..., :width].contiguous():
        torch.testing.assert_close(packed(rows_given), plain(rows_given))


@needs_avx2
def test_a_wrong_packed_product_gives_way_to_torchs(monkeypatch, request):
    def kind():
        cpu_ops.can_pack.cache_clear()
        return type(Runtime(torch.device("cpu"), "float32").linear(torch.randn(300, 300)))

    request.addfinalizer(cpu_ops.can_pack.cache_clear)
    assert kind() is cpu_ops.PackedLinear
    forward = cpu_ops.PackedLinear.forward
    monkeypatch.setattr(cpu_ops.PackedLinear, "forward", lambda self, rows: forward(self, rows) * 1.01)
    assert kind() is torch.nn.Linear


def test_gelu_is_torchs():
    values = torch.linspace(-30, 30, 10001)
    expected = torch.nn.functional.gelu(values, approximate="tanh")
    torch.testing.assert_close(
        cpu_ops.Float32Ops().activate("gelu_pytorch_tanh", values), expected, atol=1e-6, rtol=1e-6
    )


@needs_avx2
def test_an_int8_table_keeps_to_its_kernel_set(tiny_model, monkeypatch):
    job = "caption", SAMPLES, "-m", tiny_model("llava"), "--precision", "int8", "--max-new-tokens", 2
    used, build = set(), CompiledOps.__init__
    monkeypatch.setattr(CompiledOps, "__init__", lambda self, target: used.add(target.name) or build(self, target))
    monkeypatch.setattr(cpu, "passes", lambda target: True)
    monkeypatch.setattr(cpu, "supported_targets", lambda: (AVX2,))
    cli(*job, "--limit", 1)
    monkeypatch.setattr(cpu, "supported_targets", lambda: (AVX512_VNNI, AVX2))
    cli(*job, "--limit", 2)
    assert (footer()["kernels"], used) == ("AVX2", {"AVX2"})
    monkeypatch.setattr(cpu, "supported_targets", tuple)
    assert "Nothing to do" in cli(*job, "--limit", 2).stderr
    assert "begun in int8, on the AVX2 kernels" in cli(*job, status=2).stderr
    assert len(rows()) == 2
    assert "Running in float32, not int8: it needs a CPU with" in cli(*job, "-o", "new.parquet").stderr
    assert (footer("new.parquet")["precision"], "kernels" in footer("new.parquet")) == ("float32", False)


def test_no_back_end_reads_the_clock():
    """Only the compiler does, for its log."""
    sources = Path(cpu.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"import time|from time", path.read_text())] == ["compiler.py"]


@pytest.mark.parametrize(
    ("flags", "cap", "grants_amx", "captions", "others"),
    [
        (["avx2"], "", False, "float32", "float32"),
        (["avx2", "avx512_f"], "", False, "float32", "float32"),
        (["avx2", "avx512_bf16"], "", False, "bfloat16", "float32"),
        (["avx2", "avx512_bf16"], "avx2", False, "float32", "float32"),
        (["avx2", "avx512_bf16", "amx_bf16"], "", True, "bfloat16", "bfloat16"),
        (["avx2", "avx512_bf16", "amx_bf16"], "", False, "bfloat16", "float32"),
        (["avx2", "avx512_bf16", "amx_bf16"], "AVX512_CORE_BF16", True, "bfloat16", "float32"),
    ],
)
def test_auto_follows_the_cpus_flags(flags, cap, grants_amx, captions, others, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True))
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: grants_amx)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    for batch_size in (None, 1, 64):
        hardware = Hardware("cpu", batch_size=batch_size)
        assert resolve_precision(hardware, None, lambda: PrecisionTraits(prefers_bfloat16=True)) == captions
        assert resolve_precision(hardware, None) == others
        assert resolve_precision(hardware, "float16") == "float16"


def test_a_larger_cpu_gets_larger_batches():
    small, large = cpu_limits(2), cpu_limits(64)
    assert all(size > vars(small)[name] for name, size in vars(large).items())
    assert large.prefill_tokens // 100 >= 64, "a prompt of one view takes under 100 positions, and each core needs one"


@needs_avx2
@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "smolvlm"])
@pytest.mark.slow
def test_every_tuned_family_runs_in_int8(tiny_model, name):
    for precision in ("auto", "int8"):
        flags = ("--device", "cpu", "--precision", precision, "--max-new-tokens", 1, "-o", f"{precision}.parquet")
        cli("caption", SAMPLES, "-m", tiny_model(name), *flags)
    assert [footer(f"{precision}.parquet")["precision"] for precision in ("auto", "int8")] == ["float32", "int8"]
    pairs = zip(rows("auto.parquet"), rows("int8.parquet"), strict=True)
    assert sum(exact["caption"] == fast["caption"] for exact, fast in pairs) >= 3


@needs_avx2
@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "smolvlm", "smolvlm_wide"])
def test_int8_follows_float32_through_the_decoding_steps(tiny_model, name):
    tokens = torch.randint(8, 264, (3, 10), generator=torch.Generator().manual_seed(0))
    families = [loaded_family(tiny_model(name), precision) for precision in ("float32", "int8")]
    exact, fast = (forced_logits(family, SAMPLES / "coffee.png", tokens) for family in families)
    errors = (fast - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.shape == (3, 11)
    assert 0 < errors.min() <= errors.mean(0).max() < 0.15


@needs_avx2
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("int8", 0.02)])
@pytest.mark.parametrize("channels", [(5, 7), (64, 128)])
@pytest.mark.parametrize("side", [1, 2, 3])
def test_convolutions_as_products_equal_torchs(precision, tolerance, channels, side):
    torch.manual_seed(0)
    layer = torch.nn.ConvTranspose2d(*channels, 2, 2) if side == 2 else torch.nn.Conv2d(*channels, side, 1, side // 2)
    model, maps = torch.nn.Sequential(layer).requires_grad_(False), torch.randn(2, channels[0], 6, 9)
    expected = model(maps)
    replace_convolutions(model, Runtime(torch.device("cpu"), precision).backend.ops(precision))
    assert model[0] is not layer
    assert (model(maps) - expected).norm() < tolerance * expected.norm()
    assert precision != "int8" or torch.equal(model(maps)[1:], model(maps[1:]))


@needs_avx2
@needs_shared
@pytest.mark.slow
def test_prithvis_mask_in_int8_is_nearly_that_of_float32():
    exact, fast = (segment_one(SPAIN, "--precision", name, model=FLOOD)["mask"] for name in ("float32", "int8"))
    assert 0.98 < (fast == exact).mean() < 1


def test_only_families_that_ask_for_it_get_bfloat16_with_avx_512(tiny_model, swatch, monkeypatch):
    monkeypatch.setattr("mmtool.core.compute.backends.cpu.bfloat16_unit", lambda: "AVX-512")
    for model, precision in (tiny_model("llava"), "bfloat16"), (swatch.folder, "float32"):
        cli("caption", SAMPLES, "-m", model, "--limit", 1, "--max-new-tokens", 1, "--overwrite")
        assert footer()["precision"] == precision


@needs_avx2
@needs_shared
@pytest.mark.parametrize("name", ["a-flood-upernet", "b-burnscars-unet", "c-temporal-fcn"])
def test_each_prithvi_decoder_in_int8_follows_float32(name):
    logits = []
    for precision in "float32", "int8":
        family = Prithvi(ModelChoice(PRITHVI / name).find())
        family.load(Runtime(torch.device("cpu"), precision))
        tile = family.process_raster(family.dummy_input())
        tile.pixels.normal_(generator=torch.Generator().manual_seed(0))
        logits.append(torch.inference_mode()(family.predict)([tile]))
    assert 0 < (logits[1] - logits[0]).norm() < 0.1 * logits[0].norm()


@pytest.mark.slow
@needs_avx2
@needs_shared
def test_prithvi_in_int8_does_not_depend_on_the_batch():
    flags = "--precision", "int8", "--tile", 200, "--probabilities", "--batch-size"
    alone, together = (read(segment_one(SPAIN, *flags, size, model=FLOOD)["probabilities_path"]) for size in (1, 5))
    assert alone.tobytes() == together.tobytes()

"""The kernels of processors that the tests may not run on. ARM's go through the usual checks under qemu."""

import subprocess
from pathlib import Path

import pytest
import torch

from mmtool.core.compute.backends import cpu, self_test
from mmtool.core.compute.backends.compiled_ops import CompiledOps
from mmtool.core.compute.backends.jit import attention, compiler, matmul, targets
from mmtool.core.compute.backends.jit.targets import AVX_VNNI, NEON, NEON_I8MM
from mmtool.core.compute.backends.ops import ACTIVATIONS
from mmtool.quant.cache import CalibratedCache
from tests import emulation
from tests.core.compute import test_compiled_kernels as usual
from tests.forcing import forced_logits, loaded_family
from tests.helpers import SAMPLES, cli, needs_avx2

each_arm_target = pytest.mark.parametrize("target", [NEON, NEON_I8MM], ids=lambda target: target.dot)


@pytest.fixture
def emulated(monkeypatch):
    if not emulation.IS_INSTALLED:
        pytest.skip("needs Debian's qemu-user-static and binutils-aarch64-linux-gnu")
    native = compiler.CompiledKernel

    def build(kernel, target, constants):
        return (emulation.EmulatedKernel if target.is_arm else native)(kernel, target, constants)

    monkeypatch.setattr(compiler, "CompiledKernel", build)


@each_arm_target
@pytest.mark.parametrize(("count", "width", "outputs"), [(1, 64, 16), (7, 300, 70), (203, 130, 200)])
def test_the_product_gives_the_exact_sums(emulated, target, count, width, outputs):
    weight, codes = torch.randint(-128, 128, (outputs, width)).char(), torch.randint(0, 256, (count, width)).byte()
    values = codes if target.zero_code else codes.view(torch.int8)
    assert torch.equal(usual.bare_product(target, codes, weight), (values.double() @ weight.double().T).float())


def test_sdot_and_usdot_give_the_same_bits(emulated):
    weight, bias, rows = torch.randn(70, 200), torch.randn(70), torch.randn(13, 200)
    assert torch.equal(*(CompiledOps(target).linear(weight, bias)(rows) for target in (NEON, NEON_I8MM)))


@pytest.mark.slow
@pytest.mark.parametrize("function", ["identity", "rms_norm", "layer_norm", *ACTIVATIONS])
def test_projections(emulated, function):
    check = usual.test_a_projection_is_close_and_no_row_affects_another.hypothesis.inner_test
    check(NEON, function, gated=function == "silu", count=6, width=202, outputs=40, calibrated=True)


@pytest.mark.slow
@each_arm_target
def test_the_other_kernels(emulated, target):
    assert self_test.find_problem(CompiledOps(target)) is None
    usual.test_rope(target, normalises=True)
    usual.test_weights_are_packed_from_their_stored_type(target, torch.bfloat16)
    usual.test_weights_are_packed_from_their_stored_type(target, torch.float16)
    usual.test_attention_in_the_cache.hypothesis.inner_test(target, 64, 3, columns=[0, 30, 63], window=20)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "int8", "int4"])
def test_attention_in_a_quantized_cache(emulated, tiny_model, kind, monkeypatch):
    model, photo, tokens = tiny_model("smolvlm_wide"), SAMPLES / "coffee.png", torch.arange(20, 26).view(2, 3)
    cli("calibrate-kv", photo, "-m", model, "--format", kind, "--no-eval", "--max-new-tokens", 4, "-o", "kv")
    family, calls, attend = loaded_family(model, "float32"), [], cpu.attend_in_codes
    monkeypatch.setattr(cpu, "attend_in_codes", lambda *arguments: calls.append(1) or attend(*arguments))
    monkeypatch.setattr(cpu, "supported_targets", tuple)
    exact, plain = (forced_logits(family, photo, tokens, cache) for cache in (None, CalibratedCache("kv")))
    monkeypatch.setattr(cpu, "supported_targets", lambda: (NEON,))
    assert (forced_logits(family, photo, tokens, CalibratedCache("kv")) - plain).norm() < 0.2 * (exact - plain).norm()
    assert len(calls) >= 9


@needs_avx2
def test_avx_vnni_compiles_to_its_own_instructions_and_none_of_avx_512():
    """Where the CPU has AVX-VNNI, the usual checks run it too."""
    for kernel, constants, wanted in (
        (matmul.int8_matmul, {}, "vpdpbusd"),
        (attention.attention, {"size": 64}, "vpdpwssd"),
    ):
        Path("kernel.o").write_bytes(emulation.cross_compiled(kernel, AVX_VNNI, constants))
        listing = subprocess.run(["objdump", "-d", "kernel.o"], capture_output=True, text=True, check=True).stdout
        assert listing.count(wanted) == listing.count(f"{{vex}} {wanted}") > 0
        assert "zmm" not in listing


@pytest.mark.parametrize(
    ("level", "flags", "cap", "expected"),
    [
        ("AVX2", ["avx_vnni"], "", ["AVX-VNNI", "AVX2"]),
        ("AVX2", ["avx_vnni", "avx512_vnni"], "avx2", ["AVX2"]),
        ("AVX512", ["avx512_vnni"], "", ["AVX-512 VNNI", "AVX-512", "AVX2"]),
        ("DEFAULT", ["dot"], "", ["NEON"]),
        ("SVE256", ["dot", "i8mm"], "", ["NEON", "NEON"]),
        ("DEFAULT", ["neon"], "", []),
    ],
)
def test_a_cpu_gets_only_what_it_can_run(level, flags, cap, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", cap)
    assert [target.name for target in targets.supported_targets.__wrapped__()] == expected

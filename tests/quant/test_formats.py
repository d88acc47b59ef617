import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmtool.core.engine.kv_cache import SlotCache
from mmtool.quant.cache import CalibratedCache
from mmtool.quant.formats import Quantizer, Range
from mmtool.quant.settings import GRANULARITIES, Scheme
from tests.helpers import SAMPLES, captions, cli, footer
from tests.kv import OUT, calibrate


@given(st.sampled_from(["int8", "int4"]), st.sampled_from(GRANULARITIES), st.booleans(), st.integers(0, 999))
def test_integers_are_within_half_a_step(name, granularity, symmetric, seed):
    torch.manual_seed(seed)
    states = torch.randn(2, 3, 20, 8) * torch.rand(3, 1, 8) * 50 + torch.randn(3, 1, 8)
    fitted = Quantizer.fit(Scheme(name, granularity, symmetric), Range.of(states), "keys")
    assert fitted.scale.numel() == {"tensor": 1, "head": 3, "channel": 24}[granularity]
    assert ((fitted.unpack(fitted.pack(states), torch.float32) - states).abs() <= fitted.scale * 0.501).all()
    assert fitted.clipped(states) == 0 < fitted.clipped(states * 2)


def test_every_fp8_code_reads_as_torch_reads_it():
    codes = torch.tensor([code for code in range(-128, 128) if code & 127 != 127], dtype=torch.int8)
    one = Quantizer("fp8", torch.ones(1), torch.zeros(1))
    assert torch.equal(one.unpack(codes, torch.float32), codes.view(torch.float8_e4m3fn).float())
    assert one.unpack(one.pack(torch.tensor([1e9, -1e9])), torch.float32).tolist() == [448, -448]


@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])
@pytest.mark.slow
def test_caption_really_stores_its_cache_in_the_format(tiny_model, name, monkeypatch):
    sizes, advance, model = [], SlotCache.advance, tiny_model(name)

    def measured(cache):
        sizes.append(sum(store[0, :, 0].nbytes for layer in cache._layers[:3] for store in layer[:2]))
        return advance(cache)

    def caption(output, *flags):
        cli("caption", SAMPLES, "-m", model, "--max-new-tokens", 5, "-o", f"{output}.parquet", *flags)
        return captions(f"{output}.parquet"), sizes[-1]

    monkeypatch.setattr(SlotCache, "advance", measured)
    exact, full = caption("exact")
    norms = 3 * 2 * 2 * 2  # for each layer, head, and key or value
    for form, flags, expected in [
        ("fp8", ["fp8"], full // 4),
        ("static8", ["int8", "--asymmetric"], full // 4),
        ("static4", ["int4", "--granularity", "channel"], full // 8),
        ("int8", ["int8"], full // 4 + norms),
        ("int4", ["int4"], full // 8 + norms),
    ]:
        calibrate(model, SAMPLES, "--format", *flags, "--no-eval", "--max-new-tokens", 5, "--overwrite")
        found, size = caption(form, "--kv-cache", OUT)
        assert size == expected
        assert found == caption(f"{form}-alone", "--kv-cache", OUT, "--batch-size", 1)[0]
        assert flags[0] != "int8" or sum(found[path] == exact[path] for path in exact) >= 3
    assert footer("int4.parquet")["kv_cache"] == CalibratedCache(OUT).setting
    assert "--kv-cache was" in cli("caption", SAMPLES, "-m", model, "-o", "int4.parquet", status=2).stderr
    assert (
        "calibrate this one" in cli("caption", SAMPLES, "-m", tiny_model("llava"), "--kv-cache", OUT, status=2).stderr
    )

"""The CUDA paths against the CPU's, on tiny random models."""

import numpy as np
import pytest
import torch

from tests.helpers import SAMPLES, captions, cli, footer, needs_shared

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl", "smolvlm", "llava_next"])
def test_captions(tiny_model, name):
    command = ("caption", SAMPLES, "-m", tiny_model(name), "--max-new-tokens", 12)
    for device in ("cpu", "cuda"):
        cli(*command, "--device", device, "--precision", "float32", "-o", f"{device}.parquet")
    assert captions("cuda.parquet") == captions("cpu.parquet")
    cli(*command)
    assert footer()["precision"] in ("bfloat16", "float16")


@needs_shared
def test_prithvi():
    pytest.importorskip("rasterio")
    from tests.scenes import FLOOD, SPAIN, read, segment_one

    cpu, cuda = (
        read(
            segment_one(SPAIN, "--device", device, "--tile", 224, "--probabilities", model=FLOOD)["probabilities_path"]
        )
        for device in ("cpu", "cuda")
    )
    assert np.nanmean(np.abs(cpu - cuda)) < 0.02

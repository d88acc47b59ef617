"""The scores for vLLM's caches, against whole forward passes. `make engines` holds the arithmetic to vLLM's own."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from mmtool.quant import vllm_caches
from tests.helpers import rows
from tests.kv import OUT, calibrate, report, tapped_logits, write_ids


def in_fp8(values, scale=1):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def test_each_cache_and_mixture_scores_as_a_whole_pass_does_and_the_smallest_is_recommended(tiny_model, monkeypatch):
    write_ids("ids.jsonl", [30] * 4)
    held_out = write_ids("held.jsonl", [30] * 2, seed=1)
    job = tiny_model("qwen3"), "ids.jsonl", "--eval", "held.jsonl"
    calibrate(*job)
    (fp8,) = report()["vllm"]
    limit = 0.9 * fp8["kl"]
    said = calibrate(*job, "--compare", "--overwrite", "--max-kl", limit).stderr
    model, scales = AutoModelForCausalLM.from_pretrained(job[0]), rows(OUT / "scales.parquet")
    attend, rounds = torch.nn.functional.scaled_dot_product_attention, []

    def rounding(queries, *rest, **more):
        return attend(in_fp8(queries) if rounds.pop() else queries, *rest, **more)

    def divergences(cache, ids):
        def tap(layer, which, states):
            name = None if cache is None or layer in cache["exact_layers"] else cache["format"]
            if which == "key":
                name = {"int4": "int8", "nvfp4": "int8"}.get(name) if name and cache["wide_keys"] else name
                rounds.append(name in ("fp8", "nvfp4"))
            if name in (None, "fp8"):
                return in_fp8(states, scales[layer][f"{which[0]}_scale"][0]) if name else states
            return getattr(vllm_caches, name if name == "nvfp4" else f"{name}_per_token_head")(states)

        return tapped_logits(model, {"input_ids": torch.tensor([ids])}, tap).log_softmax(-1)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", rounding)
    exact, caches = torch.cat([divergences(None, ids) for ids in held_out]), report()["vllm"]
    for cache in caches:
        kl = (exact.exp() * (exact - torch.cat([divergences(cache, ids) for ids in held_out]))).sum(-1)
        assert (cache["kl"], cache["kl_p99"]) == pytest.approx((kl.mean().item(), np.percentile(kl, 99)), rel=0.05)
    assert [cache["cache_bytes_per_token"] for cache in caches[:4]] == [12 * size for size in (16, 20, 12, 9)]
    assert {(bool(cache["exact_layers"]), cache["wide_keys"]) for cache in caches} == {(0, 0), (0, 1), (1, 0)}
    under = [cache for cache in caches if cache["flags"] and max(cache["kl"], cache["kl_joined"]) <= limit]
    best = min(under, key=lambda cache: cache["cache_bytes_per_token"])["flags"]
    assert (report()["recommended_vllm"], f"For vLLM: {best}" in said) == (best, True)

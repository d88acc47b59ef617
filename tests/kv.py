"""Independent answers for KV calibration: whole-model forward passes of transformers."""

import json
from pathlib import Path

import torch
from transformers import DynamicCache

from tests import tiny
from tests.helpers import cli, rows

OUT = Path("kv-calibration")


def calibrate(model, *arguments, status=0):
    return cli("calibrate-kv", "-m", model, "--precision", "float32", *arguments, status=status)


def report():
    return json.loads((OUT / "report.json").read_text())


def write_ids(path, lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lists = [torch.randint(len(tiny.CONTROLS), tiny.VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
    Path(path).write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in lists))
    return lists


def tapped_logits(model, inputs, tap):
    """`tap(layer, which, states)` sees or replaces what goes into the cache."""

    class Tapped(DynamicCache):
        def update(self, keys, values, layer, *arguments, **options):
            return super().update(tap(layer, "key", keys), tap(layer, "value", values), layer, *arguments, **options)

    with torch.no_grad():
        return model(**inputs, cache=Tapped(config=model.config), use_cache=True).logits[0]


def assert_statistics_of(model, all_inputs):
    seen = {}

    def keep(layer, which, states):
        seen.setdefault((layer, which), []).append(states[0])
        return states

    for inputs in all_inputs:
        tapped_logits(model, inputs, keep)
    found = rows(OUT / "stats.parquet")
    assert {(row["layer"], row["tensor"]) for row in found} == set(seen)
    for row in found:
        states = torch.cat(seen[row["layer"], row["tensor"]], dim=1)[row["head"]]
        for name, expected in ("min", states.amin(0)), ("max", states.amax(0)), ("absmax", states.abs().amax(0)):
            torch.testing.assert_close(torch.tensor(row[name]), expected, atol=2e-4, rtol=1e-4)

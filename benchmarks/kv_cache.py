"""Quantized KV caches: the KL that each format costs, and the time of a decoding step with it."""

import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness import MMTOOL, PHOTOS, SHARED, SMOLVLM, measure, print_header, print_machine, print_row

SMOLLM, DATA = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED / "data/kv"
OTHER_PROSE = Path("/usr/share/common-licenses/GPL-3")
FORMATS = ("fp8", "int8", "int4")
STEPS = 24


def compared(title, folder, *arguments):
    measure(MMTOOL, "calibrate-kv", *arguments, "--compare", "--overwrite", "-qo", folder)
    report = json.loads((folder / "report.json").read_text())
    caches = {cache["format"]: cache for cache in report["comparison"]}
    for cache in report["vllm"]:
        if not cache["exact_layers"]:
            caches[f"vLLM {cache['format']}{', wide keys' * cache['wide_keys']}"] = cache
    for name, cache in caches.items():
        low, high = cache["kl_interval"]
        kls = f"{cache['kl']:.2g} ({low:.2g} to {high:.2g})", f"{cache['kl_joined']:.2g}"
        print_row(title, name, *kls, report["joined_length"], f"{cache['bits_per_value']:.2f}")


def quality(folder):
    print_header("KL from the unquantized model", "Scored on", "Format", "As given", "Joined", "Tokens joined", "Bits")
    for text in DATA / "eval-ids.json", DATA / "wikitext2-eval.txt", OTHER_PROSE:
        compared(text.name, folder, DATA / "calib-ids.json", "-m", SMOLLM, "--eval", text)


def photos(folder):
    print_header("KL, SmolVLM-256M", "Scored on", "Format", "As given", "Joined", "Tokens joined", "Bits")
    compared("40 photos", folder, PHOTOS, "-m", SMOLVLM["256M"], "--samples", 20, "--eval-samples", 40)


def steps(folder):
    """One model serves every cache, and the caches take turns step by step."""
    import torch
    from PIL import Image

    from mmtool.core import CaptionFamily
    from mmtool.core.compute.hardware import Hardware
    from mmtool.core.engine.quantized_cache import slot_cache
    from mmtool.core.flags.caption import DEFAULT_PROMPT
    from mmtool.core.loading.checkpoint import ModelChoice
    from mmtool.core.registry.registry import registry
    from mmtool.quant.cache import CalibratedCache

    for form in FORMATS:
        measure(
            MMTOOL,
            "calibrate-kv",
            DATA / "calib-ids.json",
            "--samples",
            2,
            "--format",
            form,
            "--no-eval",
            "-qo",
            folder / form,
        )
    checkpoint = ModelChoice(SMOLVLM["500M"]).find()
    family = registry.family_for(checkpoint, CaptionFamily)(checkpoint, "low")
    family.load(Hardware("cpu").runtime("int8"))
    formats = {"plain": None} | {form: CalibratedCache(folder / form) for form in FORMATS}
    text = (DATA / "wikitext2-eval.txt").read_text()
    print_header("A decoding step, SmolVLM-500M", "Tokens cached", "Sequences", "Unquantized, ms", *FORMATS)
    with torch.inference_mode():
        family.encode([visual := family.process_images([Image.open(min(PHOTOS.glob("*.jpg"))).convert("RGB")])])
        ids = family.tokenizer(text)["input_ids"][: 3072 - len(family.prompt(visual, "", None).ids)]
        for question, batches in (DEFAULT_PROMPT, (1, 8, 32, 60)), (family.tokenizer.decode(ids), (1, 8)):
            prompt = family.prompt(visual, question, None)
            prefilled = family.prefill([prompt])
            for rows in batches:
                caches = {name: slot_cache(family.runtime.backend, own) for name, own in formats.items()}
                for cache in caches.values():
                    for _ in range(rows):
                        cache.turn_by(lambda given=prefilled: family.rotary(given.positions))
                        cache.admit(prefilled.states, rows, len(prompt.ids) + STEPS)
                plain, *others = median_steps(family, caches, rows, prefilled.next_positions[0])
                print_row(len(prompt.ids), rows, f"{plain * 1e3:.1f}", *(f"{own / plain:.2f}x" for own in others))


def median_steps(family, caches, rows, start):
    import torch

    seconds = defaultdict(list)
    for step in range(STEPS):
        tokens, positions = torch.full((rows,), 500 + step), torch.full((rows,), start + step)
        for name, cache in caches.items():
            began = time.perf_counter()
            cache.advance()
            cache.turn_by(lambda given=positions: family.rotary(given[:, None]))
            family.step(tokens, positions, cache)
            seconds[name].append(time.perf_counter() - began)
    return [statistics.median(own) for own in seconds.values()]


print_machine()
for part in sys.argv[1:] or ["quality", "photos", "steps"]:
    with tempfile.TemporaryDirectory() as scratch:
        {"quality": quality, "photos": photos, "steps": steps}[part](Path(scratch))

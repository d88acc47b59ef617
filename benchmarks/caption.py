"""Captioning speed beside transformers and OpenVINO, on the shared photos. The contenders take turns."""

import argparse
import os

from harness import (
    AVX2_CAP,
    CACHE,
    HERE,
    PHOTOS,
    SMOLVLM,
    command_of,
    contender,
    has_bfloat16,
    print_header,
    print_machine,
    print_row,
)
from peers import python_of
from qwen_model import qwen_model
from turns import in_turns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["defaults", "long", "qwen"])
parser.add_argument("--batches", type=int, nargs="+", help="batch sizes to try for every peer")
parser.add_argument("--photos", type=int, help="use only so many, for a slow machine")
parser.add_argument("--only", nargs="+", default=[""], help="run only contenders whose names hold one of these")
parser.add_argument("--avx2", action="store_true", help="cap all contenders to AVX2")
arguments = parser.parse_args()
os.environ |= AVX2_CAP if arguments.avx2 else {}
photos = sorted(PHOTOS.glob("*.jpg"))[: arguments.photos]
samples = sorted((HERE.parent / "samples/photos").iterdir())


def openvino(job, batch, static):
    exported = CACHE / f"{job['model'].rpartition('/')[2]}-openvino"
    own = {"python": python_of("openvino"), "exported": exported, "calibration": samples if static else None}
    if not exported.with_name(exported.name + "-static" * static).exists():
        contender("caption_openvino.py", **job | own | {"photos": photos[:1], "tokens": 1}, batch=1)
    return command_of("caption_openvino.py", **job | own, batch=batch)


def compare(title, job, ours, precisions, batches):
    """Each turn's length is about in proportion to the contender's time, so that all end together."""
    makers = {
        f"mmtool, {own}": (lambda own=own: command_of("caption_mmtool.py", **job, precision=own), turn)
        for own, turn in ours.items()
    }
    for batch in batches["OpenVINO"] and (arguments.batches or batches["OpenVINO"]):
        makers[f"OpenVINO, static tower, batch {batch}"] = lambda batch=batch: openvino(job, batch, True), 3
        makers[f"OpenVINO, int8 weights, batch {batch}"] = lambda batch=batch: openvino(job, batch, False), 4
    for batch in arguments.batches or batches["transformers"]:
        for own in precisions:
            command = command_of("caption_transformers.py", **job, batch=batch, precision=own)
            makers[f"transformers, {own}, batch {batch}"] = lambda command=command: command, 7
    runs = in_turns(
        {name: (make(), turn) for name, (make, turn) in makers.items() if any(word in name for word in arguments.only)}
    )
    own = {name: run for name, run in runs.items() if name.startswith("mmtool")}
    exact = runs["mmtool, float32"].result["captions"] if "mmtool, float32" in runs else []
    columns = "Precision", "Tokens", "Longest, words", "Same as float32", "Peak GB"
    print_header(title, "Contender", "s/image", *(f"Lead of {name}" for name in own), *columns)
    for name, run in runs.items():
        captions, leads = run.result["captions"], [f"{run.seconds / one.seconds:.2f}x" for one in own.values()]
        same = sum(a == b for a, b in zip(exact, captions, strict=False)) if exact else ""
        facts = (
            run.result.get("precision", ""),
            run.result["tokens"],
            max(len(text.split()) for text in captions),
            same,
            run.gigabytes,
        )
        print_row(name, f"{run.seconds / len(captions):.2f}", *leads, *facts)
    return runs


def defaults():
    job = {"model": SMOLVLM["500M"], "prompt": "Write a short caption for this image.", "tokens": 256, "photos": photos}
    job["is_default"] = True
    best = "bfloat16" if has_bfloat16() else "float32"
    contenders = {"auto": 2}, [best], {"OpenVINO": [20], "transformers": [20]}
    answers = zip(*(run.result["captions"] for run in compare("The defaults", job, *contenders).values()), strict=True)
    # One caption that loops to the token limit holds up a peer's whole batch, which flatters mmtool.
    calm = [photo for photo, own in zip(photos, answers, strict=True) if max(len(one.split()) for one in own) < 100]
    if calm != photos:
        compare(f"The {len(calm)} photos on which no caption loops", job | {"photos": calm}, *contenders)


def long():
    job = {"model": SMOLVLM["256M"], "prompt": "Describe this image in detail.", "tokens": 256, "photos": photos}
    compare("Long captions", job, {"auto": 2, "float32": 4}, ["float32"], {"OpenVINO": [30], "transformers": [60]})


def qwen():
    job = {"model": qwen_model(), "prompt": "Describe.", "tokens": 64, "photos": photos[:16]}
    best = "bfloat16" if has_bfloat16() else "float32"
    compare("Qwen3-VL 2B", job, {"auto": 4, "int8": 2}, [best], {"OpenVINO": [], "transformers": [16]})


print_machine()
for part in arguments.parts:
    {"long": long, "defaults": defaults, "qwen": qwen}[part]()

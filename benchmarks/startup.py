"""What a short run pays for: imports and loading. And what a second core gains."""

import argparse
import os
import sys
import tempfile
from statistics import median

from harness import (
    AVX2_CAP,
    HERE,
    MMTOOL,
    PHOTOS,
    SMOLVLM,
    command_of,
    contender,
    measure,
    print_header,
    print_machine,
    print_row,
)
from prithvi_model import full_size_model
from qwen_model import qwen_model
from turns import in_turns

IMPORTS = "import torch; from transformers import Idefics3ForConditionalGeneration, Idefics3Processor"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["photo", "light", "loading", "cores"])
parser.add_argument("--avx2", action="store_true")
arguments = parser.parse_args()
os.environ |= AVX2_CAP if arguments.avx2 else {}
photos = sorted(PHOTOS.glob("*.jpg"))


def photo():
    commands = (sys.executable, "-c", IMPORTS), (MMTOOL, "caption", photos[0], "-qo", "-")
    _, *rounds = ([measure(*command).seconds for command in commands] for _ in range(6))
    imports, whole = map(median, zip(*rounds, strict=True))
    print_header("One photo, the median of five alternating runs", "Imports, s", "Whole command, s", "Ratio")
    print_row(f"{imports:.2f}", f"{whole:.2f}", f"{whole / imports:.2f}x")


def light():
    print_header("Commands without a model, the median of five", "Command", "Seconds", "Peak GB")
    with tempfile.TemporaryDirectory() as folder:
        measure(MMTOOL, "caption", PHOTOS, "-m", SMOLVLM["256M"], "--max-new-tokens", 8, "-q", cwd=folder)
        for words in (
            ("segment", HERE.parent / "samples/scenes", "-m", "mndwi"),
            ("export", "captions.parquet", "--webdataset", "shards"),
        ):
            runs = [measure(MMTOOL, *words, "--overwrite", "-q", cwd=folder) for _ in range(5)]
            print_row(words[0], f"{median(run.seconds for run in runs):.2f}", runs[-1].gigabytes)


def loading():
    print_header("Loading, GB above the imports", "Model", "Precision", "Weights as held", "Peak", "Ratio", "After")
    models = {f"SmolVLM-{size}": name for size, name in SMOLVLM.items()}
    models |= {"Qwen3-VL 2B": qwen_model(), "Prithvi 300M": full_size_model()}
    for name, model in models.items():
        for precision in ("int8", "float32"):
            job = {"model": model, "precision": precision, "segments": "Prithvi" in name}
            weights, peak, after = (size / 1e9 for size in contender("loading_mmtool.py", **job).result.values())
            print_row(name, precision, f"{weights:.2f}", f"{peak:.2f}", f"{peak / weights:.2f}x", f"{after:.2f}")


def cores():
    job = {"model": SMOLVLM["500M"], "prompt": "Write a short caption for this image.", "tokens": 256}
    command = command_of("caption_mmtool.py", **job, photos=photos[:16], precision="auto")
    usable = sorted(os.sched_getaffinity(0))
    counts = sorted({*(2**power for power in range(len(usable).bit_length())), len(usable)})
    runs = in_turns({n: (("taskset", "-c", ",".join(map(str, usable[:n])), *command), 1 + 3 / n) for n in counts})
    print_header("The defaults on 16 photos", "Cores", "s/image", "Speed-up")
    for count, run in runs.items():
        print_row(count, f"{run.seconds / 16:.2f}", f"{runs[1].seconds / run.seconds:.2f}x")


print_machine()
for part in arguments.parts:
    {"photo": photo, "light": light, "loading": loading, "cores": cores}[part]()

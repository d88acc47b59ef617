"""Captioning speed beside transformers and OpenVINO, on the shared photos."""

import argparse
import json
import tempfile
from pathlib import Path

from harness import (
    CACHE,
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
from peers import python_of
from PIL import Image
from turns import in_turns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["long", "defaults"])
parser.add_argument("--batches", type=int, nargs="+", help="batch sizes to try for every peer")
arguments = parser.parse_args()
photos = sorted(PHOTOS.glob("*.jpg"))


def long():
    job = {"model": SMOLVLM["256M"], "prompt": "Describe this image in detail.", "tokens": 256, "photos": photos}
    openvino = {"python": python_of("openvino"), "exported": CACHE / "smolvlm-openvino"}
    contender("caption_openvino.py", **job | openvino | {"photos": photos[:1], "tokens": 1}, batch=1)  # the export
    entries = {
        "mmtool, float32": (command_of("caption_mmtool.py", **job, precision="float32"), 3.0),
        "mmtool, int8": (command_of("caption_mmtool.py", **job, precision="int8"), 2.2),
        "transformers, batch 1": (command_of("caption_transformers.py", **job | {"photos": photos[:1]}, batch=1), 0.6),
    }
    for batch in arguments.batches or [60]:
        entries[f"transformers, batch {batch}"] = command_of("caption_transformers.py", **job, batch=batch), 4.2
    for batch in arguments.batches or [30]:
        entries[f"OpenVINO int8, batch {batch}"] = command_of("caption_openvino.py", **job | openvino, batch=batch), 3.5
    runs = in_turns(entries)
    paces = {name: run.seconds / len(run.result["captions"]) for name, run in runs.items()}
    exact = runs["mmtool, float32"].result["captions"]
    print_header("Long captions", "Contender", "s/image", "float32's lead", "int8's lead", "Same as float32", "Peak GB")
    for name, run in sorted(runs.items()):
        captions = run.result["captions"]
        leads = [f"{paces[name] / paces[f'mmtool, {precision}']:.2f}x" for precision in ("float32", "int8")]
        same = sum(a == b for a, b in zip(exact, captions, strict=False))
        print_row(name, f"{paces[name]:.2f}", *leads, f"{same}/{len(captions)}", run.gigabytes)


def defaults():
    job = {"model": SMOLVLM["500M"], "prompt": "Write a short caption for this image.", "tokens": 256, "photos": photos}
    with tempfile.TemporaryDirectory() as folder:
        for path in photos:
            image = Image.open(path)
            scale = (12e6 / image.width / image.height) ** 0.5
            large = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
            large.save(Path(folder, path.name), quality=92, icc_profile=image.info.get("icc_profile"))
        runs = {"mmtool": measure(MMTOOL, "caption", PHOTOS, "-qo", "-")}
        runs["mmtool, 12 MP"] = measure(MMTOOL, "caption", folder, "-qo", "-")
    for batch in arguments.batches or [20]:
        runs[f"transformers, batch {batch}"] = contender("caption_transformers.py", **job, batch=batch)
    print_header("The default model and prompt, whole command", "Contender", "Seconds", "Over mmtool's", "Peak GB")
    for name, run in runs.items():
        print_row(name, f"{run.seconds:.1f}", f"{run.seconds / runs['mmtool'].seconds:.2f}x", run.gigabytes)
    print(f"\nmmtool wrote {sum(json.loads(line)['tokens'] for line in runs['mmtool'].stdout.splitlines())} tokens.")


print_machine()
for part in arguments.parts:
    {"long": long, "defaults": defaults}[part]()

"""What int8 costs on the shared photos: teacher-forced KL from float32, and CIDEr with a paired interval."""

import argparse
import json

import numpy as np
import torch
from cider import cider
from forcing import divergences, load, log_probabilities, visuals_of
from harness import PHOTOS, SMOLVLM, print_header, print_machine, print_row
from PIL import Image, ImageOps

from mmtool.core import caption
from mmtool.core.compute.hardware import Hardware
from mmtool.core.loading.checkpoint import ModelChoice
from mmtool.core.registry.family import Family
from mmtool.core.registry.precision import measure_divergence
from mmtool.core.registry.registry import registry

SHORT, LONG, TOKENS, BATCH = "Write a short caption for this image.", "Describe this image in detail.", 48, 30
SHORT_PROMPTS = SHORT, "Describe this photo in one short sentence.", "Provide a one-sentence caption for the image."
REAL_WEIGHTS = [
    *SMOLVLM.values(),
    *(f"HuggingFaceTB/SmolVLM2-{size}-Video-Instruct" for size in SMOLVLM),
    "ibm-granite/granite-docling-258M",
    "docling-project/SmolDocling-256M-preview",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["proofs", "kl", "cider"])
parser.add_argument("--sizes", nargs="+", default=list(SMOLVLM))
arguments = parser.parse_args()
photos = sorted(PHOTOS.glob("*.jpg"))


def proofs():
    print_header("The proof that `auto` runs", "Checkpoint", "KL")
    for checkpoint in (ModelChoice(name).find() for name in REAL_WEIGHTS):
        kl = measure_divergence(registry.family_for(checkpoint, Family), checkpoint, Hardware("cpu").runtime("int8"))
        print_row(checkpoint.name, f"{kl:.4f}")


@torch.inference_mode()
def kl():
    print_header("int8 on the photos", "Model", "KL, all", "KL, long prompt", "KL, short prompt")
    for size in arguments.sizes:
        exact, fast = load(SMOLVLM[size], "float32"), load(SMOLVLM[size], "int8")
        by_prompt = {LONG: [], SHORT: []}
        for first in range(0, len(photos), BATCH):
            seen = {family: visuals_of(family, photos[first : first + BATCH]) for family in (exact, fast)}
            for prompt, values in by_prompt.items():
                wanted = log_probabilities(exact, seen[exact], prompt, TOKENS)
                forced = log_probabilities(fast, seen[fast], prompt, TOKENS, wanted.argmax(-1))
                values += divergences(wanted, forced, exact.stop_tokens).tolist()
        groups = by_prompt[LONG] + by_prompt[SHORT], *by_prompt.values()
        print_row(f"SmolVLM-{size}", *(f"{np.mean(values):.4f}" for values in groups))


def views_of(photo):
    """The photo, a crop of it, and another crop mirrored."""
    image = Image.open(photo).convert("RGB")
    return (
        image,
        ImageOps.crop(image, min(image.size) // 20),
        ImageOps.mirror(ImageOps.crop(image, min(image.size) // 10)),
    )


def cider_scores(model, precision, references):
    """(views x prompts, photos)."""
    scores = []
    for images in zip(*map(views_of, photos), strict=True):
        rows = caption(images, None, model=model, precision=precision, prompt=SHORT_PROMPTS, max_new_tokens=TOKENS).rows
        paths = sorted({row["path"] for row in rows}, key=lambda path: (len(path), path))
        texts = {(row["path"], row["prompt"]): row["caption"] or "" for row in rows}
        scores += [cider([texts[path, prompt] for path in paths], references) for prompt in SHORT_PROMPTS]
    return np.array(scores)


def paired_cider():
    listed = {row["file"]: row for row in map(json.loads, (PHOTOS / "references.jsonl").read_text().splitlines())}
    references = [listed[path.name]["captions"] for path in photos]
    print_header("CIDEr-D", "Model", "float32", "int8", "Difference", "95% interval", "Each view and prompt")
    for size in arguments.sizes:
        exact, fast = (cider_scores(SMOLVLM[size], precision, references) for precision in ("float32", "int8"))
        by_photo = (fast - exact).mean(0)  # one photo's captions are not independent, so photos are resampled
        low, high = np.quantile(
            np.random.default_rng(0).choice(by_photo, (10_000, len(photos))).mean(1), [0.025, 0.975]
        )
        each = " ".join(f"{difference:+.3f}" for difference in (fast - exact).mean(1))
        means = f"{exact.mean():.3f}", f"{fast.mean():.3f}", f"{by_photo.mean():+.3f}"
        print_row(f"SmolVLM-{size}", *means, f"{low:+.3f} to {high:+.3f}", each)


print_machine()
for part in arguments.parts:
    {"proofs": proofs, "kl": kl, "cider": paired_cider}[part]()

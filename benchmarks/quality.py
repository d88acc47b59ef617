"""What int8 costs on the shared photos: teacher-forced KL from float32, and CIDEr."""

import json
from itertools import takewhile

import torch
from cider import cider
from forcing import divergences, load, log_probabilities, visuals_of
from harness import PHOTOS, SMOLVLM, print_header, print_machine, print_row

SHORT, LONG, TOKENS, BATCH = "Write a short caption for this image.", "Describe this image in detail.", 48, 30

photos = sorted(PHOTOS.glob("*.jpg"))
listed = [json.loads(line) for line in (PHOTOS / "references.jsonl").read_text().splitlines()]
references = [next(row["captions"] for row in listed if row["file"] == path.name) for path in photos]


def greedy(family, scores):
    return [
        family.detokenize(list(takewhile(lambda t: t not in family.stop_tokens, row)))
        for row in scores.argmax(-1).tolist()
    ]


print_machine()
print_header("int8", "Model", "KL, all", "KL, long prompt", "KL, short prompt", "CIDEr, float32", "CIDEr, int8")
for size, model in SMOLVLM.items():
    with torch.inference_mode():
        exact, fast = load(model, "float32"), load(model, "int8")
        kl, captions = {LONG: [], SHORT: []}, {exact: [], fast: []}
        for first in range(0, len(photos), BATCH):
            seen = {family: visuals_of(family, photos[first : first + BATCH]) for family in (exact, fast)}
            for prompt, found in kl.items():
                wanted = log_probabilities(exact, seen[exact], prompt, TOKENS)
                forced = log_probabilities(fast, seen[fast], prompt, TOKENS, wanted.argmax(-1))
                found += divergences(wanted, forced, exact.stop_tokens).tolist()
            captions[exact] += greedy(exact, wanted)
            captions[fast] += greedy(fast, log_probabilities(fast, seen[fast], SHORT, TOKENS))
    means = [f"{sum(values) / len(values):.4f}" for values in (kl[LONG] + kl[SHORT], kl[LONG], kl[SHORT])]
    print_row(f"SmolVLM-{size}", *means, *(f"{cider(own, references):.3f}" for own in captions.values()))

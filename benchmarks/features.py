"""Captioning from stored features, beside captioning the same photos from their pixels."""

import tempfile

from harness import PHOTOS, SMOLVLM, contender, print_header, print_machine, print_row

photos = sorted(PHOTOS.glob("*.jpg"))
job = {
    "model": SMOLVLM["256M"],
    "prompt": "Write a short caption for this image.",
    "tokens": 48,
    "precision": "float32",
}
print_machine()
with tempfile.TemporaryDirectory() as folder:
    pixels = contender("caption_mmtool.py", **job, photos=photos, features=f"{folder}/features.parquet").result
    stored = contender("caption_mmtool.py", **job, photos=[f"{folder}/features.parquet"]).result
same = sum(a == b for a, b in zip(pixels["captions"], stored["captions"], strict=True))
print_header("Stored features", "Source", "s/image", "Lead", "Same captions")
print_row("Pixels", f"{pixels['seconds'] / len(photos):.2f}", "", "")
print_row(
    "Features",
    f"{stored['seconds'] / len(photos):.2f}",
    f"{pixels['seconds'] / stored['seconds']:.1f}x",
    f"{same}/{len(photos)}",
)

"""Captioning speed beside transformers, on the shared photos."""

import argparse

from harness import PHOTOS, SMOLVLM, contender, print_header, print_machine, print_row

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batches", type=int, nargs="+", default=[30, 60], help="the peer's batch sizes to try")
arguments = parser.parse_args()

photos = sorted(PHOTOS.glob("*.jpg"))
job = {"model": SMOLVLM["256M"], "prompt": "Describe this image in detail.", "tokens": 256, "photos": photos}
print_machine()
ours = contender("caption_mmtool.py", **job, precision="float32")
pace = ours.result["seconds"] / len(photos)
print_header("Long captions", "Contender", "s/image", "mmtool's lead", "Same captions", "Peak GB")
print_row("mmtool, float32", f"{pace:.2f}", "", "", ours.gigabytes)
for batch in [1, *arguments.batches]:
    some = photos[:4] if batch == 1 else photos
    peer = contender("caption_transformers.py", **job | {"photos": some}, batch=batch)
    theirs = peer.result["seconds"] / len(some)
    same = sum(a == b for a, b in zip(ours.result["captions"], peer.result["captions"], strict=False))
    print_row(
        f"transformers, batch {batch}", f"{theirs:.2f}", f"{theirs / pace:.2f}x", f"{same}/{len(some)}", peer.gigabytes
    )

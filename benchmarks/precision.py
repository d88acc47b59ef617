"""The whole command in its default precision, beside `--precision float32`. `--avx2` caps the instruction set."""

import argparse
import os
import tempfile

from harness import AVX2_CAP, MMTOOL, PHOTOS, measure, print_header, print_machine, print_row
from prithvi_model import CHIPS, full_size_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--avx2", action="store_true")
parser.add_argument(
    "--jobs", nargs="+", default=["1", "6", "6:1", "6:2", "60", "tiles"], help="PHOTOS[:BATCH], or tiles"
)
arguments = parser.parse_args()
os.environ |= AVX2_CAP if arguments.avx2 else {}


def compare(name, fast, *command):
    seconds = [measure(MMTOOL, *command, "--precision", own, "-qo", "-").seconds for own in (fast, "float32")]
    print_row(name, *(f"{own:.1f}" for own in seconds), f"{seconds[1] / seconds[0]:.2f}x")


print_machine()
print_header("Whole command, seconds", "Job", "Default", "float32", "Lead")
with tempfile.TemporaryDirectory() as folder:
    os.environ["MMTOOL_CACHE"] = folder
    compare("1 photo, first run", "auto", "caption", PHOTOS, "--limit", 1)
    for job in arguments.jobs:
        if job == "tiles":
            for run in ("first run", "second run"):
                compare(f"3 tiles, {run}", "auto", "segment", *CHIPS, "-m", full_size_model(), "--masks", folder)
        else:
            count, _, batch = job.partition(":")
            flags = ("--limit", count, "--batch-size", batch or "auto")
            compare(f"{count} photos, batch {batch or 'auto'}", "auto", "caption", PHOTOS, *flags)

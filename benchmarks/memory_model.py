"""`profile`'s predictions beside real runs: peak memory, and the time for the shared photos."""

import json
import sys
import tempfile

from harness import MMTOOL, PHOTOS, SMOLVLM, measure, print_header, print_machine, print_row
from prithvi_model import CHIPS, full_size_model

COLUMNS = ("Job", "Batch", "Measured GB", "Predicted", "--estimate")
photos = sorted(PHOTOS.glob("*.jpg"))


def profiled(*arguments):
    return {
        row["batch_size"]: row
        for row in map(json.loads, measure(MMTOOL, "profile", *arguments, "-qo", "-").stdout.splitlines())
    }


def compare(name, command, sources, flags, batches, only_for_the_run=()):
    predicted, estimated = (profiled(*sources, *flags, *more) for more in ([], ["--estimate"]))
    for batch in batches:
        real = measure(MMTOOL, command, *sources, *flags, *only_for_the_run, "--batch-size", batch, "-qo", "-")
        errors = (f"{table[batch]['predicted_peak_bytes'] / real.peak - 1:+.1%}" for table in (predicted, estimated))
        print_row(name, batch, real.gigabytes, *errors)


def captions(detail, prompts, tokens, batches):
    """Several prompts for one image fill the slots, and every answer runs to the limit."""
    print_header(f"Peak memory, {detail} detail", *COLUMNS)
    asked = [word for number in range(prompts) for word in ("-p", f"Describe this image in detail, part {number}.")]
    for size, model in SMOLVLM.items():
        flags = ["-m", model, "--detail", detail, "--max-new-tokens", tokens, *asked]
        compare(f"SmolVLM-{size}, {detail}", "caption", photos[:1], flags, batches)


def long_answers():
    """Most of this model's answers run to the limit, so the KV cache sets the peak."""
    print_header("Peak memory, many images and long answers", *COLUMNS)
    flags = ["-m", SMOLVLM["256M"], "-p", "Describe this image in detail.", "--max-new-tokens", 256]
    compare("SmolVLM-256M, 60 photos", "caption", [PHOTOS], flags, (64,))


def budgets():
    """`--memory` chooses the batch, and the run must stay within it."""
    print_header("Peak memory within --memory 2500MiB", "Precision", "Batch", "Measured MiB", "Predicted")
    job = [*photos[:24], "-m", SMOLVLM["256M"], "-p", "Describe this image in detail.", "--max-new-tokens", 128]
    for precision in "float32", "bfloat16", "int8":
        flags = [*job, "--precision", precision, "--memory", "2500MiB"]
        (chosen,) = [row for row in profiled(*flags, "--estimate").values() if row["recommended"]]
        peak = measure(MMTOOL, "caption", *flags, "-qo", "-").peak
        print_row(precision, chosen["batch_size"], peak >> 20, f"{chosen['predicted_peak_bytes'] / peak - 1:+.1%}")


def prithvi():
    print_header("Peak memory, segmentation", *COLUMNS)
    with tempfile.TemporaryDirectory() as masks:
        compare("Prithvi", "segment", CHIPS, ["-m", full_size_model()], (1, 2, 4), ["--masks", masks])


def text():
    """A language model has no other command to run, so the peak is `profile`'s own."""
    print_header("Peak memory, language models", "Model", "Context", "Sequences", "Measured GB", "Predicted")
    for model, context, count in ("HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 8), ("openai-community/gpt2", 1024, 16):
        for batch, row in profiled("-m", model, "--context", context, "--concurrency", count).items():
            peak = row["measured_peak_bytes"]
            print_row(model, context, batch, f"{peak / 1e9:.2f}", f"{row['predicted_peak_bytes'] / peak - 1:+.1%}")


def time():
    (chosen,) = [row for row in profiled(PHOTOS).values() if row["recommended"]]
    real = measure(MMTOOL, "caption", PHOTOS, "--batch-size", chosen["batch_size"], "-qo", "-").seconds
    print_header("The shared photos", "Batch", "Measured, s", "Predicted, s", "Error")
    print_row(
        chosen["batch_size"], f"{real:.0f}", f"{chosen['job_seconds']:.0f}", f"{chosen['job_seconds'] / real - 1:+.0%}"
    )


PARTS = {
    "low": lambda: captions("low", 64, 96, (4, 16, 64)),
    "high": lambda: captions("high", 4, 4, (1, 2, 4)),
    "long": long_answers,
    "budgets": budgets,
    "prithvi": prithvi,
    "text": text,
    "time": time,
}
print_machine()
for part in sys.argv[1:] or PARTS:
    PARTS[part]()

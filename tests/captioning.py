"""Captioning a few random pictures with a tiny checkpoint."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import cli, json_rows
from tests.reference import answer_of

SIZES = [(90, 60), (60, 130), (56, 56), (300, 170), (90, 60)]


def save_pictures():
    random = np.random.default_rng(0)
    Path("pictures").mkdir()
    for number, size in enumerate(SIZES):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize(size).save(f"pictures/{number}.png")
    return "pictures"


def caption_rows(model, *arguments):
    """The rows and the messages. A random model may say nothing, which is the only error allowed."""
    job = "-m", model, "-o", "-", "--precision", "float32", "--max-new-tokens", 30, "--no-stop-on-loop"
    result = cli("caption", *job, *arguments, status=(0, 3))
    found = json_rows(result.stdout)
    assert all(row["error"] is None or "empty" in row["error"] for row in found), result.stderr
    return found, result.stderr


def caption(model, *arguments):
    found, messages = caption_rows(model, *arguments)
    return {(row["path"], row["prompt"]): answer_of(row) for row in found}, messages

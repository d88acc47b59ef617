"""A command that runs no model starts without torch, which takes a second and half a gigabyte."""

import subprocess
import sys

import pytest

from mmtool.core.tasks.export.tokens import token_limit
from tests.helpers import SAMPLES, paint_folder

CODE = "import sys; from mmtool.cli.main import app; app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"


@pytest.mark.parametrize(
    "words",
    [
        ["segment", SAMPLES.parent / "scenes", "-m", "mndwi", "--preview", "--polygons", "water.parquet"],
        ["export", "captions.parquet", "--sidecar", ".txt", "--webdataset", "shards", "--report", "page.html"],
    ],
    ids=lambda words: words[0],
)
def test_no_torch_is_imported(swatch, words):
    paint_folder(2), swatch.caption("photos")
    modules = subprocess.run([sys.executable, "-c", CODE, *words], capture_output=True, check=True).stdout.split()
    assert b"pyarrow" in modules
    assert not {b"torch", b"transformers"} & set(modules)


def test_clips_tokens_are_counted_as_open_clip_counts_them():
    from open_clip.tokenizer import SimpleTokenizer

    texts = [
        "",
        "A dog's  2024 photo—isn't it?\n",
        "CAFÃ‰ &amp;amp; naïve ½",
        "猫が 🐈‍⬛ Ünïcödé",
        "a_b...c 3.14 we'll",
    ]
    texts += (SAMPLES.parent / "text/notes.jsonl").read_text().splitlines()
    clip, count = SimpleTokenizer(), token_limit(None, None).count
    assert list(map(count, texts)) == [len(clip.encode(text)) + 2 for text in texts]

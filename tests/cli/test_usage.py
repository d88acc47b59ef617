import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers import SAMPLES, cli, paint, paint_folder, rows, start


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["caption", "--help"]])
def test_help_and_version_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mmtool.cli", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "mmtool" in done.stdout
    assert not {"torch", "transformers", "pyarrow"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "No such file or folder: nowhere"),
        (["*.jpg"], "nothing matches"),
        ([SAMPLES, "-o", "out.csv"], "must end in .parquet"),
        ([SAMPLES, "--batch-size", "0"], "--batch-size"),
        ([SAMPLES, "--precision", "float8"], "--precision"),
        ([SAMPLES, "--device", "tpu"], "--device"),
        ([SAMPLES, "--memory", "lots"], "--memory"),
        ([SAMPLES, "--detail", "medium"], "--detail"),
        ([SAMPLES, "--limit", "0"], "--limit"),
        ([SAMPLES, "--top-p", "0.5"], "--temperature"),
        ([SAMPLES, "--temperature", "nan"], "--temperature"),
        ([SAMPLES, "--max-new-tokens", "0"], "--max-new-tokens"),
    ],
)
def test_wrong_usage_is_caught_before_the_model_is_looked_for(arguments, message):
    assert message in cli("caption", "-m", "not a model", *arguments, status=2).stderr
    assert os.listdir() == []


def test_the_summary_counts_cut_captions_and_names_the_flag(swatch):
    paint_folder(2)
    result = swatch.caption("photos", "--max-new-tokens", 3)
    assert "2 captions reached the token limit. Raise --max-new-tokens" in result.stderr
    assert [(row["caption"], row["finish"], row["tokens"]) for row in rows()] == [("#00", "length", 3)] * 2
    assert result.stdout == ""


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_no_escape_codes_from_names(swatch):
    swatch.configure(seconds=0.4)
    paint_folder(3)
    paint("photos/[red]\x1b]0;title\x07.png", 99)
    Path("photos/\x1b[2Jbad.png").touch()
    ours, theirs = pty.openpty()
    process = start(*swatch.command("photos", "--batch-size", 1), stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 3
    assert all(word in shown.decode() for word in ("━", "/5 images", " left", "1 error", "[red]\\x1b]0;title"))
    assert b"\x1b]0;" not in shown
    assert b"\x1b[2J" not in shown

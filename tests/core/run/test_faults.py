"""Real processes, real signals."""

import os
import signal
from pathlib import Path

import pytest

from tests.helpers import captions, finish, limited, paint_folder, start, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("stop", "output"),
    [
        (signal.SIGKILL, "out.parquet"),
        (signal.SIGKILL, "out/"),
        (signal.SIGINT, "out.parquet"),
        (signal.SIGTERM, "out/"),
    ],
)
def test_the_same_command_finishes_a_stopped_job(swatch, stop, output):
    swatch.configure(seconds=0.05)
    expected, command = paint_folder(70), ("photos", "-o", output, "--batch-size", 2)
    process = start(*swatch.command(*command))
    wait_until(lambda: len(swatch.seen) >= 50)
    process.send_signal(stop)
    _, err = finish(process, status=-stop if stop == signal.SIGKILL else 130)
    if stop != signal.SIGKILL:
        assert "run the same command" in err
        assert 48 <= len(captions(output)) < 70
    swatch.caption(*command)
    assert captions(output) == expected
    assert len(swatch.seen) <= 70 + (40 if stop == signal.SIGKILL else 2)
    assert not list(Path().rglob(".*"))


def test_a_killed_overwrite_keeps_the_old_output_and_then_goes_on(swatch):
    swatch.configure(seconds=0.05)
    expected = paint_folder(60)
    swatch.caption("photos", "--limit", 1, "-p", "Old")
    before, command = Path("captions.parquet").read_bytes(), ("photos", "--overwrite", "--batch-size", 1)
    process = start(*swatch.command(*command))
    wait_until(lambda: len(swatch.seen) >= 45)
    process.kill()
    process.wait()
    assert Path("captions.parquet").read_bytes() == before
    swatch.caption(*command)
    assert captions() == expected
    assert len(swatch.seen) < 100


def test_a_second_writer_is_refused(swatch):
    expected = paint_folder(2)
    process = start(*swatch.command("-"))
    process.stdin.write(b"photos/0000.png\n")
    process.stdin.flush()
    wait_until(lambda: swatch.seen)
    os.symlink("captions.parquet", "alias.parquet")
    for output in ("captions.parquet", "alias.parquet"):
        assert "Another run is writing" in swatch.caption("photos", "-o", output, "--overwrite", status=1).stderr
    finish(process, b"photos/0001.png\n")
    assert captions() == expected


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_a_full_disk_stops_the_run_and_loses_nothing(swatch, output):
    swatch.configure(seconds=0.02)
    expected = paint_folder(150)
    swatch.caption("photos", "-o", output, "--limit", 5)

    _, err = finish(start(*swatch.command("photos", "-o", output), prelude=limited("FSIZE", 16_000)), status=1)
    assert "Cannot write out" in err
    assert "Traceback" not in err
    assert len(captions(output)) == 5
    assert " already done" in swatch.caption("photos", "-o", output).stderr
    assert captions(output) == expected

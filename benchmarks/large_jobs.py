"""How time and memory grow with the number of files."""

import sys
import tempfile
import time
from pathlib import Path

from harness import contender, print_header, print_machine, print_row


def write_images(folder, numbers):
    for number in numbers:
        if number % 1000 == 0:
            (folder / f"{number // 1000:04}").mkdir(parents=True)
        (folder / f"{number // 1000:04}/{number}.ppm").write_bytes(b"P6 1 1 255 " + number.to_bytes(3))


def run(folder, output):
    return contender("trivial_mmtool.py", sources=folder / "images", output=f"{output}/", model=folder, now=time.time())


print_machine()
print_header(
    "Large jobs", "Files", "Seconds", "First row, s", "Peak GB", "Idle rerun, s", "Parts", "Parts kept after adding ten"
)
with tempfile.TemporaryDirectory() as scratch:
    folder, written = Path(scratch), 0
    (folder / "config.json").write_text('{"model_type": "trivial"}')
    for count in map(int, sys.argv[1:] or [100_000, 1_000_000]):
        write_images(folder / "images", range(written, count))
        output, written = folder / f"table-{count}", count + 10
        first, idle = run(folder, output), run(folder, output)
        parts = {path: path.stat().st_mtime_ns for path in output.iterdir()}
        write_images(folder / "images", range(count, written))
        assert [one.result["processed"] for one in (first, idle, run(folder, output))] == [count, 0, 10]
        kept = sum(path.exists() and path.stat().st_mtime_ns == time for path, time in parts.items())
        timing = (f"{first.seconds:.0f}", f"{first.result['first']:.1f}", first.gigabytes, f"{idle.seconds:.1f}")
        print_row(f"{count:,}", *timing, len(parts), kept)

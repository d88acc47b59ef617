"""How time and memory grow with the size of one archive or one manifest."""

import io
import random
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from harness import contender, print_header, print_machine, print_row


def image(number):
    return b"P6 1 1 255 " + number.to_bytes(3)


def shuffled_tar(folder, count):
    """Half of the members are images and half their texts, in no order."""
    members = [(number, ending) for number in range(count // 2) for ending in ("ppm", "txt")]
    random.Random(0).shuffle(members)
    with tarfile.open(folder / "a.tar.gz", "w:gz", compresslevel=1) as tar:
        for number, ending in members:
            data = image(number) if ending == "ppm" else b"Label %d" % number
            (info := tarfile.TarInfo(f"{number}.{ending}")).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return folder / "a.tar.gz", count // 2


def questions(folder, count):
    (folder / "a.ppm").write_bytes(image(0))
    (folder / "a.csv").write_text("image,txt\n" + "".join(f"a.ppm,Question {number}\n" for number in range(count)))
    return folder / "a.csv", count


print_machine()
print_header("Large datasets", "Dataset", "Size", "Seconds", "Peak GB", "Idle rerun, s", "Peak GB")
for name, make in {"Members of a tar": shuffled_tar, "Questions about one image": questions}.items():
    for size in map(int, sys.argv[1:] or [10_000, 100_000]):
        with tempfile.TemporaryDirectory() as scratch:
            (model := Path(scratch, "model")).mkdir()
            (model / "config.json").write_text('{"model_type": "trivial"}')
            source, items = make(Path(scratch), size)
            job = {"sources": source, "output": f"{scratch}/table/", "model": model, "prompt": "{txt}"}
            runs = [contender("trivial_mmtool.py", **job, now=time.time()) for _ in range(2)]
            assert [run.result["processed"] for run in runs] == [items, 0]
            print_row(name, f"{size:,}", *(cell for run in runs for cell in (f"{run.seconds:.1f}", run.gigabytes)))

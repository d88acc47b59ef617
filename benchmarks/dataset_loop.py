"""`show`, `review` and a redo's search on a large table, and clips of a long video. The model is trivial."""

import os
import random
import sys
import tempfile
import timeit
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import HERE, MMTOOL, measure, print_header, print_machine, print_row

sys.path.insert(0, str(HERE.parent))

from mmtool.core import caption, register_family
from mmtool.core.storage.names import digest
from mmtool.core.tasks import edit
from mmtool.core.tasks.review.session import Filter, Session
from tests.helpers import paint
from tests.plugin.mmtool_swatch import Swatch

ROWS = 100_000
WITH_SWATCH = """
import sys
from mmtool.cli.main import main
from mmtool.core import register_family
from tests.plugin.mmtool_swatch import Swatch
register_family("swatch", Swatch)
main()
"""


def large_table():
    paint("a.png", 1)
    caption("a.png", "t.parquet", model="./swatch")
    first, chance = pq.read_table("t.parquet"), random.Random(0)
    words = [digest(str(number))[: 2 + number % 7] for number in range(3000)]

    def row(number):
        text = " ".join(chance.choices(words, k=(count := chance.randint(10, 110))))
        ids = dict.fromkeys(("item_id", "work_id", "sha256"), digest(str(number)))
        own = {"caption": text, "tokens": count, "logprob": -chance.random(), "repetition": chance.random()}
        return {"path": f"photos/{number}.jpg", **ids, **own, "finish": "length" if count > 100 else "stop"}

    usual = first.to_pylist()[0]
    rows = pa.Table.from_pylist([usual, *(usual | row(number) for number in range(1, ROWS))], first.schema)
    pq.write_table(rows, "t.parquet", row_group_size=8192, compression="zstd")
    print_header(f"A table of {ROWS:,} captions of 60 words; the median of five", "Command", "Seconds")
    for flags in [], ["--json"], ["--where", "finish = 'length'", "--paths"], ["--paths"]:
        seconds = sorted(measure(MMTOOL, "show", "t.parquet", *flags).seconds for _ in range(5))[2]
        print_row(" ".join(["show", *flags]), f"{seconds:.2f}")
    print_row("caption a.png --redo", f"{with_swatch('a.png', '--redo', '-o', 't.parquet').seconds:.1f}")

    session = Session("t.parquet")
    shown = [card["id"] for card in session.page(Filter())["cards"]]
    for name, work in {
        "a page, filtered and sorted": lambda: session.page(Filter(words="a1", where="tokens > 50", order="logprob")),
        "rejecting an item": lambda: session.change(edit.rejecting, [shown.pop()], shown),
        "replacing in every caption": lambda: session.change(edit.replacing("a", "aa"), Filter(), shown),
    }.items():
        print_row(f"review: {name}", f"{sorted(timeit.repeat(work, number=1, repeat=5))[2]:.2f}")


def clips():
    import av
    import numpy as np

    print_header("Clips of 10 s, at 25 frames a second", "Video, minutes", "Rows", "Seconds", "Peak GB")
    for minutes in 2, 120:
        with av.open(name := f"{minutes}.mp4", "w") as container:
            stream = container.add_stream("libx264", rate=25, width=160, height=96, options={"preset": "ultrafast"})
            for number in range(minutes * 60 * 25):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((96, 160, 3), number % 256, np.uint8))))
            container.mux(stream.encode())
        run = with_swatch(name, "--clip-seconds", 10, "-o", f"{minutes}.parquet")
        print_row(minutes, len(pq.read_table(f"{minutes}.parquet")), f"{run.seconds:.0f}", run.gigabytes)


def with_swatch(*arguments):
    environment = os.environ | {"PYTHONPATH": str(HERE.parent)}
    return measure(sys.executable, "-c", WITH_SWATCH, "caption", "-q", "-m", "./swatch", *arguments, env=environment)


print_machine()
register_family("swatch", Swatch)
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    Path("swatch").mkdir()
    Path("swatch/config.json").write_text('{"model_type": "swatch"}')
    clips()
    large_table()

"""How many images a second the client feeds a server that answers in 200 ms, with 256 at once. They share the cores."""

import asyncio
import gc
import itertools
import json
import multiprocessing
import re
import socket
import tempfile
import time
from pathlib import Path

from harness import PHOTOS, print_header, print_machine, print_row

from mmtool.core import caption

IMAGES, SLOTS, SECONDS = 6000, 256, 0.2


def serve(listener):
    slots, numbers = asyncio.Semaphore(SLOTS), itertools.count()

    async def converse(reader, writer):
        while not reader.at_eof():
            try:
                head = await reader.readuntil(b"\r\n\r\n")
            except asyncio.IncompleteReadError:
                return
            await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            async with slots:
                await asyncio.sleep(SECONDS)
            choice = {"message": {"content": f"Photo {next(numbers)}."}, "finish_reason": "stop"}
            body = json.dumps({"choices": [choice]}).encode()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    async def main():
        await (await asyncio.start_server(converse, sock=listener, limit=1 << 22, backlog=1024)).serve_forever()

    asyncio.run(main())


print_machine()
print_header("The client", "Images", "Mean KB", "Images/s", "After the first 1,000", "The client's CPU, ms an image")
with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as listener:
    multiprocessing.get_context("fork").Process(target=serve, args=(listener,), daemon=True).start()
    photos = [path.read_bytes() for path in sorted(PHOTOS.glob("*.jpg"))]
    for number in range(IMAGES):  # a trailing number makes each file's content its own
        Path(scratch, f"{number}.jpg").write_bytes(photos[number % len(photos)] + b"%d" % number)
    url, before = f"http://127.0.0.1:{listener.getsockname()[1]}", time.process_time()
    times, job = [], {"server": url, "model": "m", "batch_size": SLOTS}
    gc.set_threshold(100_000)  # as the command does
    summary = caption(scratch, f"{scratch}/t.parquet", **job, on_row=lambda _: times.append(time.monotonic()))
    sustained = (IMAGES - 1000) / (times[-1] - times[999])
    assert summary.processed == IMAGES
    spent, size = (time.process_time() - before) / IMAGES, sum(map(len, photos)) / len(photos)
    print_row(
        IMAGES, f"{size / 1000:.0f}", f"{IMAGES / summary.seconds:.0f}", f"{sustained:.0f}", f"{1000 * spent:.1f}"
    )

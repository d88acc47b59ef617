"""Remote sources and partitions, against loopback servers: bytes read, and what latency costs."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import HERE, MMTOOL, PHOTOS, measure, print_header, print_machine, print_row

sys.path.insert(0, str(HERE.parent))

from mmtool.core import caption, register_family, segment
from tests.helpers import pack
from tests.plugin.mmtool_swatch import Swatch
from tests.scenes import UTM, write
from tests.servers import S3, serving


def shards():
    register_family("swatch", Swatch)
    Path("swatch").mkdir()
    Path("swatch/config.json").write_text('{"model_type": "swatch"}')
    pack(200, 5)
    (s3 := S3().new_bucket()).put("shards")
    read = []
    for output, names in ("whole/", [None]), ("parts/", [f"{index}/20" for index in range(20)]):
        s3.log.clear()
        done = sum(caption(f"{s3.url}/shards", output, model="./swatch", shard=name).processed for name in names)
        read.append(s3.downloaded("shards"))
        assert done == 1000
    print_header("200 archives on S3", "One run, bytes", "20 shards, bytes", "Ratio")
    print_row(*(f"{size:,}" for size in read), f"{read[1] / read[0]:.2f}x")


def cog():
    from rasterio.warp import transform_bounds

    values = np.random.default_rng(0).integers(300, 3500, (2, 10980, 10980), dtype=np.uint16)
    write("scene.tif", values, ["B03", "B11"], tiled=True, blockxsize=1024, blockysize=1024)
    west, north = UTM["transform"] @ (5000, 5000)
    box = transform_bounds(UTM["crs"], "EPSG:4326", west, north - 10980, west + 10980, north)
    with serving() as web:
        assert segment(f"{web.url}/scene.tif", model="mndwi", aoi=box).processed == 1
    print_header("1% of a 10980 px scene, in blocks of 1024", "File, MB", "Fetched, MB", "Share", "Requests")
    size = os.path.getsize("scene.tif")
    print_row(f"{size / 1e6:.0f}", f"{web.sent / 1e6:.1f}", f"{web.sent / size:.1%}", len(web.log))


def latency():
    """The whole command, in the order disk, URLs, URLs, disk."""
    photos, seconds = sorted(PHOTOS.glob("*.jpg"))[:30], {"disk": 0.0, "urls": 0.0}
    with serving(PHOTOS) as web:
        web.latency = 0.2
        Path("urls.jsonl").write_text("".join(json.dumps({"url": f"{web.url}/{own.name}"}) + "\n" for own in photos))
        sources = {"disk": photos, "urls": ["urls.jsonl", "--fetch-urls", "--allow-private-urls"]}
        for name in "disk", "urls", "urls", "disk":
            seconds[name] += measure(MMTOOL, "caption", *sources[name], "-qo", "-").seconds / 2
    print_header("30 photos, 200 ms on each request", "From disk, s", "By URL, s", "Speed")
    print_row(*(f"{own:.1f}" for own in seconds.values()), f"{seconds['disk'] / seconds['urls']:.0%}")


def index():
    """What a worker pays at its start for each row that is its own."""
    import pyarrow as pa

    from mmtool.core.storage.names import digest
    from mmtool.core.table.index import ItemIndex

    keys = [digest(str(number)) for number in range(500_000)]
    paths = [f"s3://bucket/shards/{number // 10_000:05}.tar#{number:09}" for number in range(len(keys))]
    stamps = ["91234-0a1b2c3d@0123456789ab;0123456789abcdef"] * len(keys)
    table = pa.table(
        {"item_id": keys, "item_stamp": stamps, "work_id": keys, "path": paths, "error": [None] * len(keys)}
    )
    start, built = time.perf_counter(), ItemIndex(None)
    for number, rows in enumerate(table.to_batches(8192)):
        built.add(rows, 0, number)
    assert built.by_key(keys[7])
    seconds = time.perf_counter() - start
    size = np.prod([built._database.execute(f"PRAGMA page_{name}").fetchone()[0] for name in ("count", "size")])
    print_header("The resume index", "Rows a second", "Bytes of disk a row")
    print_row(f"{len(keys) / seconds:,.0f}", f"{size / len(keys):.0f}")


PARTS = {"shards": shards, "cog": cog, "latency": latency, "index": index}
print_machine()
for part in sys.argv[1:] or PARTS:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        PARTS[part]()

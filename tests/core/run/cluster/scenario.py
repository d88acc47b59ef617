"""Faults on a real two-node Ray cluster. test_ray.py runs this in a network namespace that has only loopback."""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.helpers import (
    MMTOOL,
    SwatchModel,
    captions,
    finish,
    json_rows,
    pack,
    paint,
    paint_folder,
    rows,
    start,
    wait_until,
)
from tests.scenes import counts, read, write
from tests.servers import S3


def unplaced(row):
    """Without the part of its stamp that says where the output lies."""
    return str(row | {"item_stamp": row["item_stamp"].partition(";")[0]})


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running


def start_cluster():
    """Two nodes. Returns the cluster and its second node."""
    bring_up_loopback()
    # Even with statistics off, Ray asks the clouds' metadata addresses unless this file exists, and posts one report.
    Path.home().joinpath("ray_bootstrap_config.yaml").write_text("{}")
    sink = HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    os.environ |= {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "disabled",
        "RAY_worker_niceness": "0",  # or the other tests starve the workers
        "RAY_health_check_period_ms": "500",
        "RAY_health_check_initial_delay_ms": "0",
    }

    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    return cluster, cluster.add_node(num_cpus=1)


def mapped_by_ray_data(swatch, address):
    import ray

    from mmtool.core import Captioner

    ray.init(address, ignore_reinit_error=True)
    images = ray.data.read_images([os.path.abspath(path) for path in Path("photos").glob("*.png")], include_paths=True)
    pool = ray.data.ActorPoolStrategy(size=1)
    mapped = images.map_batches(
        Captioner, fn_constructor_kwargs={"model": swatch.folder}, compute=pool, batch_size=5, num_cpus=0
    )
    return {os.path.relpath(row["path"]): row["caption"] for row in mapped.take_all()}


def main():
    bring_up_loopback()
    s3 = S3().new_bucket()  # before the cluster, whose workers inherit its address
    cluster, second = start_cluster()
    ray = ("--ray", cluster.address)

    for number in range(3):
        write(f"scenes/{number}.tif", counts(seed=number))
    finish(start("segment", "scenes", "-m", "mndwi", "-o", "local.parquet", "--masks", "local"))
    finish(start("segment", "scenes", "-m", "mndwi", *ray))
    for local, remote in zip(rows("local.parquet"), rows("segments.parquet"), strict=True):
        assert (read(local.pop("mask_path")) == read(remote.pop("mask_path"))).all()
        assert local == remote

    Path("model").mkdir()
    swatch = SwatchModel(Path("model").absolute())
    swatch.configure(seconds=0.1, pids=os.path.abspath("pids"), hurry=os.path.abspath("hurry"), dies_on="#ffffff")

    Path("private").mkdir()
    paint("one.png", 1)
    hidden = "mount -t tmpfs none private && cp one.png private && "
    hidden += f"{MMTOOL} caption private -m model -o - --ray {cluster.address}"
    refused = subprocess.run(["unshare", "--mount", "sh", "-c", hidden], capture_output=True, text=True)
    assert (refused.returncode, "cannot see" in refused.stderr, swatch.loads) == (1, True, 0), refused.stderr

    pack(12, 25)
    s3.put("shards")
    source = f"{s3.url}/shards"
    command = swatch.command(source, "-o", f"{s3.url}/out/", "--batch-size", 2, *ray)
    driver = start(*command)
    wait_until(lambda: swatch.loads == 2 and len(swatch.seen) > 10)
    os.kill(int(Path("pids").read_text().split()[0]), signal.SIGKILL)
    wait_until(lambda: swatch.loads == 3)
    cluster.remove_node(second, allow_graceful=False)
    seen = len(swatch.seen)
    wait_until(lambda: len(swatch.seen) > seen + 20 and s3.keys("out"))
    assert driver.poll() is None
    driver.kill()
    driver.wait()
    Path("hurry").touch()
    finish(start(*command))
    finish(start(*swatch.command(source, "-o", "whole.parquet")))
    assert sorted(map(unplaced, s3.rows("out"))) == sorted(map(unplaced, rows("whole.parquet")))
    assert "300 already done" in finish(start(*swatch.command(source, "-o", f"{s3.url}/out/")))[1]

    expected = paint_folder(12) | {"photos/0005-poison.png": paint("photos/0005-poison.png", 0xFFFFFF) and None}
    finish(start(*swatch.command("photos", "-o", "parts/", "--limit", 3)))
    _, messages = finish(start(*swatch.command("photos", "-o", "parts/", *ray)), status=3)
    assert ("killed its worker 3 times" in messages, "3 already done" in messages) == (True, True), messages
    assert captions("parts") == expected

    os.remove("photos/0005-poison.png")
    flags = "--report", "report.html", "--sidecar", ".txt"
    printed, _ = finish(start(*swatch.command("photos", "-o", "-", *flags, *ray)))
    for row in json_rows(printed):
        assert row["caption"] == expected.pop(row["path"]) == Path(row["path"]).with_suffix(".txt").read_text()
        assert row["caption"] in Path("report.html").read_text()
    assert list(expected) == ["photos/0005-poison.png"]
    assert mapped_by_ray_data(swatch, cluster.address) == {
        path: text for path, text in captions("parts").items() if text
    }
    sys.stdout.write("as expected")
    sys.stdout.flush()
    os._exit(0)  # the namespace takes the cluster with it


if __name__ == "__main__":
    main()

"""Whether Ray's driver works harder as its partitions grow. The cluster runs in a namespace that has only loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import HERE, measure, print_header, print_machine, print_row

sys.path.insert(0, str(HERE.parent))

DRIVER = """
import json, psutil, sys
from mmtool.core import caption
done = caption(sys.argv[1], sys.argv[1] + "-out/", model="./model", batch_size=64, ray=sys.argv[2]).processed
own = psutil.Process()
print(json.dumps([done, sum(own.cpu_times()[:2]), own.io_counters().read_chars]))
"""


def inside():
    from tests.core.run.cluster.scenario import start_cluster
    from tests.helpers import pack

    cluster, _ = start_cluster()
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "swatch"}')
    print_header("Ray's driver, over eight archives", "Items in each", "Archives, MB", "CPU, s", "Read, MB")
    for each in 20, 2000:
        pack(8, each, folder := f"shards-{each}")
        done, seconds, read = measure(sys.executable, "-c", DRIVER, folder, cluster.address).result
        assert done == 8 * each
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print_row(f"{each:,}", f"{size / 1e6:.1f}", f"{seconds:.1f}", f"{read / 1e6:.1f}")
    os._exit(0)


if sys.argv[1:] == ["inside"]:
    inside()
else:
    from tests.core.run.cluster.test_ray import APART

    print_machine()
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        entry = Path(home, "swatch-1.dist-info")
        entry.mkdir()
        (entry / "METADATA").write_text("Name: swatch\nVersion: 1\n")
        (entry / "entry_points.txt").write_text("[mmtool.models]\nswatch = tests.plugin.mmtool_swatch:Swatch\n")
        environment = os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": f"{home}:{HERE.parent}"}
        subprocess.run(
            [*APART, sys.executable, HERE / "ray_driver.py", "inside"], env=environment, cwd=home, check=True
        )

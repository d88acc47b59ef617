import os
import subprocess
import sys
import tempfile

import pytest

from mmtool.core.run.cluster.quarantine import MAX_BLAMELESS_DEATHS, DeathRecord
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

APART = [
    "unshare",
    *(["--map-root-user"] if os.geteuid() else []),
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


def can_isolate():
    return sys.platform == "linux" and subprocess.run([*APART, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_isolate(), reason="needs a network namespace, to keep Ray on loopback")
def test_a_cluster_under_faults_gives_a_local_runs_rows(installed_plugin):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for Ray's socket paths
        paths = os.pathsep.join([str(installed_plugin), str(ROOT)])
        environment = os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": paths}
        scenario = [*APART, sys.executable, ROOT / "tests/core/run/cluster/scenario.py"]
        done = subprocess.run(scenario, env=environment, capture_output=True, text=True, timeout=600)
    assert "as expected" in done.stdout, done.stderr[-3000:]


def test_only_what_a_dying_worker_held_is_blamed_and_workers_that_never_load_stop_the_run():
    record = DeathRecord()
    assert [record.begin(0).attempts, record.begin(1).attempts, record.begin(0).attempts] == [0, 0, 1]
    for key, is_held in ("guilty", True), ("innocent", True), ("done", True), ("done", False):
        record.hold(0, key, is_held)
    assert record.begin(0).deaths == {"guilty": 1, "innocent": 1}
    record.hold(0, "guilty", True)
    assert record.begin(0).deaths == {"guilty": 2, "innocent": 1}
    assert [record.begin(1).is_hopeless for _ in range(MAX_BLAMELESS_DEATHS)][-2:] == [False, True]

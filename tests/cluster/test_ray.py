import os
import subprocess
import sys
import tempfile
from collections import Counter

import pytest

from mmtool.core.run.cluster.broker import HEARTBEAT_TIMEOUT, KILLS_WORKERS, Broker
from tests.helpers import ROOT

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
        scenario = [*APART, sys.executable, ROOT / "tests/cluster/scenario.py"]
        done = subprocess.run(scenario, env=environment, capture_output=True, text=True, timeout=600)
    assert "as expected" in done.stdout, done.stderr[-3000:]


def test_a_silent_workers_jobs_go_out_alone_and_only_the_guilty_one_fails():
    now = [0.0]
    broker = Broker(lambda: now[0])
    broker.exchange([(1, "guilty"), (2, "innocent"), (3, "fresh")])
    broker.join("a/1")
    assert [broker.lease("a/1"), broker.lease("a/1")] == ["guilty", "innocent"]
    now[0] += HEARTBEAT_TIMEOUT + 1
    broker.exchange([])
    broker.complete("a/1", 2, "too late", Counter())
    for life, job in ("b/1", "guilty"), ("b/2", "innocent"):
        broker.join(life)
        assert [broker.lease(life), broker.lease(life)] == [job, None]
    broker.complete("b/2", 2, "rows", Counter())
    assert broker.lease("b/2") == "guilty"
    broker.join("b/3")
    assert broker.exchange([]).results == [(2, "rows"), (1, KILLS_WORKERS)]
    assert broker.lease("b/3") == "fresh"


def test_workers_that_never_load_stop_the_run():
    broker = Broker()
    for life in range(4):
        broker.join(f"a/{life}")
    assert "while they load" in broker.exchange([]).fatal

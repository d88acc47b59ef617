import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_random_kills_change_no_result():
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/faults.py", "--kills", "12"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| 4 |") >= 3

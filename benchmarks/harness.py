"""What the benchmarks share: running a contender as its own process, and printing a table."""

import json
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
SHARED = HERE.parent.parent / "shared"
CACHE = HERE.parent / ".peers"
PHOTOS = SHARED / "data/photos"
MMTOOL = Path(sys.executable).with_name("mmtool")
SMOLVLM = {size: f"HuggingFaceTB/SmolVLM-{size}-Instruct" for size in ("256M", "500M")}
AVX2_CAP = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}


@dataclass
class Measured:
    seconds: float
    """The whole process."""
    peak: int
    """Resident bytes."""
    stdout: str

    @property
    def result(self):
        """The JSON on the last line of its output."""
        return json.loads(self.stdout.splitlines()[-1])

    @property
    def gigabytes(self):
        return f"{self.peak / 1e9:.2f}"


def measure(*command, statuses=(0,), **options):
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    stdout = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in statuses:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}")
    return Measured(time.perf_counter() - start, peak_of(usage), stdout)


def peak_of(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def command_of(script, python=sys.executable, **job):
    """For one of the scripts in contenders/, which takes its job as JSON and prints JSON."""
    return python, HERE / "contenders" / script, json.dumps(job, default=str)


def contender(script, python=sys.executable, **job):
    return measure(*command_of(script, python, **job))


def has_bfloat16():
    """Whether a peer would gain from it."""
    return "ONEDNN_MAX_CPU_ISA" not in os.environ and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def print_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    processor = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {packages}", flush=True)


def print_header(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)

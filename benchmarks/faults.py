"""Kill each command at random moments, run it again until it ends, and compare with an undisturbed run.

Runs are forked from a process that has done the imports, so that the kills land in the work and not before it.
"""

import argparse
import gc
import hashlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import pyarrow.parquet as pq
import pytest
from harness import HERE, print_header, print_row

sys.path.append(str(HERE.parent))
from mmtool.cli.main import app
from tests import helpers, scenes, tiny

FINISHED = (0, 3)
"""A random model leaves some answers empty, and those are error rows."""
COMMANDS = {
    "caption": "caption ../photos -m ../llava --precision float32 --max-new-tokens 6 --batch-size 4 -o out/{}",
    "segment": "segment ../scenes -m mndwi --tile 64 --overlap 16 --probabilities --masks out/masks -o out/{}",
    "calibrate-kv": "calibrate-kv ../text.txt -m ../llama --seq-len 64 --samples 48 --export vllm -o out",
}


def fork(work, *arguments):
    if pid := os.fork():
        return pid
    status = 1
    try:
        work(*arguments)
        status = 0
    except SystemExit as end:
        status = end.code
    finally:
        os._exit(status)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def make_inputs():
    tiny.save("llava", Path("llava"))
    tiny.save_language_model("llama", Path("llama"))
    for number in range(90):
        helpers.paint(f"photos/{number}.png", number * 99_991)
    for number in range(24):
        scenes.write(f"scenes/{number}.tif", scenes.counts(6, 200, 300, seed=number))
    Path("text.txt").write_text(" ".join(str(number**3) for number in range(2000)))


def outcome():
    """Every row and every other file, hidden ones included. How rows are spread over parts does not matter."""
    rows, files = [], {}
    for path in filter(Path.is_file, sorted(Path("out").rglob("*"))):
        if path.suffix == ".parquet":
            for row in pq.ParquetFile(path).read(use_threads=False).to_pylist():
                logprob = row.pop("logprob", None)  # its last bits vary with the batch
                rows.append((str(row), pytest.approx(logprob, abs=1e-4)))
        else:
            files[str(path)] = hashlib.sha256(path.read_bytes()).hexdigest()
    shutil.rmtree("out")
    return sorted(rows, key=lambda row: row[0]), files


def preload(words):
    """Import here whatever the command imports when it runs."""

    def list_imports():
        app(words, standalone_mode=False)
        Path("../imports").write_text("\n".join(sys.modules))

    assert wait(fork(list_imports)) == 0
    shutil.rmtree("out")
    for name in Path("../imports").read_text().split():
        with suppress(ImportError):  # some modules are made on the fly
            import_module(name)
    gc.freeze()


def campaign(command, kills, chance):
    """Returns the kills that landed, the jobs, and how many of those ended with another result."""
    words = [*command.format("table/").split(), "-q"]
    preload(words)
    start = time.monotonic()
    usual = wait(fork(app, words))
    assert usual in FINISHED
    seconds, expected = time.monotonic() - start, outcome()
    landed = jobs = wrong = 0
    while landed < kills:
        words = [*command.format(chance.choice(["table/", "table.parquet"])).split(), "-q"]
        while True:
            pid = fork(app, words)
            if landed < kills:
                time.sleep(chance.uniform(0, seconds))
                os.kill(pid, signal.SIGKILL)
            if (status := wait(pid)) != -signal.SIGKILL:
                break
            landed += 1
        jobs, wrong = jobs + 1, wrong + (outcome() != expected or status != usual)
    return landed, jobs, wrong


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
gc.set_threshold(100_000)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    assert wait(fork(make_inputs)) == 0
    os.mkdir("run")
    os.chdir("run")
    print_header("Kills", "Command", "Kills", "Jobs", "Jobs with another result")
    failures = 0
    for name, command in COMMANDS.items():
        figures = campaign(command, -(-options.kills // len(COMMANDS)), random.Random(options.seed))
        print_row(name, *figures)
        failures += figures[-1]
sys.exit(failures > 0)

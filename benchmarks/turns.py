"""Long contenders take turns of a few seconds, so that a machine whose speed drifts is the same machine for all."""

import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack

from harness import Measured, peak_of


class _Runner:
    def __init__(self, command, output):
        self.command, self.output, self.spans, self.peak = command, output, [], None
        self.process = subprocess.Popen(list(map(str, command)), stdout=output, start_new_session=True)
        self.send(signal.SIGSTOP)

    def send(self, number):
        if self.peak is None:
            os.killpg(self.process.pid, number)

    def run_for(self, seconds):
        start = time.monotonic()
        self.send(signal.SIGCONT)
        while self.peak is None and time.monotonic() < start + seconds:
            time.sleep(0.05)
            ended, status, usage = os.wait4(self.process.pid, os.WNOHANG)
            if ended:
                self.peak = peak_of(usage)
            if status:
                raise SystemExit(f"Failed: {self.command}")
        self.send(signal.SIGSTOP)
        self.spans.append((start, time.monotonic()))

    def measured(self):
        self.output.seek(0)
        stdout = self.output.read()
        result = json.loads(stdout.splitlines()[-1])
        began, ended = result["began"], result["began"] + result["seconds"]
        return Measured(sum(max(0, min(ended, b) - max(began, a)) for a, b in self.spans), self.peak, stdout)


def in_turns(entries):
    """`entries` gives each name a command and the seconds of its turn, best chosen so that all end together.

    A contender prints when it `began`, by the monotonic clock, and for how many `seconds`. Only its own turns count.
    """
    with ExitStack() as stack:
        runners = {}
        for name, (command, _) in entries.items():
            runners[name] = _Runner(command, stack.enter_context(tempfile.TemporaryFile("w+")))
            stack.callback(runners[name].send, signal.SIGKILL)
        while waiting := [name for name, runner in runners.items() if runner.peak is None]:
            for name in waiting:
                runners[name].run_for(entries[name][1])
        return {name: runner.measured() for name, runner in runners.items()}

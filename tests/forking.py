"""Real mmtool processes, forked from one that has done the slow imports. Each starts in a moment, not in seconds."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

context = multiprocessing.get_context("forkserver")
# None of these reads a setting that a test changes, or starts a thread, when it is imported.
context.set_forkserver_preload(
    [
        "mmtool.cli.main",
        "mmtool.core.compute.backends.cpu",
        "mmtool.core.tasks.caption.api",
        "mmtool.core.tasks.caption.worker",
        "mmtool.core.tasks.segment.api",
        "mmtool.models.idefics3",
        "mmtool.models.prithvi.family",
        "mmtool.quant.api",
        "pandas",
        "pyarrow.dataset",
    ]
)


class Forked:
    """The part of `subprocess.Popen` that the tests use. `prelude` is Python source to run first."""

    def __init__(self, arguments, env=None, stderr=None, prelude=""):
        pipes = [os.pipe() for _ in range(3)]
        ends = [pipes[0][0], pipes[1][1], pipes[2][1] if stderr is None else os.dup(stderr)]
        theirs = [Connection(end) for end in ends]
        self._process = context.Process(target=_main, args=(arguments, dict(env or os.environ), theirs, prelude))
        self._process.start()
        for connection in theirs:
            connection.close()
        self.stdin = os.fdopen(pipes[0][1], "wb", 0)
        self.stdout, self.stderr = (os.fdopen(pipe[0], "rb", 0) for pipe in pipes[1:])

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=120):
        self._process.join(timeout)
        if self.returncode is None:
            self.kill()
            raise TimeoutError("the process did not end")
        return self.returncode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self, stdin=None, timeout=120):
        with ThreadPoolExecutor() as pool:
            outputs = [pool.submit(stream.read) for stream in (self.stdout, self.stderr)]
            with suppress(BrokenPipeError), self.stdin:
                self.stdin.write(stdin or b"")
            self.wait(timeout)
        return [output.result() for output in outputs]


def _main(arguments, environment, streams, prelude):
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["mmtool", *arguments]
    sys.path += environment.get("PYTHONPATH", "").split(os.pathsep)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    exec(prelude, {})
    from mmtool.cli import console, main

    console.console.__init__(stderr=True, highlight=False, markup=False, emoji=False)  # it looks at the terminal once
    main.main()

"""Run as a script, with an engine's command as its arguments. It ends the engine when its own stdin closes.

That happens however mmtool ends, even by SIGKILL. Only the standard library may be imported here.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 2


def main() -> None:
    engine, is_over = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())
    threading.Thread(target=_set_when_stdin_closes, args=(is_over,), daemon=True).start()
    while engine.poll() is None and not is_over.wait(0.05):
        continue
    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
        os.killpg(engine.pid, signal.SIGTERM)
        engine.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(engine.pid, signal.SIGKILL)  # its workers too
    status = engine.wait()
    sys.stderr.write(f"\nit ended with {signal.Signals(-status).name if status < 0 else f'status {status}'}.\n")


def _set_when_stdin_closes(event: threading.Event) -> None:
    os.read(0, 1)
    event.set()


if __name__ == "__main__":
    main()

"""Keeping a file that crashes its decoder from ending every later run too.

The keys of the items being decoded are kept in a side file. After a run dies, each of those is first decoded in a
process of its own, and one that kills that too gets an error row.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mmtool.core.errors import ItemError
from mmtool.core.sources.items import Item

CRASHES = "the file crashes its decoder"
_KEY_BYTES = 32


class CrashGuard:
    """With no `path` it does nothing: a run without a table has no later run to protect."""

    def __init__(self, path: Path | None, decoder: Callable[[Item], object]) -> None:
        self._path = path
        self._decoder = decoder
        self._file = None if path is None else os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._left = b"" if path is None else path.read_bytes()
        self._slots: dict[str, int] = {}
        self._lock = threading.Lock()

    def enter(self, item: Item, earlier_error: str | None) -> None:
        if self._file is None:
            return
        if item.key.encode() in self._left or CRASHES in (earlier_error or ""):
            self._try_apart(item)
        with self._lock:
            taken = set(self._slots.values())
            self._slots[item.key] = slot = next(slot for slot in range(len(taken) + 1) if slot not in taken)
            self._write(slot, item.key.encode())

    def leave(self, item: Item) -> None:
        with self._lock:
            if (slot := self._slots.pop(item.key, None)) is not None:
                self._write(slot, bytes(_KEY_BYTES))

    def close(self) -> None:
        with self._lock:
            if self._path and self._file is not None:
                os.close(self._file)
                self._path.unlink(missing_ok=True)
            self._file = None

    def _write(self, slot: int, key: bytes) -> None:
        with suppress(OSError):  # the table reports a full disk
            if self._file is not None:
                os.pwrite(self._file, key, len(self._left) + slot * _KEY_BYTES)

    def _try_apart(self, item: Item) -> None:
        work = pickle.dumps((self._decoder, Item(item.path, item.key, parts=item.parts)))
        # In a session of its own, so that Ctrl-C does not pass for a crash.
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__], input=work, capture_output=True, start_new_session=True
        )
        if child.returncode < 0:
            raise ItemError(f"{CRASHES} (signal {-child.returncode})")


if __name__ == "__main__":
    decoder, suspect = pickle.load(sys.stdin.buffer)  # written by the parent, just above
    decoder(suspect)

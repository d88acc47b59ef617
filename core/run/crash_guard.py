"""Keeping a file that crashes its decoder from ending every later run too.

The keys of the items being decoded are kept in a side file. After a run dies, each of those is first decoded in a
subprocess, and an item that crashes the subprocess too gets an error row.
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
from mmtool.core.storage import fs, urls
from mmtool.core.table.index import Entry

_CRASH = "the file crashes its decoder"
"""The error message's prefix. Later runs also try a file with this error in a subprocess first."""
_KEY_BYTES = 32


class CrashGuard:
    """With no `path` it does nothing: a run without a table has no later run to protect."""

    def __init__(self, path: Path | None, decoder: Callable[[Item], object]) -> None:
        self._path = path
        self._decoder = decoder
        self._file = None if path is None else fs.open_file(path, "r+b" if fs.exists(path) else "w+b", buffering=0)
        self._left = b"" if self._file is None else self._file.read()
        self._slots: dict[str, int] = {}
        self._lock = threading.Lock()

    def enter(self, item: Item, stored: Entry | None) -> None:
        if self._file is None:
            return
        if item.key.encode() in self._left or (stored and (stored.error or "").startswith(_CRASH)):
            self._decode_in_subprocess(item)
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
                self._file.close()
                fs.remove(self._path)
            self._file = None

    def _write(self, slot: int, key: bytes) -> None:
        with suppress(OSError):  # the table reports a full disk
            if self._file is not None:
                os.pwrite(self._file.fileno(), key, len(self._left) + slot * _KEY_BYTES)

    def _decode_in_subprocess(self, item: Item) -> None:
        work = pickle.dumps((self._decoder, item, urls.admitted))
        # A new session, so that Ctrl-C is not mistaken for a crash.
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__], input=work, capture_output=True, start_new_session=True
        )
        if child.returncode < 0:
            raise ItemError(f"{_CRASH} (signal {-child.returncode})")


if __name__ == "__main__":
    decoder, suspect, admitted = pickle.load(sys.stdin.buffer)  # written by the parent, just above
    urls.admitted.update(admitted)
    decoder(suspect)

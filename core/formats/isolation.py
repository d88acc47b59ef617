"""Running a native decoder in a helper process, so that a crash or a hang costs only the file that it was reading.

PDFium also cannot be called from two threads of one process.
"""

import io
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, BinaryIO, TypeVar

from mmtool.core.errors import ItemError
from mmtool.core.media.images import decoding_errors
from mmtool.core.storage import fs

T = TypeVar("T")

MAX_SECONDS = 120

_idle: list[tuple[subprocess.Popen[bytes], Connection]] = []
os.register_at_fork(after_in_child=_idle.clear)


def isolated(function: Callable[..., T], file: BinaryIO, *arguments: object) -> T:
    """`function(file, *arguments)`. The helper opens a local file itself, and asks for the bytes of any other."""
    process, connection = _helper()
    path = os.path.abspath(file.name) if isinstance(getattr(file, "raw", None), io.FileIO) else None
    try:
        message = _exchange(connection, (function, arguments, path, file.seek(0, os.SEEK_END), MAX_SECONDS))
        while isinstance(message, range):
            file.seek(message.start)
            message = _exchange(connection, file.read(len(message)))
    except BaseException as error:
        process.kill(), connection.close()  # type: ignore[func-returns-value]
        if process.wait() == -signal.SIGALRM:
            raise ItemError(f"reading it took longer than the limit of {MAX_SECONDS} seconds") from None
        raise ItemError("the file crashes its decoder") if isinstance(error, EOFError) else error from None
    _idle.append((process, connection))
    if isinstance(message, ItemError):
        raise message
    return message  # type: ignore[no-any-return]


def _helper() -> tuple[subprocess.Popen[bytes], Connection]:
    with suppress(IndexError):
        while True:
            if (helper := _idle.pop())[0].poll() is None:
                return helper
    ours, theirs = Pipe()
    with theirs:  # A new session keeps Ctrl-C from it. It ends when our side of the pipe closes.
        command, silent = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=silent, stderr=silent, start_new_session=True
        ), ours


def _exchange(connection: Connection, message: object) -> Any:
    try:
        connection.send(message)
        return connection.recv()
    except ConnectionError as error:
        raise EOFError from error


class _ParentsFile(io.RawIOBase):
    def __init__(self, connection: Connection, size: int) -> None:
        self._connection, self._size, self._position = connection, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = _exchange(self._connection, range(self._position, self._position + len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""


def _serve(connection: Connection) -> None:
    with suppress(OSError):  # if memory runs out, Linux takes this process first
        fs.write_bytes("/proc/self/oom_score_adj", b"1000")
    while True:
        function, arguments, path, size, seconds = connection.recv()
        signal.alarm(seconds)
        try:
            with (
                decoding_errors(),
                fs.open_file(path) if path else io.BufferedReader(_ParentsFile(connection, size), 1 << 16) as file,
            ):
                result = function(file, *arguments)
        except ItemError as error:
            result = error
        signal.alarm(0)
        connection.send(result)


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()))

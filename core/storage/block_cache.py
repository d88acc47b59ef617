"""An LRU block cache for remote rasters, which are opened often and read by windows.

Unlike fsspec's `BlockCache`, it fetches adjacent blocks in one request and has one memory limit for all files.
"""

import threading
from collections import OrderedDict
from functools import cached_property, lru_cache
from typing import BinaryIO, cast

from mmtool.core.storage import remote
from mmtool.core.storage.objects import Object, RangeReader

BLOCK_BYTES = 64 << 10
_MAX_BLOCKS = 1024
_OPEN_FILES = 64


class _Shared:
    """The connection to one version of a remote file, shared by all readers of that version."""

    def __init__(self, version: Object) -> None:
        self.version, self.lock = version, threading.Lock()

    @cached_property
    def file(self) -> BinaryIO:
        return remote.open_file(self.version.url, block_bytes=1)

    @cached_property
    def size(self) -> int:
        return self.version.size or self.file.seek(0, 2)


_shared = lru_cache(_OPEN_FILES)(lambda version, stamp: _Shared(version))
_blocks: OrderedDict[tuple[_Shared, int], bytes] = OrderedDict()
_blocks_lock = threading.Lock()


def open_cached(url: str) -> BinaryIO:
    """Open the version of the file that `remote.last_seen` reports."""
    return cast(BinaryIO, _CachedFile(_shared(*remote.last_seen(url))))


class _CachedFile(RangeReader):
    def __init__(self, shared: _Shared) -> None:
        super().__init__(shared.size)
        self._shared = shared

    def fetch(self, start: int, stop: int) -> bytes:
        numbers, shared = range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1), self._shared
        with _blocks_lock:
            blocks = {number: _blocks.get((shared, number), b"") for number in numbers}
        if missing := [number for number, block in blocks.items() if not block]:
            with shared.lock:
                shared.file.seek(missing[0] * BLOCK_BYTES)
                data = shared.file.read((missing[-1] + 1 - missing[0]) * BLOCK_BYTES)
            blocks |= {
                number: data[(at := (number - missing[0]) * BLOCK_BYTES) : at + BLOCK_BYTES] for number in missing
            }
        with _blocks_lock:
            for number, block in blocks.items():
                _blocks[shared, number] = block
                _blocks.move_to_end((shared, number))
            while len(_blocks) > _MAX_BLOCKS:
                _blocks.popitem(last=False)
        return b"".join(blocks.values())[start % BLOCK_BYTES :][: stop - start]

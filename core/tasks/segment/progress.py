"""Checkpoints within a scene, so that an interrupted scene resumes where it stopped. Nothing here imports torch."""

import io
import json
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile

import numpy as np

from mmtool.core.errors import ItemError
from mmtool.core.rasters.scene import read_through
from mmtool.core.rasters.tiling import Floats
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.storage.lock import locked
from mmtool.core.storage.names import digest
from mmtool.core.table.spec import Row

SAVE_SECONDS = 10.0
_PLANES, _STATE, _ROW, _ADVANCED, _LOCK = "planes", "state.npz", "row.json", "advanced", "lock"


def progress_folder(masks: str, mask_key: str, item: Item) -> Path:
    return Path(masks, f".{digest(item.key, mask_key)}.progress")


def read_suspect(masks: str, mask_key: str, item: Item) -> None:
    """Decode a scene for the crash guard.

    Skipped if the last run saved a checkpoint before it died, since it was then most likely killed from outside.
    """
    if not fs.exists(progress_folder(masks, mask_key, item) / _ADVANCED):
        for acquisition in acquisitions_of(item):
            read_through(acquisition)


class Progress:
    """`planes` holds the finished pixels. The state holds the count of their tiles, and the blender's overlaps."""

    def __init__(self, folder: Path, identity: str) -> None:
        """`identity` is a hash of all that determines the pixels. A checkpoint with another identity is dropped."""
        self._folder, self._identity, self._saved_at = folder, identity, time.monotonic()
        with ExitStack() as stack:
            fs.make_folder(folder)
            try:
                stack.enter_context(locked(folder / _LOCK))
            except BlockingIOError:
                raise ItemError("another run is making this scene's mask; run the command again after it") from None
            fs.remove(folder / _ADVANCED)
            self.tiles_done, self.overlaps = self._restored()
            if not self.tiles_done:
                fs.remove(folder / _ROW)
                fs.remove(folder / _STATE)
            self.planes: BinaryIO = stack.enter_context(
                fs.open_file(folder / _PLANES, "r+b" if self.tiles_done else "w+b")
            )
            self._open = stack.pop_all()

    def note(self, tiles_done: int, overlaps: list[Floats], *, is_last: bool) -> None:
        """Save a checkpoint every SAVE_SECONDS, and at the last tile of a scene that already has one."""
        if time.monotonic() - self._saved_at < SAVE_SECONDS and not (is_last and self.tiles_done):
            return
        fs.sync(self._folder / _PLANES)
        state = io.BytesIO()
        np.savez(state, *overlaps, identity=self._identity, tiles=tiles_done, size=fs.size(self._folder / _PLANES))
        write_atomically(self._folder / _STATE, state.getvalue())
        fs.write_bytes(self._folder / _ADVANCED, b"")
        self.tiles_done, self._saved_at = tiles_done, time.monotonic()

    def note_published(self, row: Row) -> None:
        """Record that the COGs are written, together with the scene's row."""
        if self.tiles_done:
            text = json.dumps(row | {"geometry": row["geometry"] and row["geometry"].hex()})
            write_atomically(self._folder / _ROW, text.encode())

    def published(self) -> Row | None:
        with suppress(OSError, ValueError):
            row: Row = json.loads(fs.read_bytes(self._folder / _ROW))
            return row | {"geometry": row["geometry"] and bytes.fromhex(row["geometry"])}
        return None

    def close(self) -> None:
        """A checkpoint stays until the scene's row is stored."""
        self._open.close()
        if not self.tiles_done:
            fs.remove_tree(self._folder)

    def _restored(self) -> tuple[int, list[Floats]]:
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile):
            state = np.load(io.BytesIO(fs.read_bytes(self._folder / _STATE)))
            if state["identity"] == self._identity and fs.size(self._folder / _PLANES) >= state["size"]:
                return int(state["tiles"]), [state[f"arr_{number}"] for number in range(3)]
        return 0, []

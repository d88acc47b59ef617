"""`--webdataset`: tar shards in which each sample has an image, a `.txt` and a `.json`."""

import io
import json
import os
import tarfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmtool.core.errors import require
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.urls import is_url
from mmtool.core.table.places import container_of
from mmtool.core.tasks.export.copies import Copier, common_ending, ending_for
from mmtool.core.tasks.export.drafts import Drafts, held
from mmtool.core.tasks.ledger import Ledger

SHARD_SAMPLES, SHARD_BYTES = 10_000, 1 << 30
_SHARD_NAME = "[0-9]" * 5 + ".tar"


class WebDataset:
    """Writes the shards.

    Loaders need one file extension for all samples and ignore EXIF orientation, so only an upright file with that
    extension is copied without re-encoding.
    """

    def __init__(
        self,
        folder: AnyPath,
        endings: set[str],
        table_folder: str,
        copier: Copier,
        ledger: Ledger,
        stack: ExitStack,
    ) -> None:
        """`endings` are the file extensions of the rows' paths."""
        self.folder = Path(folder).expanduser()
        require(not is_url(folder), "--webdataset is written to a local folder.")
        require(
            fs.is_folder(self.folder) or not fs.exists(self.folder),
            f"--webdataset takes a folder, and {folder} is a file.",
        )
        stack.enter_context(held(self.folder, self.folder))
        for leftover in fs.matching(self.folder, f".{_SHARD_NAME}.tmp"):
            fs.remove(leftover)
        self.drafts = Drafts(self.folder, ledger, fs.matching(self.folder, _SHARD_NAME))
        stack.callback(self.drafts.discard)
        self._table_folder, self.copier = table_folder, copier
        self._ending = "" if endings == {""} else common_ending(endings)
        """The samples' file extension. A dataset's paths have none, so its first sample decides."""
        self._tar: tarfile.TarFile | None = None
        self.written = self._shards = self._in_shard = 0

    def add(self, item: Item, text: str, columns: Mapping[str, Any]) -> None:
        self._ending = self._ending or ending_for(item)
        members = {
            self._ending: self.copier.copy(item, self._ending),
            ".txt": text.encode(errors="replace"),
            ".json": json.dumps(
                {"path": self._shown_path(item.path), **columns}, ensure_ascii=False, default=str
            ).encode(errors="replace"),
        }
        if self._tar is None or self._in_shard >= SHARD_SAMPLES or self._tar.offset >= SHARD_BYTES:
            self._end_shard()
            self._file = self.drafts.new(self.folder / f"{self._shards:05}.tar")
            self._tar, self._shards = tarfile.TarFile(fileobj=self._file, mode="w"), self._shards + 1
        for ending, data in members.items():
            member = tarfile.TarInfo(f"{self.written:09}{ending}")
            member.size = len(data)
            self._tar.addfile(member, io.BytesIO(data))
        self.written, self._in_shard = self.written + 1, self._in_shard + 1

    def publish(self) -> None:
        self._end_shard()
        self.drafts.publish(self.written)

    def _shown_path(self, path: str) -> str:
        """The path to record. A path outside the project may reveal a user's name, so only its file name is kept."""
        if self.copier.keeps_metadata or not (os.path.isabs(path) or path.startswith(os.pardir + os.sep)):
            return path
        file, project = container_of(path) or path, self._table_folder
        is_in_project = project != "/" and Path(file).is_relative_to(project)
        return (os.path.relpath(file, project) if is_in_project else os.path.basename(file)) + path[len(file) :]

    def _end_shard(self) -> None:
        if self._tar:
            self._tar.close()
            self._file.close()
        self._tar, self._in_shard = None, 0

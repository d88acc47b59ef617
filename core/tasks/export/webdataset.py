"""`--webdataset`: tar shards in which each sample has an image, a `.txt` and a `.json`."""

import io
import json
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmtool.core.errors import ItemError, describe, require
from mmtool.core.media.images import read_picture
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.content import File, open_content
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import SIGNATURE_BYTES, VIDEOS, extension_of
from mmtool.core.storage.urls import is_url
from mmtool.core.tasks.export.drafts import Draft, check_replaceable

SHARD_SAMPLES, SHARD_BYTES = 10_000, 1 << 30
_FORMATS = {".jpg": (b"\xff\xd8\xff", "JPEG"), ".png": (b"\x89PNG", "PNG"), ".webp": (b"RIFF", "WEBP")}
"""By ending, a file's first bytes and Pillow's name."""


class WebDataset:
    """Loaders need one ending for all samples. A file in another format is converted, and any other is copied."""

    def __init__(self, folder: AnyPath, endings: set[str], overwrite: bool) -> None:
        """`endings` are those of the rows' paths."""
        self.folder = Path(folder).expanduser()
        require(not is_url(folder), "--webdataset is written to a local folder.")
        require(
            fs.is_folder(self.folder) or not fs.exists(self.folder),
            f"--webdataset takes a folder, and {folder} is a file.",
        )
        self.old_shards = fs.matching(self.folder, "[0-9]" * 5 + ".tar")
        for path in self.old_shards:
            check_replaceable(path, overwrite)
        self._ending = "" if endings == {""} else _common_ending(endings)
        """A dataset's rows have none in their paths, and then the first decides."""
        self._drafts: list[Draft] = []
        self._tar: tarfile.TarFile | None = None
        self.written = self.converted = self._in_shard = 0

    def add(self, item: Item, text: str, columns: Mapping[str, Any]) -> None:
        self._ending = self._ending or _common_ending({extension_of(item.name) or _sniffed(item)})
        members = {
            self._ending: self._content(item),
            ".txt": text.encode(errors="replace"),
            ".json": json.dumps({"path": item.path, **columns}, ensure_ascii=False, default=str).encode(
                errors="replace"
            ),
        }
        if self._tar is None or self._in_shard >= SHARD_SAMPLES or self._tar.offset >= SHARD_BYTES:
            self._end_shard()
            self._drafts.append(Draft(self.folder / f"{len(self._drafts):05}.tar"))
            self._tar = tarfile.TarFile(fileobj=self._drafts[-1].file, mode="w")
        for ending, data in members.items():
            member = tarfile.TarInfo(f"{self.written:09}{ending}")
            member.size = len(data)
            self._tar.addfile(member, io.BytesIO(data))
        self.written, self._in_shard = self.written + 1, self._in_shard + 1

    def publish(self) -> None:
        self._end_shard()
        for draft in self._drafts:
            draft.publish()
        for path in set(self.old_shards) - {draft.path for draft in self._drafts} if self._drafts else ():
            fs.remove(path)

    def discard(self) -> None:
        for draft in self._drafts:
            draft.discard()

    def _end_shard(self) -> None:
        if self._tar:
            self._tar.close()
            self._drafts[-1].file.close()
        self._tar, self._in_shard = None, 0

    def _content(self, item: Item) -> bytes:
        if len(item.parts) != 1 or not isinstance(item.parts[0], File | bytes) or item.clip:
            raise ItemError("a WebDataset sample holds one whole image or video")
        try:
            with open_content(item.parts[0]) as file:
                data = file.read()
        except OSError as error:
            raise ItemError(f"cannot read the file: {describe(error)}") from error
        if self._ending not in _FORMATS or data.startswith(_FORMATS[self._ending][0]):
            return data
        if VIDEOS.matches(data[:SIGNATURE_BYTES]):
            raise ItemError("a WebDataset holds one kind of file; export these videos apart, with --where")
        image, converted = read_picture(io.BytesIO(data)).image, io.BytesIO()
        image.info = {}
        try:
            image.save(converted, _FORMATS[self._ending][1], quality=95, subsampling=0)
        except (OSError, ValueError) as error:
            raise ItemError(f"cannot convert it to {self._ending}: {describe(error)}") from error
        self.converted += 1
        return converted.getvalue()


def _common_ending(endings: set[str]) -> str:
    return min(endings) if len(endings) == 1 and endings <= {*_FORMATS, *VIDEOS.extensions} else ".jpg"


def _sniffed(item: Item) -> str:
    data = item.parts[0] if isinstance(item.parts[0], bytes) else b""
    return next((ending for ending, (start, _) in _FORMATS.items() if data.startswith(start)), "")

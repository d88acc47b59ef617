"""Exported files, which appear whole, and replace only what an earlier export wrote."""

from pathlib import Path
from typing import BinaryIO

from mmtool.core.errors import require
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import hidden_beside
from mmtool.core.storage.content import stamp_of

_MARK = "user.mmtool.export"
"""An extended attribute with the file's stamp as it was written."""


def check_replaceable(path: Path, overwrite: bool) -> None:
    if fs.exists(path, follow_links=False):
        require(not fs.is_folder(path), f"{path} is a folder.")
        is_ours = not fs.is_link(path) and fs.attribute(path, _MARK) == stamp_of(fs.status(path))
        require(overwrite or is_ours, f"{path} exists, and is not as an export left it. Replace it with --overwrite.")


class Draft:
    def __init__(self, path: Path) -> None:
        self.path, self._draft = path, hidden_beside(path, "tmp")
        fs.make_folder(path.parent)
        self.file: BinaryIO = fs.open_file(self._draft, "wb")

    def publish(self) -> None:
        self.file.close()
        fs.set_attribute(self._draft, _MARK, stamp_of(fs.status(self._draft)))
        fs.sync(self._draft)
        fs.rename(self._draft, self.path)

    def discard(self) -> None:
        try:
            self.file.close()
        finally:
            fs.remove(self._draft)

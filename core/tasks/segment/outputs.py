"""The files that a scene gets, and their names."""

import os
import re
from dataclasses import dataclass

from mmtool.core.errors import UsageError, describe, require
from mmtool.core.rasters.side_files import fingerprint, path_to_open, side_files
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest, printable
from mmtool.core.table.spec import Row

_ENDINGS = {"mask_path": "mask.tif", "probabilities_path": "probabilities.tif", "preview_path": "preview.png"}
_OWN_NAME = re.compile(r".*\.[0-9a-f]{12}\.(mask\.tif|probabilities\.tif)", re.DOTALL)


def is_own_output(path: str) -> bool:
    return _OWN_NAME.fullmatch(path) is not None


def rasters_of(item: Item) -> list[str]:
    names = item.fields.get("files", [item.name])
    return [path_to_open(name, part.path) for name, part in zip(names, item.parts, strict=False)]


def side_files_of(item: Item) -> list[str]:
    return side_files(rasters_of(item), item.name)


def scene_stem(item: Item) -> str:
    folder, name = os.path.split(os.path.abspath(item.name))
    if "files" not in item.fields:
        return os.path.splitext(name)[0]
    return name.rstrip("*._-") or os.path.basename(folder)


@dataclass(frozen=True)
class Outputs:
    folder: str
    probabilities: bool = False
    preview: bool = False

    def __post_init__(self) -> None:
        require(self.folder and "://" not in self.folder, "--masks must be a folder on a mounted file system.")
        require(printable(os.path.abspath(self.folder)) == os.path.abspath(self.folder), "--masks must be UTF-8.")
        nearest = fs.nearest_existing(self.folder)
        require(fs.is_folder(nearest), f"--masks must be a folder, and {nearest} is a file.")

    def create_folder(self) -> None:
        try:
            fs.make_folder(self.folder)
        except OSError as error:
            raise UsageError(f"Cannot create {self.folder}: {describe(error)}. Choose another --masks.") from error

    def paths(self, item: Item, content: str, settings: str) -> dict[str, str]:
        """By column. The hash covers all that decides a mask, so no run changes one that another table points to."""
        stem = re.sub(r"[\x00-\x1f\\]|^\.", "_", printable(scene_stem(item))).encode()[:150].decode(errors="ignore")
        name = digest(item.key, os.path.abspath(item.name), content, fingerprint(side_files_of(item)), settings)
        start = os.path.join(self.folder, f"{stem}.{name[:12]}")
        return {column: f"{start}.{_ENDINGS[column]}" for column in self._columns}

    def are_there(self, row: Row) -> bool:
        names = [os.path.basename(row[column] or "") for column in self._columns]
        return all(fs.is_file(os.path.join(self.folder, name)) for name in names)

    def is_newer_than(self, row: Row, paths: list[str]) -> bool:
        made = fs.status(os.path.join(self.folder, os.path.basename(row["mask_path"]))).st_mtime_ns
        return all(fs.status(path).st_mtime_ns <= made for path in paths)

    @property
    def _columns(self) -> list[str]:
        return [name for name, asked in zip(_ENDINGS, (True, self.probabilities, self.preview), strict=True) if asked]

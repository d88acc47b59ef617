"""The files that a scene gets, and their names."""

import os
import re
from dataclasses import dataclass

from mmtool.core.errors import UsageError, WriteFailure, describe, require
from mmtool.core.rasters.side_files import fingerprint, side_files
from mmtool.core.sources.items import Item
from mmtool.core.sources.scenes import acquisitions_of
from mmtool.core.storage import archived, fs, object_stores
from mmtool.core.storage.cache import fetched, staging_folder
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import is_url, store_output, without_query
from mmtool.core.table.spec import Row

_ENDINGS = {"mask_path": "mask.tif", "probabilities_path": "probabilities.tif", "preview_path": "preview.png"}
_OWN_NAME = re.compile(r".*\.[0-9a-f]{12}\.(mask\.(tif|png)|probabilities\.tif|preview\.png)", re.DOTALL)


def is_own_output(path: str) -> bool:
    return _OWN_NAME.fullmatch(path) is not None


def is_photo(item: Item) -> bool:
    return "acquisitions" not in item.fields


def side_files_of(item: Item) -> list[str]:
    acquisitions = () if is_photo(item) else acquisitions_of(item)
    return [path for acquisition in acquisitions for path in side_files(acquisition.rasters, acquisition.name)]


def beside_scene(item: Item) -> str:
    """A digest of the side files and catalogue metadata that affect how the scene is read."""
    return fingerprint(side_files_of(item)) + str(item.fields.get("catalogued", ""))


def scene_stem(item: Item) -> str:
    folder, name = os.path.split(without_query(fs.absolute(item.name)))
    if archived.is_archive(name):
        inner = os.path.basename(acquisitions_of(item)[0].name) if not item.path.endswith(printable(name)) else ""
        name = inner or archived.without_ending(name).removesuffix(".SAFE") + "*"
    if "*" not in name or fs.is_file(os.path.join(folder, name)):
        return os.path.splitext(name)[0]
    prefix, _, suffix = name.rpartition("*")
    return prefix.rstrip("._-") + suffix or os.path.basename(folder)


def preview_beside(mask_path: str) -> str:
    return f"{mask_path.rpartition('.mask.')[0]}.{_ENDINGS['preview_path']}"


@dataclass(frozen=True)
class Outputs:
    folder: str
    probabilities: bool = False
    preview: bool = False
    url: str | None = None
    """The destination in an object store. The files are first completed locally, in `folder`."""

    @classmethod
    def at(cls, masks: str, probabilities: bool, preview: bool) -> "Outputs":
        if "://" not in masks:
            return cls(masks, probabilities, preview)
        url = store_output(masks).rstrip("/")
        return cls(str(staging_folder(url)), probabilities, preview, url)

    def __post_init__(self) -> None:
        require(self.folder and "://" not in self.folder, "--masks must be a folder.")
        require(printable(os.path.abspath(self.folder)) == os.path.abspath(self.folder), "--masks must be UTF-8.")
        nearest = fs.nearest_existing(self.folder)
        require(fs.is_folder(nearest), f"--masks must be a folder, and {nearest} is a file.")

    def create_folder(self) -> None:
        try:
            fs.make_folder(self.folder)
        except OSError as error:
            raise UsageError(f"Cannot create {self.folder}: {describe(error)}. Choose another --masks.") from error

    def paths(self, item: Item, content: str, settings: str) -> dict[str, str]:
        """The output paths, keyed by column.

        The hash in each name covers all inputs of the mask, so no run changes a mask that another table points to.
        """
        stem = re.sub(r"[\x00-\x1f\\]|^\.", "_", printable(scene_stem(item))).encode()[:150].decode(errors="ignore")
        name = digest(item.key, fs.absolute(item.name), content, beside_scene(item), settings)
        start = os.path.join(self.folder, f"{stem}.{name[:12]}")
        if is_photo(item):
            return {"mask_path": f"{start}.mask.png"}
        return {column: f"{start}.{_ENDINGS[column]}" for column in self._from_the_model}

    def here(self, stored: str) -> str:
        """Where a stored path is now. The run that wrote it may have started elsewhere."""
        path = os.path.join(self.folder, name := os.path.basename(stored))
        return fetched(f"{self.url}/{name}") if self.url and not fs.is_file(path) else path

    def found(self, stored: str) -> str | None:
        """The file, in --masks or else where it was written."""
        return next(filter(fs.is_file, [self.here(stored), stored]), None)

    def uploaded(self, row: Row) -> Row:
        """The row to store. With an object store, its new files are uploaded and their local copies removed."""
        if not self.url:
            return row
        paths = {column: row[column] for column in _ENDINGS if row.get(column)}
        urls = {column: f"{self.url}/{os.path.basename(path)}" for column, path in paths.items()}
        for column, path in paths.items():
            if not is_url(path) and fs.is_file(path):
                try:
                    object_stores.upload(path, urls[column])
                except OSError as error:
                    raise WriteFailure(f"Cannot write {urls[column]}: {describe(error)}.") from error
                if os.path.dirname(path) == self.folder:
                    fs.remove(path)
        return row | urls

    def has_mask(self, row: Row) -> bool:
        """Whether the row's mask exists, along with its probabilities if they were requested."""
        return all(row[column] and self._has(row[column]) for column in self._from_the_model)

    def lacks_preview(self, row: Row) -> bool:
        return self.preview and not (row.get("preview_path") and self._has(row["preview_path"]))

    def is_newer_than(self, row: Row, paths: list[str]) -> bool:
        mask_mtime = fs.status(self.here(row["mask_path"])).st_mtime_ns
        return all(fs.status(path).st_mtime_ns <= mask_mtime for path in paths)

    def _has(self, stored: str) -> bool:
        name = os.path.basename(stored)
        if self.url and (is_url(stored) or not fs.is_file(os.path.join(self.folder, name))):
            return fs.is_file(f"{self.url}/{name}")
        return fs.is_file(os.path.join(self.folder, name))

    @property
    def _from_the_model(self) -> list[str]:
        return ["mask_path", "probabilities_path"][: 1 + self.probabilities]

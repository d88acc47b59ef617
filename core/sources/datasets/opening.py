"""Opening a name as the right kind of dataset."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

from mmtool.core.errors import UsageError, describe
from mmtool.core.sources.datasets.archives import EmptyArchiveError, Tar, Zip
from mmtool.core.sources.datasets.features import StoredFeatures
from mmtool.core.sources.datasets.hugging_face import HuggingFaceImages, is_saved_dataset
from mmtool.core.sources.datasets.manifest import CSV, JSON_LINES, Manifest
from mmtool.core.sources.datasets.parquet_rows import ParquetImages, Unreadable
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS, Container, Selection, is_usual_name
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item, file_item
from mmtool.core.sources.naming import HUB_PREFIX
from mmtool.core.sources.source import Files, Nothing, Source
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import FileKind, extension_of, extensions
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_remote, without_query
from mmtool.core.table.identity import tagged
from mmtool.core.table.parquet import UNREADABLE, read_schema
from mmtool.core.table.spec import read_footer

_FEW = 4
"""With fewer local files than this, all are opened at once."""

_TAR = re.compile(r".*\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz)", re.IGNORECASE | re.DOTALL)
_SHARDS = extensions("parquet zip tar tgz gz bz2 xz")


class Unopened(Source):
    is_partition = True

    def __init__(self, path: str, stamp: str, opener: Callable[[], list[Source]]) -> None:
        self.location = self.path = path
        self._stamp = stamp
        self.open = opener

    def items(self, walker: Walker) -> Iterator[Item]:
        if not is_remote(self.path):
            yield from self._items(walker)
        elif not walker.is_finished(tag := digest(self.path, self._stamp or file_item(self.path).stamp)[:12]):
            yield from _tagged(self._items(walker), tag)

    def count(self, walker: Walker) -> int | None:
        counts = [None] if is_remote(self.path) else [source.count(walker) for source in self.open()]
        return None if None in counts else sum(filter(None, counts))

    def split(self) -> list[Source]:
        if extension_of(self.path) != ".parquet":
            return [self]
        return [part for source in self.open() for part in source.split()]

    def _items(self, walker: Walker) -> Iterator[Item]:
        try:
            sources = self.open()
        except UsageError as error:
            yield Container.on_disk(self.path).bad_row("", str(error))
            return
        for source in sources:
            yield from source.items(walker)


def with_columns(sources: list[Source], selection: Selection) -> list[Source]:
    """Learn the columns from the first file of each format, and from further files while a wanted one is missing.

    If that file is not a partition (it holds stored features or paths), all files of its format are opened.
    """
    unopened = [source for source in sources if isinstance(source, Unopened)]
    is_few = len(unopened) < _FEW and not any(is_remote(file.path) for file in unopened)
    archives = [file for file in unopened if extension_of(file.path) != ".parquet"]
    stems = {os.path.splitext(file.path)[0] for file in archives}  # img2dataset describes each tar in a Parquet file
    tables = [file for file in unopened if extension_of(file.path) == ".parquet" and file.path[:-8] not in stems]
    to_open = set(unopened if is_few else ())
    for same_format in () if is_few else (tables, archives if selection.fields or selection.image_columns else []):
        missing = set(selection.fields) - set(BUILT_IN_FIELDS)
        for file in same_format:
            if sample := next((part for part in file.open() if not isinstance(part, Nothing)), None):
                file.types, file.column_names, file.holds_files = sample.types, sample.column_names, sample.holds_files
                to_open |= set(() if sample.is_partition else same_format)
                missing -= set(sample.types)
                if sample.column_names and not missing:
                    break
    return [
        part for file in sources for part in (file.open() if isinstance(file, Unopened) and file in to_open else [file])
    ]


def _tagged(items: Iterator[Item], tag: str) -> Iterator[Item]:
    """Add the partition's tag to each stamp, and the item count to the last, so the table shows when it is done."""
    count, item = 0, next(items, None)
    while item:
        count, following = count + 1, next(items, None)
        is_taggable = item.is_embedded and not item.problem
        yield replace(item, stamp=tagged(item.stamp, tag, None if following else count)) if is_taggable else item
        item = following


def open_dataset(name: str, selection: Selection, *, lazily: bool = False) -> list[Source]:
    """The datasets that a name refers to. Empty if it refers to plain files.

    `lazily` leaves archives and Parquet files `Unopened`.
    """
    if name.startswith(HUB_PREFIX) or (
        not is_remote(name) and fs.is_folder(name) and (selection.split or is_saved_dataset(name))
    ):
        return [HuggingFaceImages(name, selection)]
    if fs.is_file(name):
        return _file(name, selection, is_explicit=True, lazily=lazily)
    if (is_folder := fs.is_folder(name)) and selection.fields:  # the layout that `datasets` calls imagefolder
        for metadata in (os.path.join(name, f"metadata.{ending}") for ending in ("csv", "jsonl")):
            # Ignore a metadata file without any wanted column, such as one from `export`: it may omit images.
            if fs.is_file(metadata) and (manifests := _open_file(metadata, selection, is_explicit=True))[0].types:
                return manifests
    # A folder or glob is a set of shards only if it has no images. Archives among photos are ignored.
    files = Files(name)
    if next(files.items(Walker(selection.kind, Counter())), None):
        return []
    shards = files.items(Walker(FileKind("shards", _SHARDS if is_folder else _SHARDS | CSV | JSON_LINES), Counter()))
    return [
        source
        for shard in shards
        if shard.name
        for source in _file(shard.name, selection, is_explicit=False, lazily=lazily, stamp=shard.stamp)
    ]


def _file(path: str, selection: Selection, *, is_explicit: bool, lazily: bool, stamp: str = "") -> list[Source]:
    opener = partial(_open_file, path, selection, is_explicit=is_explicit)
    if lazily and (extension_of(path) == ".parquet" or _is_archive(path)):
        return [Unopened(path, stamp, opener)]
    return opener()


def _is_archive(path: str) -> bool:
    return extension_of(path) == ".zip" or _TAR.fullmatch(without_query(path)) is not None


def _describes_a_tar(path: str, columns: Collection[str]) -> bool:
    """img2dataset writes each shard's metadata beside it, with the URLs that its images came from."""
    if not {"key", "url"} <= set(columns) or any(map(is_usual_name, columns)):
        return False
    return "error_message" in columns or fs.is_file(os.path.splitext(path)[0] + ".tar")


def _open_file(path: str, selection: Selection, *, is_explicit: bool) -> list[Source]:
    extension = extension_of(path)
    if extension == ".parquet":
        return _open_parquet(path, selection, is_explicit)
    if _is_archive(path):
        try:
            return [(Zip if extension == ".zip" else Tar)(path, selection)]
        except EmptyArchiveError as error:
            return [Nothing(path, str(error))]
    if extension in CSV | JSON_LINES:
        try:
            return [Manifest(path, selection)]
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {describe(error)}.") from error
    return []


def _open_parquet(path: str, selection: Selection, is_explicit: bool) -> list[Source]:
    try:
        schema = read_schema(path)
    except UNREADABLE as error:
        return [Unreadable(path, error)]
    footer = read_footer(schema, path)
    is_wanted = set(selection.image_columns) & set(schema.names) or (selection.links.fetch and is_explicit)
    if footer is None and not is_wanted and _describes_a_tar(path, schema.names):
        return [Nothing(path, f"No images in {path}: it describes those of a tar.")]
    if footer is None:
        return [ParquetImages(path, schema, selection)]
    if footer.get("table") == "features":
        return [StoredFeatures(path, schema, selection, footer)]
    if is_explicit:  # an mmtool table's paths are relative to the working folder, not to the table
        return [ParquetImages(path, schema, selection, folder="")]
    return []

"""What all sources with rows share: finding the image column, and turning a row into an item."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmtool.core.errors import ItemError, UsageError, require
from mmtool.core.sources.items import MAX_IMAGES, UNREADABLE_STAMP, Item, Links, file_item
from mmtool.core.sources.naming import as_meant
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import MEDIA, SIGNATURE_BYTES, FileKind, extension_of
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import is_url, is_web, within_store, without_query, without_secrets

SAMPLE_ROWS = 64
BUILT_IN_FIELDS = ("name", "stem", "folder")
"""A prompt may use these without a column of that name."""

_USUAL_NAMES = re.compile(
    r"(?:image|img|photo|picture|video|file|frame)s?(?:file)?(?:path|name)?s?|paths?|jpe?g|png|webp"
)


_URL_NAMES = re.compile(r"(?:image|img|photo|picture|video)?(?:url|uri|link)s?")


@dataclass(frozen=True)
class Selection:
    """The user's options for reading a dataset."""

    image_columns: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    split: str | None = None
    subset: str | None = None
    kind: FileKind = MEDIA
    """The files that count as a row's input."""
    links: Links = field(default_factory=Links)
    hints: tuple[str, ...] = ()
    """The fields that a prompt uses. If archive members supply such a field, every sample must have it."""


def loosely(name: str) -> str:
    """A column's name without the case, spaces and punctuation that spreadsheets vary."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def is_usual_name(name: str) -> bool:
    return _USUAL_NAMES.fullmatch(loosely(name)) is not None


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((name for name in names if loosely(name) == loosely(wanted)), None)


def found_fields(selection: Selection, names: Iterable[str]) -> dict[str, str]:
    """Map each wanted field that the source has to its column name there."""
    names = list(names)
    return {field: name for field in selection.fields if (name := find_column(field, names)) is not None}


def looks_like_media(value: object, kind: FileKind) -> bool:
    if isinstance(value, list):
        return any(looks_like_media(element, kind) for element in value)
    if isinstance(value, dict):
        return looks_like_media([value.get("bytes"), value.get("path")], kind)
    if isinstance(value, bytes):
        return kind.matches(value[:SIGNATURE_BYTES])
    return isinstance(value, str) and extension_of(value.strip().rstrip("]),\"' ")) in kind.extensions


def image_columns(
    source: str, names: Sequence[str], sample: Sequence[Mapping[str, Any]], selection: Selection
) -> list[str]:
    """The requested columns, or else the column whose values are images. Column names break a tie."""
    column_list = f"Its columns are: {', '.join(names[:30])}."
    if requested := selection.image_columns:
        matched = [find_column(name, names) for name in requested]
        require(None not in matched, f"{source} has no column {', '.join(requested)}. {column_list}")
        return [name for name in matched if name is not None]
    by_value = [name for name in names if any(looks_like_media(row.get(name), selection.kind) for row in sample)]
    embedded = [name for name in by_value if any(_is_embedded(row.get(name)) for row in sample)]
    urls = [name for name in names if any(is_web(row.get(name)) for row in sample)]
    if selection.links.fetch and urls and not embedded:
        url_named = [name for name in urls if _URL_NAMES.fullmatch(loosely(name))]
        by_value = [name for name in url_named if name in by_value] or url_named or by_value or urls
    candidates = embedded or by_value or list(filter(is_usual_name, names))
    usual = list(filter(is_usual_name, candidates))
    for choice in (candidates, usual, [name for name in usual if loosely(name).endswith("path")]):
        if len(choice) == 1:
            return choice
    if candidates:
        raise UsageError(f"{source} has several image columns: {', '.join(candidates)}. Choose with --image-column.")
    advice = "To caption its URLs, add --fetch-urls." if urls else "Name it with --image-column."
    raise UsageError(f"No image column in {source}. {column_list} {advice}")


def _is_embedded(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_embedded, value))
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)


def is_own(cell: object) -> bool:
    """Whether the cell's row is identified by its number, rather than by files that other rows may name too."""
    return cell is None or _is_embedded(cell) or is_web(cell)


def with_fields(item: Item, fields: Mapping[str, Any]) -> Item:
    if is_web(item.name):
        fields = {name: without_secrets(value) if is_web(value) else value for name, value in fields.items()}
    return replace(item, fields=fields, variant=digest(repr(sorted(fields.items())))[:16]) if fields else item


@dataclass(frozen=True)
class Container:
    shown: str
    identity: str
    folder: str | None
    """The base folder for relative paths in rows. None if rows may not point to local files."""
    selection: Selection = Selection()
    numbers_links: bool = False
    """Whether a row with a URL is identified by its row number, which keeps rows of different files apart."""

    @classmethod
    def on_disk(cls, path: str, selection: Selection | None = None) -> "Container":
        return cls(path, fs.real_path(path), os.path.dirname(without_query(path)), selection or Selection())

    def bad_row(self, key: object, problem: str) -> Item:
        return replace(self._bare(key), stamp=UNREADABLE_STAMP, problem=printable(problem))

    def row(self, key: object, cells: Iterable[object], name: str = "") -> Item:
        """The item for a row's image `cells`. A row that names files is identified by those files, not by `key`."""
        try:
            entries = [self._entry(value) for cell in cells for value in (cell if isinstance(cell, list) else [cell])]
            if not 0 < len(entries) <= MAX_IMAGES:
                raise ItemError(f"the row has {len(entries):,} images; it needs from 1 to {MAX_IMAGES}")
        except ItemError as error:
            return self.bad_row(key, str(error))
        if len(entries) == 1 and isinstance(entries[0][0], Item):
            file = replace(entries[0][0], source=self.identity)
            is_numbered = self.numbers_links and is_web(file.path) and is_web(entries[0][1])
            return replace(file, key=self._bare(key).key, is_embedded=True) if is_numbered else file
        files = [entry for entry, _ in entries if isinstance(entry, Item)]
        item = self._bare(key)
        if len(files) == len(entries):
            names = printable("|".join(name for _, name in entries))
            item = Item(f"{printable(self.shown)}#{names}", digest(*(file.key for file in files)), source=self.identity)
        if bad := next((file for file in files if file.problem), None):
            return replace(item, problem=f"{bad.path}: {bad.problem}")
        stamps = [
            entry.stamp if isinstance(entry, Item) else f"{len(entry)}-{zlib.crc32(entry):08x}" for entry, _ in entries
        ]
        parts = tuple(entry.parts[0] if isinstance(entry, Item) else entry for entry, _ in entries)
        return replace(item, stamp="+".join(stamps), parts=parts, name=name or entries[0][1] or str(key))

    def _bare(self, key: object) -> Item:
        return Item(
            printable(f"{self.shown}#{key}"), digest(self.identity, str(key)), source=self.identity, is_embedded=True
        )

    def _entry(self, value: object) -> tuple[Item | bytes, str]:
        """The file item or the bytes that a cell holds, and its name."""
        name = ""
        if isinstance(value, dict):
            name = str(value.get("path") or "")
            value = name if value.get("bytes") is None else value["bytes"]
        if isinstance(value, bytes):
            return value, name
        if value is None or (isinstance(value, str) and not value.strip()):
            raise ItemError("the row has no image")
        if not isinstance(value, str):
            raise ItemError(f"the image column holds a {type(value).__name__}, not a path or an image")
        in_a_store = self.folder is not None and is_url(self.folder) and not is_web(self.folder)
        if self.folder and in_a_store and value.split("/")[:3] == self.folder.split("/")[:3]:
            return file_item(value), value
        if "://" in value:
            link = self.selection.links.item(value)
            return link, link.path
        if self.folder is None or (is_url(self.folder) and os.path.isabs(value.strip())):
            raise ItemError(f"the row points to {value[:200]}, which mmtool does not fetch; download the images first")
        value = as_meant(value, self.folder)
        return file_item(within_store(self.folder, value) if in_a_store else os.path.join(self.folder, value)), value

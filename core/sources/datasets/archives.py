"""Zip archives and tars, WebDataset's included. Nothing is extracted to disk."""

import bz2
import gzip
import json
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import IO, Any, cast

from mmtool.core.errors import ItemError, UsageError, describe
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.folders import Walker, is_hidden
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Source, tally
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import FileKind, extension_of
from mmtool.core.storage.names import printable

MAX_MEMBER_BYTES = 256 << 20
MAX_SAMPLE_MEMBERS = 64
"""Longer runs of members with one stem are ordinary files with dots in their names, not a WebDataset sample."""
_TEXT_BYTES = 1 << 20
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


@dataclass(frozen=True)
class _Member:
    name: str
    data: bytes | ItemError | None
    """None where it is not needed."""

    @property
    def stem(self) -> str:
        folder, base = posixpath.split(self.name)
        return posixpath.join(folder, base.partition(".")[0])

    @property
    def column(self) -> str:
        return posixpath.basename(self.name).partition(".")[2]


class Archive(Source):
    """Adjacent members with one stem are a sample. Its text and JSON members are the columns of its images."""

    def __init__(self, path: str, selection: rows.Selection) -> None:
        self._container = rows.Container.on_disk(path)
        self._selection = selection
        skipped: Counter[str] = Counter()
        head: list[dict[str, Any]] = []
        try:
            with closing(self._samples(skipped)) as samples:
                head.extend(columns for _, columns in islice(samples, rows.SAMPLE_ROWS if selection.fields else 1))
        except _DAMAGE:  # it gets an error row, so that one bad shard does not stop the others
            head = head or [{}]
        if not head:
            wanted = f" in the column {', '.join(selection.image_columns)}" if selection.image_columns else ""
            raise UsageError(f"No images{wanted} in {path}: {f'found {tally(skipped)}' if skipped else 'it is empty'}.")
        self.column_names = tuple({name: None for columns in head for name in columns})
        found = rows.found_fields(selection, self.column_names)
        self.types = {field: rows.type_of_values(row.get(name) for row in head) for field, name in found.items()}

    @abstractmethod
    def _entries(self) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
        """Each regular member's name, size and reader."""

    def _label(self, member: _Member) -> str:
        """What follows the # for a sample's only image."""
        return member.name

    def items(self, walker: Walker) -> Iterator[Item]:
        try:
            for images, columns in self._samples(walker.skipped):
                fields = {field: columns[name] for field, name in rows.found_fields(self._selection, columns).items()}
                groups = [images] if self._selection.image_columns else [[image] for image in images]
                for group in groups:
                    item = rows.with_fields(self._item(group), dict.fromkeys(self.types) | fields)
                    label = self._label(group[0]) if len(groups) == 1 else group[0].name
                    yield replace(item, path=printable(f"{self._container.shown}#{label}"))
        except _DAMAGE as error:
            yield self._container.bad_row("", f"the archive is damaged or cut short: {describe(error)}")

    def _item(self, group: list[_Member]) -> Item:
        if problem := next((member.data for member in group if isinstance(member.data, ItemError)), None):
            return self._container.bad_row(group[0].name, str(problem))
        return self._container.row(group[0].name, [member.data for member in group], group[0].name)

    def _samples(self, skipped: Counter[str]) -> Generator[tuple[list[_Member], dict[str, Any]]]:
        damage = []

        def readable() -> Iterator[_Member]:  # so that the last sample before any damage is still given
            try:
                yield from self._members(skipped)
            except _DAMAGE as error:
                damage.append(error)

        for stem, run in groupby(readable(), key=lambda member: member.stem):
            while members := list(islice(run, MAX_SAMPLE_MEMBERS)):
                images = [member for member in members if self._is_image(member)]
                if images:
                    yield (
                        images,
                        {**_columns([m for m in members if m not in images], self._selection.kind), "__key__": stem},
                    )
                else:
                    skipped.update(printable(extension_of(member.name)) or "no extension" for member in members)
        if damage:
            raise damage[0]

    def _is_image(self, member: _Member) -> bool:
        if self._selection.image_columns:
            return rows.find_column(member.column, self._selection.image_columns) is not None
        return extension_of(member.name) in self._selection.kind.extensions

    def _members(self, skipped: Counter[str]) -> Iterator[_Member]:
        for name, size, read in self._entries():
            member = _Member(name.removeprefix("./"), None)
            if any(is_hidden(part) and part not in (".", "..") for part in name.split("/")):
                skipped["hidden"] += 1
            elif self._is_image(member) and size > MAX_MEMBER_BYTES:
                problem = f"the member has {size:,} bytes, over the limit of {MAX_MEMBER_BYTES:,}; extract it first"
                yield replace(member, data=ItemError(problem))
            elif self._is_image(member) or (self._selection.fields and size <= _TEXT_BYTES):
                try:
                    yield replace(member, data=read())
                except _DAMAGE as error:
                    yield replace(member, data=ItemError(f"cannot read it from the archive: {describe(error)}"))
            else:
                yield member


def _columns(members: list[_Member], kind: FileKind) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for member in members:
        if isinstance(member.data, bytes) and extension_of(member.name) not in kind.extensions:
            columns[member.column] = member.data.decode("utf-8-sig", "replace").strip()
            if extension_of(member.name) == ".json":
                with suppress(ValueError, TypeError, RecursionError):
                    columns = {**json.loads(columns[member.column]), **columns}
    return columns


class Zip(Archive):
    def _entries(self) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
        with fs.open_file(self._container.shown) as file, zipfile.ZipFile(file) as archive:

            def read(info: zipfile.ZipInfo) -> bytes:
                with archive.open(info) as member:
                    return member.read(info.file_size + 1)  # bounded, even where the stated size is false

            for info in sorted(archive.infolist(), key=lambda info: info.filename):
                if not info.is_dir():
                    yield _zip_name(info), info.file_size, partial(read, info)

    def count(self, walker: Walker) -> int | None:
        with suppress(*_DAMAGE):
            visible = (name for name, _, _ in self._entries() if not any(map(is_hidden, name.split("/"))))
            return sum(self._is_image(_Member(name, None)) for name in visible)
        return None


def _zip_name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    if not info.flag_bits & 0x800:  # macOS writes UTF-8 without saying so
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


class Tar(Archive):
    def _label(self, member: _Member) -> str:
        return member.name if "." in member.column else member.stem

    def _entries(self) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
        with fs.open_file(self._container.shown) as stored, _decompressed(stored) as file:
            bounded = _Bounded(file)
            with tarfile.open(fileobj=cast(IO[bytes], bounded), mode="r:") as archive:

                def read(info: tarfile.TarInfo) -> bytes:
                    return cast(IO[bytes], archive.extractfile(info)).read()

                while info := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every header otherwise
                    if info.isfile() or info.islnk():
                        yield info.name, info.size, partial(read if info.isfile() else _refuse_link, info)
            if bounded.last != bytes(tarfile.BLOCKSIZE):  # tarfile takes a broken header for the end
                raise tarfile.ReadError("it has no end marker")


def _refuse_link(info: tarfile.TarInfo) -> bytes:
    raise tarfile.ReadError(f"it is a hard link to {info.linkname}; pack with tar --hard-dereference")


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    start = file.read(6)
    file.seek(0)
    openers: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
    return next((opener(file, "rb") for magic, opener in openers.items() if start.startswith(magic)), file)


class _Bounded:
    """Stops a header that claims to be gigabytes long from being read into memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.last = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_MEMBER_BYTES:
            raise tarfile.ReadError(f"a header is over the limit of {MAX_MEMBER_BYTES:,} bytes")
        self.last = self._file.read(size)
        return self.last

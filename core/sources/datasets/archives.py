"""Archives as datasets. As in WebDataset, members with one stem are a sample, and its texts are its images' columns."""

import json
import posixpath
from abc import abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa

from mmtool.core.errors import ItemError, UsageError, describe
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.folders import Walker, is_hidden
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Source, tally
from mmtool.core.storage import fs, remote
from mmtool.core.storage.archived import DAMAGE, MAX_MEMBER_BYTES, Member, tar_members, zip_members
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import printable
from mmtool.core.storage.text import decode_text
from mmtool.core.storage.urls import is_remote
from mmtool.core.table.index import scratch_database
from mmtool.core.table.values import type_of_values

MAX_SAMPLE_MEMBERS = 64
"""More members than this with one stem are ordinary files with dots in their names, not a WebDataset sample."""

MAX_TEXT_BYTES = 1 << 20


def stem_of(name: str) -> str:
    """The path up to the first dot of the file name, which is WebDataset's sample key."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def column_of(name: str) -> str:
    return posixpath.basename(name).partition(".")[2]


class SampleIndex:
    def __init__(self) -> None:
        self._database = scratch_database()
        self._database.executescript(
            "CREATE TABLE members (name PRIMARY KEY, stem, long_stem, number, is_image, text, problem);"
            "CREATE INDEX by_stem ON members (stem, is_image); CREATE INDEX by_long_stem ON members (long_stem);"
            "CREATE TABLE held (stem, name, data, problem); CREATE INDEX held_by_stem ON held (stem)"
        )

    def add(self, name: str, number: int, is_image: bool, text: str | ItemError | None) -> bool:
        """Add a member. Returns whether it replaces an earlier member of the same name, as extraction would."""
        replaces = bool(self._query("SELECT 1 FROM members WHERE name = ?", name))
        names = map(_stored, (name, stem_of(name), posixpath.splitext(name)[0]))
        values = (*names, number, is_image, *_split(text))
        self._database.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?, ?, ?, ?, ?)", values)
        return replaces

    def is_last_of_its_name(self, name: str, number: int) -> bool:
        return all(last <= number for (last,) in self._query("SELECT number FROM members WHERE name = ?", name))

    def images_in_sample(self, name: str) -> int:
        query = f"SELECT 1 FROM members WHERE stem = ? AND is_image = 1 LIMIT {MAX_SAMPLE_MEMBERS}"
        return len(self._query(query, stem_of(name)))

    def texts_of(self, image: str) -> list[tuple[str, str | ItemError | None]]:
        """An image's (column, text) pairs. `a.v2.txt` is column `v2.txt` of sample `a`, and `txt` of `a.v2.jpg`."""
        query = f"SELECT name, text, problem FROM members WHERE {{}} = ? AND is_image = 0 LIMIT {MAX_SAMPLE_MEMBERS}"
        sample = self._query(query.format("stem"), stem_of(image))
        texts = [(column_of(_loaded(name)), *content) for name, *content in sample if len(sample) < MAX_SAMPLE_MEMBERS]
        if "." in column_of(image):
            long_stem_rows = self._query(query.format("long_stem"), posixpath.splitext(image)[0])
            texts += [(posixpath.splitext(_loaded(name))[1][1:], *content) for name, *content in long_stem_rows]
        return [(column, ItemError(problem) if problem else text) for column, text, problem in texts]

    def texts_without_images(self) -> Counter[str]:
        """Count, by extension, the non-image members whose sample has no image."""
        names = self._database.execute(
            "SELECT name FROM members AS member WHERE is_image = 0 "
            "AND NOT EXISTS (SELECT 1 FROM members WHERE stem = member.stem AND is_image = 1)"
        )
        return Counter(printable(extension_of(_loaded(name))) or "no extension" for (name,) in names)

    def hold(self, name: str, data: bytes | ItemError, count: int) -> list[tuple[str, bytes | ItemError]]:
        """Store an image. Once its sample has `count` images, return them all in archive order."""
        stem = stem_of(name)
        self._database.execute("INSERT INTO held VALUES (?, ?, ?, ?)", (_stored(stem), _stored(name), *_split(data)))
        if len(self._query("SELECT 1 FROM held WHERE stem = ?", stem)) < count:
            return []
        held = self._query("SELECT name, data, problem FROM held WHERE stem = ? ORDER BY rowid", stem)
        self._query("DELETE FROM held WHERE stem = ?", stem)
        return [(_loaded(name), ItemError(problem) if problem else data) for name, data, problem in held]

    def close(self) -> None:
        self._database.close()

    def _query(self, query: str, name: str) -> list[Any]:
        return self._database.execute(query, (_stored(name),)).fetchall()


def _split(value: object) -> tuple[object, str | None]:
    return (None, printable(str(value))) if isinstance(value, ItemError) else (value, None)


def _stored(name: str) -> bytes:
    """Names are stored as bytes, because SQLite text must be UTF-8 and a member's name may not be."""
    return name.encode(errors="surrogatepass")


def _loaded(name: bytes) -> str:
    return name.decode(errors="surrogatepass")


class EmptyArchiveError(UsageError):
    """An archive without files. This is allowed among shards: img2dataset leaves one if every download fails."""


class Archive(Source):
    """An archive is read twice, so that members may come in any order: first names and texts, then images."""

    is_partition = True

    def __init__(self, path: str, selection: rows.Selection) -> None:
        self._container, self.location = rows.Container.on_disk(path), path
        self._selection = selection
        self._values: dict[str, list[Any]] = {}
        self._hints: set[str] = set()
        skipped: Counter[str] = Counter()
        unseen: set[str] = set()
        try:
            if not self._look_at_head(skipped):
                wanted = f" in the column {', '.join(selection.image_columns)}" if selection.image_columns else ""
                contents = f"found {tally(skipped)}" if skipped else "it is empty"
                raise (UsageError if skipped else EmptyArchiveError)(f"No images{wanted} in {path}: {contents}.")
        except DAMAGE:  # the archive gets an error row, so that one bad shard does not stop the others
            unseen = set(selection.fields) - set(rows.BUILT_IN_FIELDS)  # these may lie past the damage
        self.column_names = tuple(self._values)
        names = rows.found_fields(selection, self.column_names)
        self.types = dict.fromkeys(unseen, pa.null())
        self.types |= {field: type_of_values(self._values[name]) for field, name in names.items()}
        self._values.clear()

    @abstractmethod
    def _all_members(self, file: IO[bytes]) -> Generator[Member]: ...

    def _label(self, name: str) -> str:
        """The part of an item's path after the #, for a sample with one image."""
        return name

    def items(self, walker: Walker) -> Iterator[Item]:
        path = self._container.shown
        try:
            file = remote.spooled(path) if is_remote(path) else fs.open_file(path)
        except OSError as error:
            yield self._container.bad_row("", f"cannot read the file: {describe(error)}")
            return
        with file, closing(SampleIndex()) as index:
            is_whole = False
            with suppress(*DAMAGE):  # the second pass reports the damage
                self._fill(index, file, walker.skipped)
                is_whole = True
            walker.skipped.update(index.texts_without_images())
            try:
                for number, member in enumerate(self._members(file, Counter())):
                    if self._is_image(member.name) and index.is_last_of_its_name(member.name, number):
                        yield from self._items_at(member, index, is_whole)
            except DAMAGE as error:
                yield self._container.bad_row("", f"the archive is damaged or cut short: {describe(error)}")

    def _look_at_head(self, skipped: Counter[str]) -> bool:
        """Read until there is an image, and a value for each wanted column. Returns whether there is an image."""
        images, fields = 0, self._selection.fields
        with fs.open_file(self._container.shown) as file, closing(self._members(file, skipped)) as members:
            for member in members:
                if self._is_image(member.name):
                    images += 1
                    self._values.setdefault("__key__", [""])
                else:
                    skipped[printable(extension_of(member.name)) or "no extension"] += 1
                    self._note_columns(member)
                # A built-in field such as {name} need not be a column, so only the first samples are searched for it.
                missing = set(fields) - set(rows.found_fields(self._selection, self._values))
                if images and (not fields or (images > rows.SAMPLE_ROWS and missing <= set(rows.BUILT_IN_FIELDS))):
                    break
        return images > 0

    def _note_columns(self, member: Member) -> None:
        if self._selection.fields and extension_of(member.name) not in self._selection.kind.extensions:
            text, column_names = self._text_of(member), [extension_of(member.name)[1:], column_of(member.name)]
            self._hints |= rows.found_fields(self._selection, column_names).keys() & self._selection.hints
            for name, value in _columns(
                [(extension_of(member.name)[1:], text), (column_of(member.name), text)]
            ).items():
                is_wanted = bool(rows.found_fields(self._selection, [name]))
                if is_wanted or len(self._values) < rows.SAMPLE_ROWS:
                    values = self._values.setdefault(name, [])
                    values += [value] if is_wanted and len(values) < rows.SAMPLE_ROWS else []

    def _fill(self, index: SampleIndex, file: IO[bytes], skipped: Counter[str]) -> None:
        for number, member in enumerate(self._members(file, skipped)):
            is_image = self._is_image(member.name)
            if index.add(member.name, number, is_image, None if is_image else self._text_of(member)):
                skipped["replaced by a later member"] += 1

    def _text_of(self, member: Member) -> str | ItemError | None:
        """The member's text, or None if it cannot supply a wanted column."""
        extension, fields = extension_of(member.name), self._selection.fields
        is_named = bool(rows.found_fields(self._selection, [column_of(member.name), extension[1:]]))
        if not (is_named or (fields and extension == ".json")) or extension in self._selection.kind.extensions:
            return None
        data = _read(member, MAX_TEXT_BYTES)
        return ItemError(f"{member.name}: {data}") if isinstance(data, ItemError) else decode_text(data).strip()

    def _items_at(self, member: Member, index: SampleIndex, is_whole: bool) -> Iterator[Item]:
        """The item for an image. With `--image-column`, a sample is one item, yielded after its last image."""
        group = [(member.name, _read(member, MAX_MEMBER_BYTES))]
        count = index.images_in_sample(member.name)
        if self._selection.image_columns and count > 1:
            group, count = index.hold(*group[0], count), 1
        if not group:
            return
        name, columns = group[0][0], _columns(index.texts_of(group[0][0])) | {"__key__": stem_of(group[0][0])}
        present = {field: columns[column] for field, column in rows.found_fields(self._selection, columns).items()}
        fields = dict.fromkeys(self.types) | present
        lacks_a_field = bool(set(self.types) - set(present))
        if not is_whole and (lacks_a_field or any(isinstance(value, ItemError) for value in present.values())):
            return  # the sample's text may have been cut off; the archive's error row covers this sample
        needed = [*(data for _, data in group), *(columns if lacks_a_field else present).values()]
        needed += [
            ItemError(f"the hint file {stem_of(name)}.{hint} is missing") for hint in sorted(self._hints - set(present))
        ]
        if problem := next((value for value in needed if isinstance(value, ItemError)), None):
            item = self._container.bad_row(name, str(problem))
            fields = {field: None if isinstance(value, ItemError) else value for field, value in fields.items()}
        else:
            item = self._container.row(name, [data for _, data in group], name)
        label = self._label(name) if count == 1 else name
        yield replace(rows.with_fields(item, fields), path=printable(f"{self._container.shown}#{label}"))

    def _members(self, file: IO[bytes], skipped: Counter[str]) -> Generator[Member]:
        with closing(self._all_members(file)) as members:
            for member in members:
                if any(is_hidden(part) and part not in (".", "..") for part in member.name.split("/")):
                    skipped["hidden"] += 1
                else:
                    yield member

    def _is_image(self, name: str) -> bool:
        if self._selection.image_columns:
            return rows.find_column(column_of(name), self._selection.image_columns) is not None
        return extension_of(name) in self._selection.kind.extensions


class Zip(Archive):
    def _all_members(self, file: IO[bytes]) -> Generator[Member]:
        return zip_members(file)

    def count(self, walker: Walker) -> int | None:
        with suppress(*DAMAGE), fs.open_file(self._container.shown) as file:
            return len({member.name for member in self._members(file, Counter()) if self._is_image(member.name)})
        return None


class Tar(Archive):
    def _all_members(self, file: IO[bytes]) -> Generator[Member]:
        return tar_members(file)

    def _label(self, name: str) -> str:
        return name if "." in column_of(name) else stem_of(name)


def _read(member: Member, limit: int) -> bytes | ItemError:
    if member.size > limit:
        return ItemError(f"the member has {member.size:,} bytes, over the limit of {limit:,}; extract it first")
    try:
        return member.read()
    except DAMAGE as error:
        return ItemError(f"cannot read it from the archive: {describe(error)}")


def _columns(texts: list[tuple[str, str | ItemError | None]]) -> dict[str, Any]:
    """A JSON member's keys are columns too. A member named for a column takes precedence."""
    columns: dict[str, Any] = {}
    for name, text in texts:
        columns[name] = text
        if isinstance(text, str) and name.lower().rpartition(".")[2] == "json":
            with suppress(ValueError, TypeError, RecursionError):
                columns = {**json.loads(text), **columns}
    return columns

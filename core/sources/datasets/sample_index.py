"""An archive's members by sample. It lives in a temporary SQLite file, so that memory stays flat at any size."""

import posixpath
from collections import Counter
from typing import Any

from mmtool.core.errors import ItemError
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import printable
from mmtool.core.table.index import scratch_database

MAX_SAMPLE_MEMBERS = 64
"""More members than this with one stem are ordinary files with dots in their names, not a WebDataset sample."""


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

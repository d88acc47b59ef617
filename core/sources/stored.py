"""Finding the images of a table's rows again, without the command that made it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from mmtool.core.errors import ItemError, MmtoolError, describe
from mmtool.core.media.pieces import Piece, PieceColumns
from mmtool.core.sources.datasets.opening import open_dataset
from mmtool.core.sources.datasets.rows import Selection
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import MEMORY_STAMP, UNREADABLE_STAMP, Item, content_hash, file_item
from mmtool.core.sources.memory import InMemory
from mmtool.core.sources.naming import HUB_PREFIX
from mmtool.core.storage import fs
from mmtool.core.storage.names import printable
from mmtool.core.storage.urls import admit, is_url, is_web
from mmtool.core.table.identity import Stamp
from mmtool.core.table.places import container_of
from mmtool.core.table.snapshot import Snapshot, own_or_free_column
from mmtool.core.table.spec import Row


@dataclass(frozen=True)
class StoredItem:
    place: str
    """The item's path, as seen from the working folder."""
    rows: list[Row]
    piece: Piece | None = None
    spared: frozenset[str] = frozenset()
    """The prompts of the stored rows that are not selected for the redo."""
    link: Item | None = None
    """For a URL, the matching item from a list that the user named. It has the secrets that the table omits."""

    @property
    def stamp(self) -> Stamp:
        return Stamp.parse(self.rows[0]["item_stamp"])

    @property
    def container(self) -> str | None:
        is_link = self.stamp.content.startswith("url-")
        return None if is_link or self.was_refused else container_of(self.place)

    @property
    def was_refused(self) -> bool:
        """Whether the item is a URL from a dataset's row that the original run was not allowed to open."""
        return is_url(self.place) and self.stamp.content == UNREADABLE_STAMP

    def check_content(self, item: Item) -> None:
        """Raise unless the item is the image that the rows are about."""
        if any(row["error"] is None for row in self.rows):
            is_untouched = item.stamp == self.stamp.content and not item.stamp.startswith("url-")
            if not is_untouched and content_hash(item) != self.rows[0]["sha256"]:
                raise ItemError("the image has changed since its row was made; run the table's first command again")


def piece_columns(table: Snapshot) -> PieceColumns:
    """A table from before pages lacks their column. It is then given a name that is free."""
    return PieceColumns(bool(table.footer.get("clip_seconds")), own_or_free_column(table, "page"))


def located(stored: Iterable[StoredItem], selection: Selection) -> Iterator[tuple[StoredItem, Item]]:
    """Pair each stored item with its current item. Pass a container's items together, so that it is read once."""
    for container, group in groupby(stored, lambda record: record.container):
        pairs = _members(container, group, selection) if container else _files(group, selection)  # noqa: B031
        yield from ((record, replace(item, path=record.rows[0]["path"], piece=record.piece)) for record, item in pairs)


def _files(stored: Iterable[StoredItem], selection: Selection) -> Iterator[tuple[StoredItem, Item]]:
    return ((record, _file(record, selection)) for record in stored)


def _file(stored: StoredItem, selection: Selection) -> Item:
    path = stored.place
    if stored.stamp.content == MEMORY_STAMP:
        return _missing("it was handed over in memory, so the table does not say where it is")
    if is_web(path) or stored.was_refused:  # a table's URLs are untrusted, like a manifest's
        return stored.link or selection.links.item(path)
    if "|" in path and not is_url(path) and not fs.exists(path):
        return next(InMemory(path.split("|"), 0).items(Walker(selection.kind, Counter())))
    return file_item(admit(path) if is_url(path) else path)


def _members(container: str, stored: Iterable[StoredItem], selection: Selection) -> Iterator[tuple[StoredItem, Item]]:
    wanted, prefix_length, problem = (
        defaultdict(list),
        len(printable(container)) + 1,
        f"{printable(container)} no longer has it",
    )
    for record in stored:
        wanted[printable(record.place)[prefix_length:]].append(record)
    try:
        for part in _selections(container, wanted, selection):
            for source in open_dataset(container, part):
                for item in source.items(Walker(selection.kind, Counter())):
                    yield from ((record, item) for record in wanted.pop(item.path[prefix_length:], ()))
                    if not wanted:
                        return
    except (MmtoolError, OSError) as error:
        problem = printable(describe(error))
    yield from ((record, _missing(problem)) for unmatched in wanted.values() for record in unmatched)


def _selections(container: str, names: Iterable[str], selection: Selection) -> list[Selection]:
    """A Hugging Face dataset's row is named `subset/split/number`."""
    if is_url(container) and not container.startswith(HUB_PREFIX):
        if is_web(container) and (problem := selection.links.item(container).problem):
            raise MmtoolError(problem)
        admit(container, public_only=is_web(container) and not selection.links.allow_private)
    elif is_url(container) or fs.is_folder(container):
        parts = dict.fromkeys(name.rpartition("/")[0].rpartition("/") for name in names)
        return [replace(selection, split=split, subset=subset or None) for subset, _, split in parts]
    return [selection]


def _missing(problem: str) -> Item:
    return Item("", "", problem=problem)

"""Opening a job's sources, and what happens to their items before the model: filters, pieces, hints and EXIF tags."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
from PIL import Image

from mmtool.core.errors import ItemError, require
from mmtool.core.flags.common import InputFlags
from mmtool.core.flags.declaration import several
from mmtool.core.media import exif
from mmtool.core.media.pieces import Clip, Page
from mmtool.core.registry.decoding import decode, open_part
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.run.task import Job
from mmtool.core.sources import filters
from mmtool.core.sources.datasets.features import StoredFeatures
from mmtool.core.sources.datasets.hugging_face import HuggingFaceImages
from mmtool.core.sources.datasets.opening import Unopened, open_dataset, with_columns
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS, Selection
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import MEMORY_STAMP, UNREADABLE_STAMP, Item, Links
from mmtool.core.sources.listing import Listing, Piped
from mmtool.core.sources.prompts import hint_files, read_hints, with_hint_stamps
from mmtool.core.sources.source import Files, Source
from mmtool.core.storage import fs
from mmtool.core.storage.content import File
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import IMAGES, VIDEOS, FileKind, extension_of
from mmtool.core.storage.names import printable
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import Footer, Row
from mmtool.core.tasks.splitting import Splitter

_CLIP_COLUMNS = {"start": pa.float64(), "end": pa.float64()}
_SHORTEST_CLIP = 0.1
_TEXT = "text"
"""The placeholder for a page's own text."""
_EXIF_ADDED = "added"
"""The `exif` in the footer of a table that was begun without it."""


@dataclass(frozen=True, kw_only=True)
class InputSettings(InputFlags):
    placeholders: tuple[str, ...] = ()
    """The names that the task's texts hold in braces. Each is a column, an EXIF tag or a hint file's ending."""
    adds_exif: bool = False
    """Whether the table was begun without `exif`. A mark in each item's stamp then shows that its tags were read."""
    reads_documents: bool = False
    """Whether the model is one for documents, so that a folder's PDFs are listed."""

    def __post_init__(self) -> None:
        self._page_ranges()
        require(self.fetch_urls or not self.allow_private_urls, "--allow-private-urls needs --fetch-urls.")
        require(self.min_size is None or self.min_size >= 1, "--min-size is the shorter side in pixels, from 1.")
        seconds = self.clip_seconds
        require(seconds is None or _SHORTEST_CLIP <= seconds < math.inf, f"--clip-seconds is from {_SHORTEST_CLIP} up.")

    @property
    def links(self) -> Links:
        return Links(self.fetch_urls, self.allow_private_urls)

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return (_CLIP_COLUMNS if self.clip_seconds else {}) | (exif.COLUMNS if self.exif else {})

    @property
    def hints(self) -> list[str]:
        """The endings of the files that the prompts read, for an item that has no column of that name."""
        taken, media = {*BUILT_IN_FIELDS, *self.columns}, registry.decodable_files().extensions
        return [name for name in self.placeholders if name not in taken and f".{name.lower()}" not in media]

    def selection(self, columns: Iterable[str] = (), hints: Iterable[str] = ()) -> Selection:
        """What to read of a dataset's rows: the images, and these columns."""
        kind = registry.decodable_files(self._is_requested)
        return Selection(self.image_column, several(columns), self.split, self.subset, kind, self.links, tuple(hints))

    def open(self, named: Sequence[AnyPath | Source], guard: OutputGuard, *, null: bool, lazily: bool) -> Listing:
        """`lazily` is for a sharded job, where each worker opens only its own partitions."""
        filled_in = [name for name in self.placeholders if name not in self.columns]
        selection = self.selection([*self.keep, *filled_in], self.hints)
        listing = Listing(
            named,
            selection.kind,
            null=null,
            opener=partial(_open_datasets, selection, guard, lazily),
            guard=guard,
            links=self.links,
            opened=partial(with_columns, selection=selection),
            regroup=self.listed,
        )
        listing.rereads = self.adds_exif
        require(
            any(isinstance(source, HuggingFaceImages) for source in listing.sources) or not (self.split or self.subset),
            "--split and --subset apply to Hugging Face datasets, and no source is one.",
        )
        names = (extension_of(source.location or "") for source in listing.sources)
        has_documents = not selection.kind.on_request or not selection.kind.on_request.isdisjoint(names)
        known = {*BUILT_IN_FIELDS, *[_TEXT] * (has_documents or any(isinstance(one, Piped) for one in listing.sources))}
        for name in filled_in:
            if name not in known and not any(name in source.types for source in listing.sources):
                self._check_hint(name, listing)
        return listing

    def _check_hint(self, name: str, listing: Listing) -> None:
        """A placeholder that is no column must be a hint. If no listed image has such a file, it is a typo."""
        sources = listing.sources
        with_files = [source for source in sources if source.holds_files or isinstance(source, StoredFeatures)]
        advice = " For EXIF tags, add --exif." if name in exif.COLUMNS else ""
        if name in self.hints and with_files:
            if not advice and any(map(_is_named_singly, sources)):
                return
            with listing.only(source for source in with_files if not isinstance(source, Piped)).items() as items:
                paths = (path for item in items for _, path in hint_files(item, [name]))
                if fs.is_file(first := next(paths, "")) or any(map(fs.is_file, paths)):
                    return
            advice += f" No image has a hint file either, such as {printable(first)}." * bool(first)
        check_columns([name], sources, "the prompt (write {{{}}} to keep the braces)", advice)

    def listed(self, items: Iterator[Item], skipped: Counter[str]) -> Iterator[Item]:
        """Filter and split the sources' items, and stamp them with their hint files."""
        twins = {
            extension: modality.twins
            for modality in registry.modalities()
            for extension in (modality.files.extensions if modality.files and modality.twins else ())
        }
        wholes = map(
            partial(self._stamped, self.hints), filters.without_twins(self.filtered(items, skipped), twins, skipped)
        )
        pieces = chain.from_iterable(map(Splitter(self.clip_seconds).items_of, wholes))
        return self.filtered(pieces, skipped) if self.pages else pieces

    def filtered(self, items: Iterator[Item], skipped: Counter[str]) -> Iterator[Item]:
        for item in items:
            is_bad_row = item.stamp == UNREADABLE_STAMP  # it has no name to go by
            if not is_bad_row and (reason := self._why_left_out(item)):
                skipped[reason] += 1
            else:
                yield item

    def _stamped(self, hints: Sequence[str], item: Item) -> Item:
        is_bad_row = item.stamp == UNREADABLE_STAMP
        item = with_hint_stamps(item, hints) if hints and not is_bad_row else item
        if self.adds_exif and item.stamp and not is_bad_row and item.stamp != MEMORY_STAMP:
            item = replace(item, stamp=item.stamp.partition("@")[0] + "+exif")
        return item

    def _is_requested(self, kind: FileKind) -> bool:
        endings = (extension.removeprefix(".") for extension in kind.extensions)
        return self.reads_documents or any(ending in glob.lower() for ending in endings for glob in self.include)

    def _page_ranges(self) -> list[range]:
        return [] if self.pages is None else filters.page_ranges(str(self.pages))

    def leaves_out(self, path: str) -> bool:
        return self._why_left_out(Item(path, "")) is not None

    def _why_left_out(self, item: Item) -> str | None:
        if self.pages and isinstance(item.piece, Page) and not any(item.piece.number in r for r in self._page_ranges()):
            return filters.OTHER_PAGES
        if self.exclude and filters.matches(item, self.exclude):
            return filters.EXCLUDED
        return filters.NOT_INCLUDED if self.include and not filters.matches(item, self.include) else None

    def is_too_small(self, item: Item) -> bool:
        if self.min_size is None:
            return False
        extension = extension_of(item.name)
        is_plain = extension in (IMAGES | VIDEOS).extensions or extension not in registry.decodable_files().extensions
        if is_plain and not isinstance(item.piece, Page):
            return filters.is_smaller(item, self.min_size)
        decoded = decode(item, DecodeOptions(useful_side=self.min_size))  # the header, if any, is of another image
        return min(decoded.width or math.inf, decoded.height or math.inf) < self.min_size

    def admit(self, job: Job) -> bool:
        """The first half of `Task.admit`."""
        if self.is_too_small(job.item):
            return False
        job.item = self.with_facts(job.item)
        return True

    def facts_of(self, item: Item, page_column: str) -> Row:
        page = item.piece.number if isinstance(item.piece, Page) else None
        return {name: item.facts.get(name) for name in self.columns} | {page_column: page}

    def settings(self) -> Footer:
        """For the table's footer."""
        settings = InputFlags.within(self, keep=tuple(sorted(self.keep))).footer()
        return settings | ({"exif": _EXIF_ADDED} if self.adds_exif else {})

    def with_facts(self, item: Item) -> Item:
        """Read the item's hints and EXIF tags. This is done only for an item that needs work."""
        if not (self.placeholders or self.exif or self.clip_seconds):
            return item
        facts: dict[str, Any] = dict.fromkeys(self.columns)
        if isinstance(item.piece, Clip):
            facts |= {"start": item.piece.start, "end": item.piece.end}
        if self.exif and item.parts:
            facts |= _exif_of(item)
        if _TEXT in self.placeholders and _TEXT not in item.fields and item.piece:
            with open_part(item, item.parts[0]) as (file, modality):
                facts |= {_TEXT: modality.text(file, DecodeOptions(piece=item.piece))} if modality.text else {}
        hints = read_hints(item, [name for name in self.hints if name not in facts])
        return replace(item, facts={**facts, **hints, **item.facts})


def with_stored_keep(keywords: Mapping[str, Any], footer: Footer | None) -> Mapping[str, Any]:
    """--keep adds to the columns that the table keeps already."""
    kept = (*((footer or {}).get("keep") or ()), *several(keywords.get("keep") or ()))
    return {**keywords, "keep": kept} if kept else keywords


def adds_exif(flags: InputFlags, footer: Footer | None) -> bool:
    return bool(footer and flags.exif and footer.get("exif") is not True)


def check_columns(wanted: Iterable[str], sources: Sequence[Source], asker: str, advice: str = "") -> None:
    """`asker` says who wants a column, with {} for its name."""
    names = list({name: None for source in sources for name in source.column_names})
    listed = f"Their columns are: {', '.join(names[:30])}." if names else "Plain files have no columns."
    for name in wanted:
        exists = any(name in source.types for source in sources)
        require(exists, f"No source has the column {name!r} for {asker.replace('{}', name)}. {listed}{advice}")


def _is_named_singly(source: Source) -> bool:
    return isinstance(source, Piped) or (isinstance(source, Files) and fs.is_file(source.path))


def _open_datasets(selection: Selection, guard: OutputGuard, lazily: bool, name: str) -> list[Source]:
    """Open the datasets, without mistaking features that this run saves into the folder for another shard."""
    sources: list[Source] = []
    for source in open_dataset(name, selection, lazily=lazily or is_url(name)):
        sources += source.open() if isinstance(source, Unopened) and guard.output_at(source.path) else [source]
    saved = [
        source for source in sources if isinstance(source, StoredFeatures) and guard.output_at(source.container.shown)
    ]
    return [source for source in sources if source not in saved] or sources


def _exif_of(item: Item) -> dict[str, Any]:
    if isinstance(part := item.parts[0], File | bytes):
        with suppress(ItemError), open_part(item, part) as (file, modality):  # the decoder reports read errors
            return exif.exif_values(file, modality.exif)
    return exif.exif_values(part) if isinstance(part, Image.Image) else {}

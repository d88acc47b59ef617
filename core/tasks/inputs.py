"""Opening a job's sources, and what happens to their items before the model: filters, clips, hints and EXIF tags."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from PIL import Image

from mmtool.core.errors import ItemError, require
from mmtool.core.flags.common import InputFlags
from mmtool.core.flags.declaration import several
from mmtool.core.media import exif
from mmtool.core.media.clips import Clip
from mmtool.core.registry.decoding import open_part
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.run.task import Job
from mmtool.core.sources import filters
from mmtool.core.sources.datasets.features import StoredFeatures
from mmtool.core.sources.datasets.hugging_face import HuggingFaceImages
from mmtool.core.sources.datasets.opening import Unopened, open_dataset, with_columns
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS, Selection
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import MEMORY_STAMP, UNREADABLE_STAMP, Item, Links, content_hash
from mmtool.core.sources.listing import Listing, Piped
from mmtool.core.sources.prompts import hint_files, read_hints, with_hint_stamps
from mmtool.core.sources.source import Files, Source
from mmtool.core.storage import fs
from mmtool.core.storage.content import File, open_content
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.kinds import IMAGES, extension_of
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import Footer, Row

_CLIP_COLUMNS = {"start": pa.float64(), "end": pa.float64()}
_SHORTEST_CLIP = 0.1
_EXIF_ADDED = "added"
"""The `exif` in the footer of a table that was begun without it."""


@dataclass(frozen=True, kw_only=True)
class InputSettings(InputFlags):
    placeholders: tuple[str, ...] = ()
    """The names that the task's texts hold in braces. Each is a column, an EXIF tag or a hint file's ending."""
    adds_exif: bool = False
    """Whether the table was begun without `exif`. A mark in each item's stamp then shows that its tags were read."""

    def __post_init__(self) -> None:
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
        kind = registry.decodable_files()
        return Selection(self.image_column, several(columns), self.split, self.subset, kind, self.links, tuple(hints))

    def open(self, named: Sequence[AnyPath | Source], guard: OutputGuard, *, null: bool, lazily: bool) -> Listing:
        """`lazily` is for a sharded job, where each worker opens only its own partitions."""
        filled_in = [name for name in self.placeholders if name not in self.columns]
        selection = self.selection([*self.keep, *filled_in], self.hints)
        changes_listing = self.include or self.exclude or self.hints or self.clip_seconds or self.adds_exif
        listing = Listing(
            named,
            selection.kind,
            null=null,
            opener=partial(_open_datasets, selection, guard, lazily),
            guard=guard,
            links=self.links,
            opened=partial(with_columns, selection=selection),
            regroup=self.listed if changes_listing else None,
        )
        listing.rereads = self.adds_exif
        require(
            any(isinstance(source, HuggingFaceImages) for source in listing.sources) or not (self.split or self.subset),
            "--split and --subset apply to Hugging Face datasets, and no source is one.",
        )
        for name in filled_in:
            if name not in BUILT_IN_FIELDS and not any(name in source.types for source in listing.sources):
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
        hints = self.hints
        for item in items:
            is_bad_row = item.stamp == UNREADABLE_STAMP  # it has no name to go by
            if not is_bad_row and (reason := self._why_left_out(item)):
                skipped[reason] += 1
            else:
                item = with_hint_stamps(item, hints) if hints else item
                if self.adds_exif and item.stamp and not is_bad_row and item.stamp != MEMORY_STAMP:
                    item = replace(item, stamp=item.stamp.partition("@")[0] + "+exif")
                yield from self._split(item) if self.clip_seconds else [item]

    def leaves_out(self, path: str) -> bool:
        return self._why_left_out(Item(path, "")) is not None

    def _why_left_out(self, item: Item) -> str | None:
        if self.exclude and filters.matches(item, self.exclude):
            return filters.EXCLUDED
        return filters.NOT_INCLUDED if self.include and not filters.matches(item, self.include) else None

    def is_too_small(self, item: Item) -> bool:
        return self.min_size is not None and filters.is_smaller(item, self.min_size)

    def admit(self, job: Job) -> bool:
        """The first half of `Task.admit`."""
        if self.is_too_small(job.item):
            return False
        job.item = self.with_facts(job.item)
        return True

    def facts_of(self, item: Item) -> Row:
        return {name: item.facts.get(name) for name in self.columns}

    def settings(self) -> Footer:
        """For the table's footer."""
        settings = InputFlags.within(self, keep=tuple(sorted(self.keep))).footer()
        return settings | ({"exif": _EXIF_ADDED} if self.adds_exif else {})

    def with_facts(self, item: Item) -> Item:
        """Read the item's hints and EXIF tags. This is done only for an item that needs work."""
        if not (self.placeholders or self.exif or self.clip_seconds):
            return item
        facts: dict[str, Any] = dict.fromkeys(self.columns)
        if item.clip:
            facts |= {"start": item.clip.start, "end": item.clip.end}
        if self.exif and item.parts:
            facts |= _exif_of(item.parts[0])
        return replace(item, facts={**facts, **read_hints(item, self.hints), **item.facts})

    def _split(self, whole: Item) -> Iterator[Item]:
        """An item for each piece, if its modality splits files.

        The first keeps the file's key, so that it replaces the error row of a file that was mended.
        """
        is_one_file = len(whole.parts) == 1 and isinstance(whole.parts[0], File | bytes) and not whole.problem
        clips: Iterable[Clip] = ()
        if is_one_file and extension_of(whole.name) not in IMAGES.extensions:
            try:
                with open_part(whole, whole.parts[0]) as (file, modality):
                    if modality.split:
                        clips = [Clip(0, 0, is_last=True)]  # for the error row, should it fail
                        clips = modality.split(file, DecodeOptions(clip_seconds=self.clip_seconds))
            except ItemError as error:
                whole = replace(whole, problem=str(error)) if clips else whole
        if not clips:
            yield whole
            return
        whole = replace(whole, stamp=whole.stamp.partition("@")[0])  # a partition's tag counts files, not clips
        if isinstance(whole.parts[0], bytes):
            whole = replace(whole, content=content_hash(whole))
        for number, clip in enumerate(clips):
            key = digest(whole.key, f"clip {number}") if number else whole.key
            yield replace(whole, key=key, variant=digest(whole.variant, str(number))[:16], clip=clip)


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


def _exif_of(part: object) -> dict[str, Any]:
    if isinstance(part, File | bytes):
        with suppress(OSError), open_content(part) as file:  # the decoder reports read errors
            return exif.exif_values(file)
    return exif.exif_values(part) if isinstance(part, Image.Image) else {}

"""What happens to items between the sources and the model: filters, clips, hint files and EXIF tags."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from PIL import Image

from mmtool.core.errors import ItemError, require
from mmtool.core.media import exif
from mmtool.core.media.clips import Clip, clips_of, duration_of
from mmtool.core.registry.decoding import open_part
from mmtool.core.registry.modalities import VIDEO
from mmtool.core.registry.registry import registry
from mmtool.core.sources import filters
from mmtool.core.sources.datasets.rows import BUILT_IN_FIELDS
from mmtool.core.sources.hints import read_hints, with_hint_stamps
from mmtool.core.sources.items import UNREADABLE_STAMP, Item, content_hash
from mmtool.core.storage.content import File, open_content
from mmtool.core.storage.kinds import IMAGES, extension_of
from mmtool.core.storage.names import digest

_CLIP_COLUMNS = {"start": pa.float64(), "end": pa.float64()}
_SHORTEST_CLIP = 0.1


@dataclass(frozen=True)
class Intake:
    placeholders: tuple[str, ...] = ()
    """Those of the prompts."""
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    min_size: int | None = None
    exif: bool = False
    clip_seconds: float | None = None

    def __post_init__(self) -> None:
        require(self.min_size is None or self.min_size >= 1, "--min-size is the shorter side in pixels, from 1.")
        seconds = self.clip_seconds
        require(seconds is None or _SHORTEST_CLIP <= seconds < math.inf, f"--clip-seconds is from {_SHORTEST_CLIP} up.")

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return (_CLIP_COLUMNS if self.clip_seconds else {}) | (exif.COLUMNS if self.exif else {})

    @property
    def hints(self) -> list[str]:
        """The endings of the files that the prompts read, for an item that has no column of that name."""
        taken, media = {*BUILT_IN_FIELDS, *self.columns}, registry.decodable_files().extensions
        return [name for name in self.placeholders if name not in taken and f".{name.lower()}" not in media]

    @property
    def changes_listing(self) -> bool:
        return bool(self.include or self.exclude or self.hints or self.clip_seconds)

    def settings(self) -> dict[str, Any]:
        """Filters change no result, so a later run may use others."""
        return {"exif": self.exif, "clip_seconds": self.clip_seconds}

    def listed(self, items: Iterator[Item], skipped: Counter[str]) -> Iterator[Item]:
        """The part that decides which items there are, and whether they have changed."""
        hints = self.hints
        for item in items:
            is_bad_row = item.stamp == UNREADABLE_STAMP  # it has no name to go by
            if not is_bad_row and (reason := self._why_left_out(item)):
                skipped[reason] += 1
            else:
                item = with_hint_stamps(item, hints) if hints else item
                yield from self._clips(item) if self.clip_seconds and _is_video(item) else [item]

    def leaves_out(self, path: str) -> bool:
        return self._why_left_out(Item(path, "")) is not None

    def _why_left_out(self, item: Item) -> str | None:
        if self.exclude and filters.matches(item, self.exclude):
            return "excluded"
        return "not included" if self.include and not filters.matches(item, self.include) else None

    def is_too_small(self, item: Item) -> bool:
        return self.min_size is not None and filters.is_smaller(item, self.min_size)

    def with_facts(self, item: Item) -> Item:
        """The part that reads files, which is done only for items that need work."""
        if not (self.placeholders or self.exif or self.clip_seconds):
            return item
        facts: dict[str, Any] = dict.fromkeys(self.columns)
        if item.clip:
            facts |= {"start": item.clip.start, "end": item.clip.end}
        if self.exif and item.parts and not item.clip:
            facts |= _exif_of(item.parts[0])
        return replace(item, facts={**facts, **read_hints(item, self.hints), **item.facts})

    def _clips(self, video: Item) -> Iterator[Item]:
        """The first keeps the video's key, so that it replaces the error row of a video that was mended."""
        assert self.clip_seconds
        video = replace(video, stamp=video.stamp.partition("@")[0])  # a partition's tag counts videos, not clips
        try:
            with open_part(video, video.parts[0]) as (file, _):
                clips = clips_of(duration_of(file), self.clip_seconds)
        except ItemError as error:
            video, clips = replace(video, problem=str(error)), iter([Clip(0, 0, is_last=True)])
        if isinstance(video.parts[0], bytes):
            video = replace(video, content=content_hash(video))
        for number, clip in enumerate(clips):
            key = digest(video.key, f"clip {number}") if number else video.key
            yield replace(video, key=key, variant=digest(video.variant, str(number))[:16], clip=clip)


def _is_video(item: Item) -> bool:
    if len(item.parts) == 1 and isinstance(item.parts[0], File | bytes) and not item.problem:
        with suppress(ItemError):
            if extension_of(item.name) not in IMAGES.extensions:
                with open_part(item, item.parts[0]) as (_, modality):
                    return modality.name == VIDEO.name
    return False


def _exif_of(part: object) -> dict[str, Any]:
    if isinstance(part, File | bytes):
        with suppress(OSError), open_content(part) as file:  # the decoder reports that
            return exif.exif_values(file)
    return exif.exif_values(part) if isinstance(part, Image.Image) else {}

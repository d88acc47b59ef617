"""Surveying a captioning job's items from their file headers alone."""

import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from PIL import Image

from mmtool.core.errors import ItemError, MmtoolError
from mmtool.core.media.images import header_size
from mmtool.core.registry.decoding import open_part
from mmtool.core.sources.items import Item
from mmtool.core.storage.content import File, downloaded
from mmtool.core.storage.urls import Access

SAMPLED = 6


@dataclass(frozen=True)
class Survey:
    count: int
    extremes: list[Item]
    """Candidates for the item that takes the most positions. Which of them does depends on how the model tiles."""
    sample: list[Item]


def survey(items: Iterator[Item], frames: int) -> Survey:
    leaders: dict[int, tuple[tuple[float, ...], Item]] = {}
    sample: list[Item] = []
    count, chance = 0, random.Random(0)
    for item in items:
        if item.problem:
            continue
        with suppress(ItemError, OSError):
            sizes = [size for part in item.parts for size in _sizes(item, part, frames)]
            pixels, squareness = sum(w * h for w, h in sizes), sum(min(size) / max(size) for size in sizes)
            for number, measure in enumerate([pixels, squareness, -squareness]):
                if number not in leaders or (len(sizes), measure) > leaders[number][0]:
                    leaders[number] = ((len(sizes), measure), item)
            count += 1
            if len(sample) < SAMPLED:
                sample.append(item)
            elif (place := chance.randrange(count)) < SAMPLED:
                sample[place] = item
    sample = list(_fetched(sample))
    if not sample:
        raise MmtoolError("No item of the sources can be read.")
    return Survey(
        count, list(_fetched({item.key: item for _, item in leaders.values()}.values())) or sample[:1], sample
    )


def _fetched(items: Iterable[Item]) -> Iterator[Item]:
    """Download these items' URLs. No other URLs are fetched, so the survey may miss the largest image."""
    for item in items:
        with suppress(MmtoolError, OSError):
            yield replace(
                item, parts=tuple(downloaded(part) if isinstance(part, Access) else part for part in item.parts)
            )


def _sizes(item: Item, part: object, frames: int) -> list[tuple[int, int]]:
    if not isinstance(part, File | bytes):
        return [(1, 1)]
    with open_part(item, part) as (file, modality):
        return [header_size(file)] if modality.input_type is Image.Image else [(1, 1)] * frames

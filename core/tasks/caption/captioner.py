"""`mmtool.core.Captioner`: a model that is loaded once, for call after call."""

import logging
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, overload

import numpy as np
import pyarrow as pa
from PIL import Image

from mmtool.core.compute.threads import use_one_core_after_forks
from mmtool.core.errors import require
from mmtool.core.flags.caption import CaptionerFlags
from mmtool.core.flags.common import DEFAULT_CAPTION_MODEL
from mmtool.core.registry.registry import registry
from mmtool.core.run.local import run_here
from mmtool.core.run.options import RunOptions
from mmtool.core.run.task import kept_loaded
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.guard import OutputGuard
from mmtool.core.sources.items import Item
from mmtool.core.sources.listing import Listing
from mmtool.core.sources.memory import InMemory, named_sources
from mmtool.core.sources.source import Listed, Source
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import RESUME_COLUMNS, Row
from mmtool.core.tasks.caption import curation
from mmtool.core.tasks.caption.settings import CaptionSettings, caption_flags
from mmtool.core.tasks.caption.task import CaptionTask, check_features

log = logging.getLogger(__name__)

_LARGEST_GROUP = 128
_OF_TABLES_ALONE = (*RESUME_COLUMNS, *curation.COLUMNS)
_NOT_FOR_BATCHES = ("path", "prompt", "width", "height", "sha256", "made_with", "page", *_OF_TABLES_ALONE)

_LIKELY = ("image", "images", "bytes", "video", "img", "jpg", "png", "webp")
"""Usual names of columns that hold the image itself. These are preferred to a column of paths."""


class Captioner:
    """The keywords are those of `caption` that do not concern a table. They are checked at once.

    The weights are loaded on first use. It is pickled without them, so a process that gets it loads its own.
    """

    _has_warned = False

    def __init__(self, model: AnyPath = DEFAULT_CAPTION_MODEL, *, column_prefix: str = "", **keywords: Any) -> None:
        """`column_prefix` goes before the name of each column that a row or a batch gains."""
        for name in keywords:
            is_known = name in CaptionerFlags.declared() and name != "keep"
            require(is_known, f"A Captioner does not take the keyword {name}.")
        self._column_prefix, self._keywords = column_prefix, {"model": model, **keywords}
        self._prepare()

    def __getstate__(self) -> dict[str, Any]:
        """`datasets` caches by a hash of this, so it names the model's revision too."""
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_settings", "_task", "_lock", "_has_warned")
        }
        return kept | {"_made_with": dict(self._task.tables[0].settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare(vars(self).pop("_made_with"))

    @overload
    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, data: object) -> Iterator[Row]: ...

    def __call__(self, data: object) -> dict[str, Any] | Iterator[Row]:
        """For a row or a batch of `datasets` or Ray Data, its new columns. For anything else, as `caption`."""
        if not isinstance(data, Mapping):
            return self.caption(data)
        inputs = self._settings.inputs
        changes_rows = inputs.include or inputs.exclude or inputs.min_size or inputs.clip_seconds or inputs.pages
        require(
            not changes_rows, "Filters and clip_seconds change the number of rows, so they do not apply to a batch."
        )
        batch = Batch(data, self._settings)
        schema = self._task.tables[0].schema
        types = {column.name: column.type for column in schema if column.name not in _NOT_FOR_BATCHES}
        if not self._has_warned and (taken := batch.clashes(self._column_prefix + name for name in types)):
            self._has_warned = True
            log.warning("The data's own %s will be replaced. To keep it, give a column_prefix.", ", ".join(taken))
        return batch.with_results(self._rows(batch.items()), types, self._column_prefix)

    def caption(self, sources: object) -> Iterator[Row]:
        """The rows for any sources that `caption` takes, in their order. A bad item gets an error row.

        Sources are read as rows are asked for, in groups that begin with one item and double.
        """
        items, size = (item for source in named_sources(sources) for item in self._items(source)), 1
        while group := list(islice(items, size)):
            for item_rows in self._rows(group):
                yield from ({name: row[name] for name in row if name not in _OF_TABLES_ALONE} for row in item_rows)
            size = min(2 * size, max(_LARGEST_GROUP, self._settings.hardware.batch_size or 0))

    def _prepare(self, made_with: Mapping[str, Any] | None = None) -> None:
        self._settings = settings = CaptionSettings.of(caption_flags(self._keywords))
        self._task = CaptionTask(settings, None, settings.hardware, made_with, None)
        self._task.load = kept_loaded(self._task.load)
        self._lock = threading.Lock()

    def _items(self, source: AnyPath | Source) -> Iterator[Item]:
        if isinstance(source, Source):
            items = source.items(Walker(registry.decodable_files(), Counter()))
            yield from self._settings.inputs.listed(items, Counter())
        else:
            listing = self._settings.open([source], OutputGuard())
            check_features(listing.sources, self._task.backend.checkpoint)
            with listing.items() as items:
                yield from items

    def _rows(self, items: list[Item]) -> list[list[Row]]:
        """One pass of the run loop. Each item is known by its place, so that one named twice gets rows twice."""
        numbered = [replace(item, key=digest(str(number)), variant="") for number, item in enumerate(items)]
        rows_by_key: dict[str, list[Row]] = defaultdict(list)
        options = RunOptions([None], on_row=lambda row: rows_by_key[row["item_id"]].append(row))
        listing = Listing([Listed(numbered)], registry.decodable_files())
        use_one_core_after_forks()  # `datasets.map` forks for num_proc
        with self._lock:
            run_here(lambda *_: self._task, self._settings.hardware, listing, options)
        return [rows_by_key[item.key] for item in numbered]


class Batch:
    def __init__(self, data: Mapping[str, Any], settings: CaptionSettings) -> None:
        self._data, self._settings = data, settings
        self._images = _image_columns(list(data), settings)
        self._is_lazy = type(data).__module__.startswith("datasets.")
        """A lazy `datasets` mapping decodes a column when it is read, and `datasets` merges in the new columns."""
        self._is_row = type(data).__name__ == "LazyRow" if self._is_lazy else not _has_equal_columns(data)

    def items(self) -> list[Item]:
        wanted = rows.Selection(fields=self._settings.inputs.placeholders)
        fields = {field: self._column(name) for field, name in rows.found_fields(wanted, self._data).items()}
        items = []
        for number, cells in enumerate(zip(*map(self._column, self._images), strict=True)):
            item_fields = {field: _plain(values[number]) for field, values in fields.items()}
            items.append(replace(self._item(number, cells), fields=item_fields))
        return items

    def with_results(self, results: list[list[Row]], types: Mapping[str, pa.DataType], prefix: str) -> dict[str, Any]:
        """The batch with the result columns added. With several prompts, each value is a list in prompt order."""
        is_listed, added = len(self._settings.generation.prompt) > 1, {}
        for name, kind in types.items():
            values = [[row[name] for row in item_rows] if is_listed else item_rows[0][name] for item_rows in results]
            if self._is_lazy:  # `datasets` infers types from the first rows, where `error` may be all null
                values = list(pa.array(values, pa.list_(kind) if is_listed else kind))
            added[prefix + name] = values[0] if self._is_row else values
        return added if self._is_lazy else {**self._data, **added}

    def clashes(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._data]

    def _column(self, name: str) -> Any:
        return [self._data[name]] if self._is_row else self._data[name]

    def _item(self, number: int, cells: tuple[Any, ...]) -> Item:
        parts = [_part(value) for cell in cells for value in (cell if _is_several(cell) else [cell])]
        if len(parts) == 1 and is_url(parts[0]):
            return self._settings.inputs.links.item(parts[0])
        if any(part is None or is_url(part) for part in parts):
            return Item(f"<input {number}>", "", problem="the row has no image, or has URLs among several")
        if odd := next((str(part.dtype) for part in parts if isinstance(part, np.ndarray)), None):
            return Item(f"<input {number}>", "", problem=f"a colour image must be uint8 (H, W, 3), and this is {odd}")
        return next(InMemory(parts, number).items(Walker(registry.decodable_files(), Counter())))


def _image_columns(names: list[str], settings: CaptionSettings) -> list[str]:
    listed = f"Its columns are: {', '.join(names[:30])}."
    if asked := settings.inputs.image_column:
        require(set(asked) <= set(names), f"The data has no column {', '.join(asked)}. {listed}")
        return list(asked)
    likely = [*_LIKELY, *(["url", "image_url"] if settings.inputs.links.fetch else [])]
    candidates = [*filter(None, (rows.find_column(name, names) for name in likely)), *filter(rows.is_usual_name, names)]
    require(candidates, f"No image column in the data. {listed} Name it with image_column.")
    return candidates[:1]


def _has_equal_columns(data: Mapping[str, Any]) -> bool:
    return all(map(_is_several, data.values())) and len({len(values) for values in data.values()}) == 1


def _is_several(value: Any) -> bool:
    """Whether the value is a collection, as opposed to one image, which is a 2-D or 3-D array of numbers."""
    dimensions = getattr(value, "ndim", 0)
    return (
        isinstance(value, list | tuple)
        or dimensions == 1
        or dimensions > 3
        or (dimensions > 1 and not _is_pixels(value))
    )


def _is_pixels(value: Any) -> bool:
    """Whether an array is one image. NumPy images are channels-last, so a 3-D array may be a batch of grey images."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "uf" and (value.ndim == 2 or value.shape[2] <= 4)
    return True


def _part(value: Any) -> Any:
    if isinstance(value, Mapping):  # an image that `datasets` has not decoded
        return value.get("bytes") or value.get("path")
    if isinstance(value, np.ndarray):
        with suppress(TypeError, IndexError):
            return Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    return os.fspath(value) if isinstance(value, os.PathLike) else _plain(value)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value

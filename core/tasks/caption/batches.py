"""Adapting the rows and batches that `datasets.map` and Ray Data pass to a `Captioner`, and the results they expect."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from mmtool.core.errors import require
from mmtool.core.registry.registry import registry
from mmtool.core.sources.datasets import rows
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.memory import InMemory
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.settings import CaptionSettings

_LIKELY = ("image", "images", "bytes", "video", "img", "jpg", "png", "webp")
"""Usual names of columns that hold the image itself. These are preferred to a column of paths."""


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

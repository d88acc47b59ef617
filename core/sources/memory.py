"""Objects handed to the Python API."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from PIL import Image

from mmtool.core.errors import ItemError, describe
from mmtool.core.media.features import ImageFeatures
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import MEMORY_STAMP, Item, file_item, joint_hash
from mmtool.core.sources.source import Listed, Source
from mmtool.core.storage.content import File, file_sha256
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import digest


class InMemory(Source):
    """One item. A list or tuple is several images in one prompt."""

    def __init__(self, value: object, number: int) -> None:
        self.parts: tuple[Any, ...] = tuple(value) if isinstance(value, list | tuple) else (value,)
        self._path = f"<input {number}>"

    def items(self, walker: Walker) -> Iterator[Item]:
        if self.parts and all(isinstance(part, str | os.PathLike) for part in self.parts):
            yield self._of_files([os.path.expanduser(part) for part in self.parts])
            return
        try:
            parts = tuple(_file(part) if isinstance(part, str | os.PathLike) else part for part in self.parts)
            content = joint_hash([_hash(part) for part in parts])
        except Exception as error:
            yield Item(self._path, digest(self._path), problem=f"cannot read the input: {describe(error)}")
        else:
            problem = None if self.parts else "the list of images is empty"
            yield Item(
                self._path, digest(self._path, content), MEMORY_STAMP, parts, self._path, content, problem=problem
            )

    def count(self, walker: Walker) -> int:
        return 1

    def portable(self, walker: Walker) -> Source:
        return Listed(list(self.items(walker)))

    def _of_files(self, paths: list[str]) -> Item:
        """An item that is identified by its files, like a manifest's row."""
        files = [file_item(path) for path in paths]
        if len(files) == 1:
            return files[0]
        item = Item("|".join(file.path for file in files), digest(*(file.key for file in files)))
        if bad := next((file for file in files if file.problem), None):
            return replace(item, problem=f"{bad.path}: {bad.problem}")
        parts = tuple(file.parts[0] for file in files)
        return replace(item, stamp="+".join(file.stamp for file in files), parts=parts, name=paths[0])


def named_sources(sources: object) -> Iterator[AnyPath | Source]:
    """Normalise the API's `sources` argument, which is one source or an iterable of them."""
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes) and not hasattr(sources, "shape")
    for number, source in enumerate(sources if many and isinstance(sources, Iterable) else [sources]):
        yield source if isinstance(source, str | os.PathLike) else InMemory(source, number)


def _file(path: AnyPath) -> File:
    item = file_item(os.path.expanduser(path))
    if item.problem:
        raise ItemError(f"{item.path}: {item.problem}")
    return cast(File, item.parts[0])


def _hash(value: Any) -> str:
    if isinstance(value, File):
        return file_sha256(value.path)
    facts: object = None
    if isinstance(value, ImageFeatures):
        value, facts = value.values, json.dumps(value.layout)
    if isinstance(value, Image.Image):
        data = value.tobytes()
        facts = (value.mode, value.size, value.getpalette(), value.getexif().get(274), sorted(value.info.items()))
    elif hasattr(value, "detach"):
        facts, data = (facts, value.shape, value.dtype), value.detach().cpu().float().numpy().tobytes()
    elif hasattr(value, "tobytes"):
        facts, data = (facts, value.shape, value.dtype), value.tobytes()
    elif isinstance(value, bytes):
        data = value
    else:  # a plugin modality's object cannot be compared, so it always counts as new
        data = uuid.uuid4().bytes
    return hashlib.sha256((repr(facts).encode() if facts else b"") + data).hexdigest()

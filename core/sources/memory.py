"""Objects handed to the Python API."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from typing import Any

from PIL import Image

from mmtool.core.errors import describe
from mmtool.core.media.features import ImageFeatures
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item, joint_hash
from mmtool.core.sources.source import Source
from mmtool.core.storage.names import digest


class InMemory(Source):
    """One item. A list or tuple is several images in one prompt."""

    def __init__(self, value: object, number: int) -> None:
        self.parts = tuple(value) if isinstance(value, list | tuple) else (value,)
        self._path = f"<input {number}>"

    def items(self, walker: Walker) -> Iterator[Item]:
        try:
            content = joint_hash([_hash(part) for part in self.parts])
        except Exception as error:
            yield Item(self._path, digest(self._path), problem=f"cannot read the input: {describe(error)}")
        else:
            problem = None if self.parts else "the list of images is empty"
            yield Item(
                self._path, digest(self._path, content), "memory", self.parts, self._path, content, problem=problem
            )

    def count(self, walker: Walker) -> int:
        return 1


def _hash(value: Any) -> str:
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
    else:  # an outside modality: nothing says that two such objects are alike, so each one is new
        data = uuid.uuid4().bytes
    return hashlib.sha256((repr(facts).encode() if facts else b"") + data).hexdigest()

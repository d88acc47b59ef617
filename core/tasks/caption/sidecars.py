"""Caption files beside the images, as training scripts expect them."""

import logging
import os
import re
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.registry.registry import registry
from mmtool.core.run.summary import Tally
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.storage.content import File
from mmtool.core.storage.kinds import extension_of

log = logging.getLogger(__name__)

_LISTED_CLASHES = 10


class Sidecars:
    def __init__(self, extension: str, prefix: str, suffix: str, overwrite: bool) -> None:
        self._extension = "." + extension.removeprefix(".")
        require(
            re.fullmatch(r"(\.[\w-]+)+", self._extension), f"--sidecar takes an ending such as .txt, not {extension!r}."
        )
        require(
            extension_of("x" + self._extension) not in registry.decodable_files().extensions,
            "--sidecar must not be an image's ending.",
        )
        self._prefix = prefix
        self._suffix = suffix
        self._overwrite = overwrite
        self._shared_stems = lru_cache(maxsize=64)(_shared_stems)

    def write(self, item: Item, caption: str, counts: Counter[str]) -> None:
        if len(item.parts) != 1 or not isinstance(item.parts[0], File):
            counts[Tally.SIDECARS_IMPOSSIBLE] += 1
            return
        folder, name = os.path.split(item.name)
        stem = os.path.splitext(name)[0]
        path = Path(folder, stem + self._extension)
        owner = self._shared_stems(folder).get(stem, name)
        if owner != name or path.name == name:
            counts[Tally.SIDECARS_CLASHING] += 1
            if counts[Tally.SIDECARS_CLASHING] <= _LISTED_CLASHES:
                log.warning("%r gets no sidecar: %r would belong to %r too.", item.path, path.name, owner)
            return
        data = (self._prefix + caption + self._suffix).encode(errors="replace")
        try:
            if fs.is_file(path) and fs.size(path) == len(data) and fs.read_bytes(path) == data:
                return
            if fs.exists(path, follow_links=False) and not self._overwrite:
                counts[Tally.SIDECARS_KEPT] += 1
                return
            write_atomically(path, data)
        except OSError as error:
            raise MmtoolError(
                f"Cannot write the sidecar {path}: {describe(error)}. Finished captions are kept."
            ) from error
        counts[Tally.SIDECARS_WRITTEN] += 1


def _shared_stems(folder: str) -> dict[str, str]:
    """For each stem that several images have, the first of them by name, which is the one that gets the sidecar."""
    names, extensions = defaultdict(list), registry.decodable_files().extensions
    for name in fs.list_folder(folder or "."):
        if extension_of(name) in extensions:
            names[os.path.splitext(name)[0]].append(name)
    return {stem: min(sharing) for stem, sharing in names.items() if len(sharing) > 1}

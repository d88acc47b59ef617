"""Caption files beside the images, as training scripts expect them."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.registry.registry import registry
from mmtool.core.run.summary import Tally
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.core.storage.content import File
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import Row

log = logging.getLogger(__name__)

_LISTED_CLASHES = 10
_MAX_BYTES = 16 << 20
_MARK = "user.mmtool.sidecar"
"""An extended attribute, with the hashes of the image and of the text."""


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

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Sidecars, (self._extension, self._prefix, self._suffix, self._overwrite)

    def write(self, item: Item, row: Row, earlier: Callable[[], list[Row]], counts: Counter[str]) -> None:
        """`earlier` gives the rows that this one replaces."""
        if len(item.parts) != 1 or not isinstance(item.parts[0], File) or is_url(item.name):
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
        data, image = self._text(row), row["sha256"]
        try:
            found = fs.read_bytes(path, _MAX_BYTES) if fs.is_file(path) else None
            if found == data:
                return
            is_outdated = found is not None and not fs.is_link(path) and self._is_outdated(path, found, image, earlier)
            if fs.exists(path, follow_links=False) and not (self._overwrite or is_outdated):
                counts[Tally.SIDECARS_KEPT] += 1
                return
            with replacing(path) as draft:
                fs.write_bytes(draft, data)
                fs.set_attribute(draft, _MARK, f"{image} {sha256(data).hexdigest()}")
        except OSError as error:
            raise MmtoolError(
                f"Cannot write the sidecar {path}: {describe(error)}. Finished captions are kept."
            ) from error
        counts[Tally.SIDECARS_WRITTEN] += 1

    def would_replace(self, path: str) -> bool:
        """Whether this file has the name of some image's sidecar."""
        folder, name = os.path.split(path)
        if is_url(path) or not name.endswith(self._extension):
            return False
        stem, kind = name.removesuffix(self._extension), registry.decodable_files()
        others = (other for other in fs.list_folder(folder) if other != name and os.path.splitext(other)[0] == stem)
        return any(kind.includes(os.path.join(folder, other)) for other in others)

    def _text(self, row: Row) -> bytes:
        return f"{self._prefix}{row['caption']}{self._suffix}".encode(errors="replace")

    def _is_outdated(self, path: Path, found: bytes, image: str, earlier: Callable[[], list[Row]]) -> bool:
        """Whether it is still as mmtool wrote it, for another image. A copy may have lost its mark, but not its row."""
        marked_image, _, marked_text = fs.attribute(path, _MARK).partition(" ")
        if marked_text == sha256(found).hexdigest():
            return marked_image != image
        return any(row["error"] is None and row["sha256"] != image and self._text(row) == found for row in earlier())


def _shared_stems(folder: str) -> dict[str, str]:
    """For each stem that several images have, the first of them by name, which is the one that gets the sidecar."""
    names, extensions = defaultdict(list), registry.decodable_files().extensions
    for name in fs.list_folder(folder or "."):
        if extension_of(name) in extensions:
            names[os.path.splitext(name)[0]].append(name)
    return {stem: min(sharing) for stem, sharing in names.items() if len(sharing) > 1}

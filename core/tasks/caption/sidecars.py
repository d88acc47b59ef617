"""Caption files beside the images, as training scripts expect them."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Literal

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.registry.registry import registry
from mmtool.core.run.summary import Tally
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.core.storage.content import File
from mmtool.core.storage.kinds import extension_of
from mmtool.core.storage.names import digest
from mmtool.core.storage.urls import is_url
from mmtool.core.table.spec import Row
from mmtool.core.tasks.caption.wording import Wording

log = logging.getLogger(__name__)

_LISTED_CLASHES = 10
_MAX_BYTES = 16 << 20
_MARK = "user.mmtool.sidecar"
"""An extended attribute, with the hashes of the image, of the text and of the caption that it was made from."""

Follows = Literal["image", "caption", "wording"]


class Sidecars:
    def __init__(self, extension: str, wording: Wording, overwrite: bool) -> None:
        self._extension = "." + extension.removeprefix(".")
        require(
            re.fullmatch(r"(\.[\w-]+)+", self._extension), f"--sidecar takes an ending such as .txt, not {extension!r}."
        )
        require(
            extension_of("x" + self._extension) not in registry.decodable_files().extensions,
            "--sidecar must not be an image's ending.",
        )
        self._wording = wording
        self._overwrite = overwrite
        self._shared_stems = lru_cache(maxsize=64)(_shared_stems)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Sidecars, (self._extension, self._wording, self._overwrite)

    def fits(self, item: Item) -> bool:
        return len(item.parts) == 1 and isinstance(item.parts[0], File) and not is_url(item.name)

    def has_one(self, image: str) -> bool:
        return not is_url(image) and fs.is_file(os.path.splitext(image)[0] + self._extension)

    def check_hints(self, hints: Iterable[str]) -> None:
        require(
            self._extension.lower() not in (f".{hint.lower()}" for hint in hints),
            f"--sidecar {self._extension} would replace the hint files that the prompt reads. Choose another ending.",
        )

    def write(
        self,
        item: Item,
        row: Row,
        earlier: Callable[[], list[Row]],
        counts: Counter[str],
        *,
        follows: Follows = "image",
    ) -> None:
        """`earlier` gives the rows that this one replaces. `follows` says what change outdates an unedited sidecar."""
        if not self.fits(item):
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
        data = self._text(row)
        try:
            found = fs.read_bytes(path, _MAX_BYTES) if fs.is_file(path) else None
            has_lines = len(data.strip().splitlines()) > 1
            if found == data:
                counts[Tally.SIDECARS_MULTILINE] += has_lines
                return
            is_outdated = (
                found is not None and not fs.is_link(path) and self._is_outdated(path, found, row, follows, earlier)
            )
            if fs.exists(path, follow_links=False) and not (self._overwrite or is_outdated):
                counts[Tally.SIDECARS_KEPT] += 1
                return
            with replacing(path) as draft:
                fs.write_bytes(draft, data)
                fs.set_attribute(draft, _MARK, f"{row['sha256']} {sha256(data).hexdigest()} {digest(row['caption'])}")
        except OSError as error:
            raise MmtoolError(
                f"Cannot write the sidecar {path}: {describe(error)}. Finished captions are kept."
            ) from error
        counts[Tally.SIDECARS_WRITTEN] += 1
        counts[Tally.SIDECARS_MULTILINE] += has_lines

    def would_replace(self, path: str) -> bool:
        """Whether this file has the name of some image's sidecar."""
        folder, name = os.path.split(path)
        if is_url(path) or not name.endswith(self._extension):
            return False
        stem, kind = name.removesuffix(self._extension), registry.decodable_files()
        others = (other for other in fs.list_folder(folder) if other != name and os.path.splitext(other)[0] == stem)
        return any(kind.includes(os.path.join(folder, other)) for other in others)

    def _text(self, row: Row) -> bytes:
        return self._wording(row["caption"]).encode(errors="replace")

    def _is_outdated(
        self, path: Path, found: bytes, row: Row, follows: Follows, earlier: Callable[[], list[Row]]
    ) -> bool:
        """Whether it is still as mmtool wrote it, for another image or an earlier row. A copy may lack its mark."""
        image, text, caption = [*fs.attribute(path, _MARK).split(" "), "", ""][:3]
        is_other = {"image": False, "caption": caption != digest(row["caption"]), "wording": True}[follows]
        if text == sha256(found).hexdigest() and (is_other or image != row["sha256"]):
            return True
        captions = (own["caption"] for own in earlier() if own["error"] is None)
        return any(found.decode(errors="replace") in (caption, self._wording(caption)) for caption in captions)


def _shared_stems(folder: str) -> dict[str, str]:
    """For each stem that several images have, the first of them by name, which is the one that gets the sidecar."""
    names, extensions = defaultdict(list), registry.decodable_files().extensions
    for name in fs.list_folder(folder or "."):
        if extension_of(name) in extensions:
            names[os.path.splitext(name)[0]].append(name)
    return {stem: min(sharing) for stem, sharing in names.items() if len(sharing) > 1}

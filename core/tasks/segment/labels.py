"""Finding a scene's reference mask, and scoring against it."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress

from PIL import Image

from mmtool.core.errors import require
from mmtool.core.rasters.scene import band_count
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import Item
from mmtool.core.sources.source import Files
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import RASTERS, FileKind, extension_of, extensions
from mmtool.core.storage.names import digest
from mmtool.core.tasks.segment.outputs import is_own_output, is_photo, scene_stem

_ROLE = re.compile(
    r"(s[12]|label)(hand|weak)|labels?|masks?|merged|images?|img|input|scene|gt|truth|target|ref(erence)?"
)
_KIND = RASTERS | FileKind("PNGs", extensions("png"))


def _shared_name(stem: str) -> str:
    """The stem without role words, so that Spain_1_S2Hand and Spain_1_LabelHand match."""
    return " ".join(word for word in re.split(r"[\W_]+", stem.casefold()) if not _ROLE.fullmatch(word))


class Labels:
    """The label files. A single file serves every scene it covers; files in a folder or glob are matched by name."""

    def __init__(self, source: str) -> None:
        self._by_name: dict[str, list[Item]] = defaultdict(list)
        candidates = Files(source).items(Walker(_KIND, Counter()))
        items = [
            item for item in candidates if item.parts and not is_own_output(item.name) and _has_one_band(item.name)
        ]
        require(items, f"--labels found no one-band GeoTIFF or PNG in {source}.")
        self._only = items[0] if fs.is_file(source) else None
        self._files = {item.parts[0].path for item in items}
        for item in items:
            self._by_name[_shared_name(scene_stem(item))].append(item)

    def includes(self, path: str) -> bool:
        return fs.real_path(path) in self._files

    def of(self, scene: Item) -> Item | None:
        if self._only:
            return self._only
        scene_folders = scene.path.split(os.sep)[:-1]
        candidates = self._by_name.get(_shared_name(scene_stem(scene)), [])
        candidates = [label for label in candidates if is_photo(scene) or extension_of(label.name) != ".png"]
        shared_folders = [len(set(scene_folders) & set(label.path.split(os.sep))) for label in candidates]
        best = [label for label, count in zip(candidates, shared_folders, strict=True) if count == max(shared_folders)]
        return best[0] if len(best) == 1 else None

    def stamp(self, scene: Item) -> str:
        label = self.of(scene)
        return digest(label.path, label.stamp) if label else ""


def _has_one_band(path: str) -> bool:
    if extension_of(path) != ".png":
        return band_count(path) == 1
    with suppress(OSError, Image.DecompressionBombError), fs.open_file(path) as file:
        return len(Image.open(file, formats=["PNG"]).getbands()) == 1
    return False

"""Scenes that come as one file per band, as Sentinel-2, HLS and Landsat are delivered."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache

from mmtool.core.rasters.scene import band_count
from mmtool.core.sources.items import Item, file_item
from mmtool.core.storage import fs
from mmtool.core.storage.names import digest, printable

_END = r"(?:_(?P<metres>\d+)m)?\.(?:tiff?|jp2)"
_BAND = re.compile(
    r"(?P<scene>(?:.*?[._-])??)(?P<band>(?:SR_)?B(?:0?[1-9]|1[0-2]|8A)|coastal|blue|green|red|rededge[1-3]"
    rf"|nir|nir0[89]|swir[12]|swir16|swir22){_END}",
    re.IGNORECASE | re.DOTALL,
)
_COMPANION = re.compile(
    r"(?:(?:.*[._-])?(?:Fmask|[SV][AZ]A|SCL|TCI|AOT|WVP|PVI|visual|QA_[A-Z]+|ATMOS_OPACITY|CLOUD_QA|VCID_[12]"
    rf"|ST_[A-Z0-9]+)|MSK_[A-Z]{{6}}(?:_B..)?){_END}",
    re.IGNORECASE | re.DOTALL,
)
_RESOLUTION_FOLDER = re.compile(r"R\d+m")


def band_label(path: str) -> str:
    match = _BAND.fullmatch(os.path.basename(path))
    return match["band"] if match else ""


def grouped(items: Iterator[Item], skipped: Counter[str], skip_reason: Callable[[str], str | None]) -> Iterator[Item]:
    """Any one band file brings in the rest of its scene, so the order of the listing does not matter.

    `skip_reason` says why to skip a file that is no scene, if there is one.
    """
    scenes_in = lru_cache(8)(_scenes_in)
    seen: set[str] = set()
    for item in items:
        folder, name = os.path.split(item.name)
        if _RESOLUTION_FOLDER.fullmatch(os.path.basename(folder)):
            folder = os.path.dirname(folder)
        if reason := item.name and skip_reason(item.name):
            skipped[reason] += 1
        elif _COMPANION.fullmatch(name) and (".SAFE" in os.path.abspath(folder) or _belongs(name, scenes_in(folder))):
            skipped["quality or preview layer"] += 1
        elif (match := _BAND.fullmatch(name)) and (paths := scenes_in(folder).get(match["scene"])):
            scene = _scene_item(os.path.join(folder, match["scene"]) + "*", paths)
            if scene.key not in seen:
                seen.add(scene.key)
                yield scene
        else:
            yield item


def _belongs(name: str, scenes: dict[str, list[str]]) -> bool:
    return any(name[:length] in scenes for length in range(len(name)))


def _scenes_in(folder: str) -> dict[str, list[str]]:
    """Each scene's band files by their common prefix, and of each band the finest."""
    found: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)
    try:
        names = fs.list_folder(folder)
        for inner in [name for name in names if _RESOLUTION_FOLDER.fullmatch(name)]:
            names += [os.path.join(inner, name) for name in fs.list_folder(os.path.join(folder, inner))]
    except OSError:
        return {}
    for name in names:
        base = os.path.basename(name)
        if (match := _BAND.fullmatch(base)) and not _COMPANION.fullmatch(base) and not base.startswith("."):
            bands, candidate = found[match["scene"]], (int(match["metres"] or 0), os.path.join(folder, name))
            bands[match["band"].upper()] = min(candidate, bands.get(match["band"].upper(), candidate))
    scenes = {scene: [path for _, (_, path) in sorted(bands.items())] for scene, bands in found.items()}
    # tile_b1.tif and tile_b2.tif may be two whole scenes.
    return {scene: paths for scene, paths in scenes.items() if len(paths) > 1 and (band_count(paths[0]) or 1) == 1}


def _scene_item(pattern: str, paths: list[str]) -> Item:
    files = [file_item(path) for path in paths]
    folder, prefix = os.path.split(pattern)
    return Item(
        printable(pattern),
        digest(fs.real_path(folder), prefix),
        digest(*(file.key + file.stamp for file in files)),
        tuple(part for file in files for part in file.parts),
        pattern,
        fields={"files": paths},
        problem=next((f"{file.path}: {file.problem}" for file in files if file.problem), None),
    )

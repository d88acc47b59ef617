"""From listed files to scenes: band files are joined, and archives and VRTs are looked into."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from mmtool.core.errors import ItemError, describe
from mmtool.core.rasters import vrt
from mmtool.core.rasters.band_names import Layer, is_resolution_folder, layer_of, scene_folder
from mmtool.core.rasters.clouds import KINDS, kind_named
from mmtool.core.rasters.scene import Acquisition, band_count
from mmtool.core.rasters.side_files import path_to_open
from mmtool.core.sources.folders import is_hidden
from mmtool.core.sources.items import Item, file_item
from mmtool.core.storage import archived, fs
from mmtool.core.storage.kinds import RASTERS, extension_of
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import is_url, without_query

_L1C_CLOUDS = os.path.join("QI_DATA", "MSK_CLASSI_B00.jp2")
_PLANET_SCENE = re.compile(r"^(.+?)_(?:Analytic|Visual|BGRN)", re.IGNORECASE)
"""Planet names a scene `ID_3B_AnalyticMS_SR_clip.tif`, and its quality layer `ID_3B_udm2_clip.tif`."""

_COMPANION = "quality or preview layer"


@dataclass(frozen=True)
class _LayerFile:
    layer: Layer
    path: str


class Delivery:
    """The band files and quality layers in one folder, which may lie in an archive."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._bands: dict[tuple[str, str], dict[str, _LayerFile]] = defaultdict(dict)
        self._clouds: dict[str, list[_LayerFile]] = defaultdict(list)
        self._stems: set[str] = set()
        self._scenes: dict[tuple[str, str], Acquisition | None] = {}
        for path in _files_in(folder):
            layer = layer_of(path)
            if layer and layer.kind == "clouds":
                self._clouds[layer.prefix.rstrip("._-")].append(_LayerFile(layer, path))
            elif layer and layer.kind == "band":
                bands, file = self._bands[layer.prefix, layer.suffix], _LayerFile(layer, path)
                bands[layer.name.upper()] = min(file, bands.get(layer.name.upper(), file), key=_finest_first)
            elif not layer and path.lower().endswith((".tif", ".tiff", ".jp2", ".vrt")):
                self._stems.update(_shortenings(os.path.splitext(os.path.basename(path))[0]))
        self._stems.update(short for prefix, _ in self._bands for short in _shortenings(prefix.rstrip("._-")))

    def scene_of(self, layer: Layer) -> Acquisition | None:
        """The scene that a band file belongs to, with the highest-resolution file of each band."""
        key = layer.prefix, layer.suffix
        if key not in self._scenes:
            files = [file for _, file in sorted(self._bands.get(key, {}).items())]
            # tile_b1.tif and tile_b2.tif may be two whole scenes. The Copernicus Browser can add a mask as band 2.
            is_scene = len(files) > 1 and (band_count(files[0].path) or 1) <= 1 + ("(Raw)" in layer.suffix)
            name = os.path.join(self._folder, f"{layer.prefix}*{layer.suffix}")
            paths, labels = tuple(file.path for file in files), tuple(file.layer.name for file in files)
            self._scenes[key] = Acquisition(name, paths, labels, self.clouds_of(*key)) if is_scene else None
        return self._scenes[key]

    def clouds_of(self, stem: str, suffix: str = "") -> str | None:
        """The path of the quality layer whose name matches `stem`, ignoring a last word such as `_stack`."""
        for short in [*_shortenings(stem.rstrip("._-")), *_PLANET_SCENE.findall(stem)]:
            files = self._clouds.get(short, [])
            same_suffix = [file for file in files if file.layer.suffix == suffix]
            if candidates := same_suffix or [
                file for file in files if not re.search(r"\d", file.layer.suffix + suffix)
            ]:
                return min(candidates, key=_best_layer_first).path
        beside = os.path.join(os.path.dirname(self._folder), _L1C_CLOUDS)
        return beside if os.path.basename(self._folder) == "IMG_DATA" and archived.is_file(beside) else None

    def accompanies(self, layer: Layer) -> bool:
        """Whether a non-band layer belongs to a scene, and so is not a scene itself."""
        if ".SAFE" in os.path.abspath(self._folder) or layer.name.lower().startswith("udm"):  # Planet's
            return True
        starts = (layer.prefix[:length] for length in range(len(layer.prefix) + 1))
        beside_bands = any(self.scene_of(layer._replace(prefix=start, suffix="")) for start in starts)
        beside_stack = layer.prefix != "" and layer.prefix.rstrip("._-") in self._stems
        return beside_bands or beside_stack or (layer.prefix, layer.suffix) in self._bands


def _files_in(folder: str) -> list[str]:
    with suppress(OSError):
        names = archived.list_folder(folder)
        for subfolder in list(filter(is_resolution_folder, names)):
            names += [os.path.join(subfolder, name) for name in archived.list_folder(os.path.join(folder, subfolder))]
        return [os.path.join(folder, name) for name in names if not os.path.basename(name).startswith(".")]
    return []


def _shortenings(stem: str) -> list[str]:
    """The stem, and the stem without a last word of letters. Digits stay: they may be another scene's date."""
    return [stem, match[1]] if (match := re.fullmatch(r"(.*\d.*)[._-][A-Za-z]+", stem, re.DOTALL)) else [stem]


def _finest_first(file: _LayerFile) -> tuple[int, str]:
    return file.layer.metres, file.path


def _best_layer_first(file: _LayerFile) -> tuple[int, int, str]:
    return list(KINDS).index(
        str(kind_named(file.layer.name) or kind_named(os.path.basename(file.path)))
    ), *_finest_first(file)


def acquisitions_of(item: Item) -> tuple[Acquisition, ...]:
    """The item's acquisitions: one for each date that has separate files."""
    acquisitions: tuple[Acquisition, ...] = item.fields["acquisitions"]
    return acquisitions


@dataclass(frozen=True)
class SceneFinder:
    skip_reason: Callable[[str], str | None]
    """Returns the reason to skip a file that is not a scene, or None."""
    tracks_clouds: bool = True
    """Whether a changed quality layer counts as a changed scene."""
    allow_remote: bool = False
    named: Collection[str] = ()
    """The sources as the user typed them. An archive that was named directly must hold a scene."""

    def scenes(self, items: Iterator[Item], skipped: Counter[str]) -> Iterator[Item]:
        """Any one band file brings in the rest of its scene, so the order of the listing does not matter."""
        deliveries = lru_cache(8)(Delivery)
        seen_keys: set[str] = set()
        for item in items:
            if item.problem or "acquisitions" in item.fields:  # a STAC item already has its acquisitions
                yield item
            elif is_url(item.name) and (archived.is_archive(without_query(item.name)) or vrt.is_vrt(item.name)):
                yield replace(
                    item, problem="a scene in an archive or a VRT is read only from a disk; download it first"
                )
            elif reason := self.skip_reason(item.name):
                skipped[reason] += 1
            elif archived.is_archive(item.name):
                yield from self._in_archive(item, deliveries, skipped)
            elif not (scene := self._acquisition(item.name, deliveries)):
                skipped[_COMPANION] += 1
            elif scene.rasters == (item.name,):
                yield self._of_one_file(item, scene, deliveries)
            elif (
                key := digest(fs.real_path(os.path.dirname(scene.name)), os.path.basename(scene.name))
            ) not in seen_keys:
                seen_keys.add(key)
                yield self._with_files(Item(printable(scene.name), key, name=scene.name), scene, scene.rasters)

    def _acquisition(self, path: str, deliveries: Callable[[str], Delivery]) -> Acquisition | None:
        layer, delivery = layer_of(path), deliveries(scene_folder(path))
        if layer and layer.kind != "band" and delivery.accompanies(layer):
            return None
        scene = delivery.scene_of(layer) if layer and layer.kind == "band" else None
        stem = os.path.splitext(os.path.basename(path))[0]
        scene = scene or Acquisition(path, (path,), clouds=None if layer else delivery.clouds_of(stem))
        return replace(scene, allow_remote=self.allow_remote)

    def _of_one_file(self, item: Item, scene: Acquisition, deliveries: Callable[[str], Delivery]) -> Item:
        if not vrt.is_vrt(item.name):
            return self._with_files(item, scene, [])
        try:
            sources = vrt.local_sources(item.name, allow_remote=self.allow_remote)
            bands = vrt.band_sources(item.name)
        except ItemError as error:
            return replace(item, problem=printable(str(error)))
        layers = [layer for layer in map(layer_of, bands) if layer and layer.kind == "band"]
        if layers and len(layers) == len(bands):
            scene = replace(scene, labels=tuple(layer.name for layer in layers))
            if len({(layer.prefix, layer.suffix) for layer in layers}) == 1:
                product = self._acquisition(bands[0], deliveries) or scene
                scene = replace(scene, name=product.name, clouds=scene.clouds or product.clouds)
        return self._with_files(item, scene, sources)

    def _with_files(self, item: Item, scene: Acquisition, extra_paths: Iterable[str]) -> Item:
        return with_files(item, scene, [*extra_paths, scene.clouds if self.tracks_clouds else None])

    def _in_archive(self, item: Item, deliveries: Callable[[str], Delivery], skipped: Counter[str]) -> Iterator[Item]:
        try:
            names = archived.member_names(item.name)
        except OSError as error:
            yield replace(item, problem=f"cannot read the file: {describe(error)}")
            return
        visible = (name for name in names if not any(map(is_hidden, name.split("/"))))
        paths = [os.path.join(item.name, name) for name in visible if extension_of(name) in RASTERS.extensions]
        candidates = (self._acquisition(path, deliveries) for path in paths if not self.skip_reason(path))
        scenes = list(dict.fromkeys(filter(None, candidates)))
        if not scenes and item.name in self.named:
            yield replace(item, problem="the archive holds no scene in GeoTIFF or JPEG 2000")
        elif not scenes:
            skipped["archive without a scene"] += 1
        for scene in scenes:
            member = scene.name[len(item.name) + 1 :]
            member_item = replace(item, path=f"{item.path}#{printable(member)}", key=digest(item.key, member))
            yield replace(item if len(scenes) == 1 else member_item, fields={"acquisitions": (scene,)})


def with_files(item: Item, scene: Acquisition, extra_paths: Iterable[str | None]) -> Item:
    """Add files to the item's parts and stamp, so that a change to any of them is detected."""
    paths = (location[0] if (location := archived.split(path)) else path for path in extra_paths if path)
    files = [*([item] if item.parts else []), *map(file_item, dict.fromkeys(paths))]
    real = {file.name: file.parts[0].path for file in files if file.parts}
    rasters = tuple(path_to_open(path, real.get(path, path)) for path in scene.rasters)
    return replace(
        item,
        stamp=item.stamp if files == [item] else digest(*(file.key + file.stamp for file in files)),
        parts=tuple(part for file in files for part in file.parts),
        fields={"acquisitions": (replace(scene, rasters=rasters),)},
        problem=next((f"{file.path}: {file.problem}" for file in files if file.problem), None),
    )

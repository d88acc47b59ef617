"""From listed files to scenes: band files are joined, and archives and VRTs are looked into."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from mmtool.core.errors import ItemError, describe
from mmtool.core.rasters import vrt
from mmtool.core.rasters.acquisition import Acquisition
from mmtool.core.rasters.file_names import layer_of, scene_folder
from mmtool.core.rasters.side_files import path_to_open
from mmtool.core.sources.deliveries import Delivery
from mmtool.core.sources.folders import is_hidden
from mmtool.core.sources.items import Item, file_item
from mmtool.core.storage import archived, fs
from mmtool.core.storage.kinds import RASTERS, extension_of
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.urls import is_url, without_query

_COMPANION = "quality or preview layer"


def acquisitions_of(item: Item) -> tuple[Acquisition, ...]:
    """One for each date that has files of its own."""
    found: tuple[Acquisition, ...] = item.fields["acquisitions"]
    return found


@dataclass(frozen=True)
class SceneFinder:
    skip_reason: Callable[[str], str | None]
    """Why to skip a file that is no scene, if there is a reason."""
    tracks_clouds: bool = True
    """Whether a scene counts as changed when its quality layer is."""
    allow_remote: bool = False
    named: Collection[str] = ()
    """The user's own words. An archive among them must hold a scene."""

    def scenes(self, items: Iterator[Item], skipped: Counter[str]) -> Iterator[Item]:
        """Any one band file brings in the rest of its scene, so the order of the listing does not matter."""
        deliveries = lru_cache(8)(Delivery)
        seen: set[str] = set()
        for item in items:
            if item.problem or "acquisitions" in item.fields:  # a catalogue has joined the latter
                yield item
            elif is_url(item.name) and (archived.is_archive(without_query(item.name)) or vrt.is_vrt(item.name)):
                yield replace(
                    item, problem="a scene in an archive or a VRT is read only from a disk; download it first"
                )
            elif reason := self.skip_reason(item.name):
                skipped[reason] += 1
            elif archived.is_archive(item.name):
                yield from self._in_archive(item, deliveries, skipped)
            elif not (found := self._acquisition(item.name, deliveries)):
                skipped[_COMPANION] += 1
            elif found.rasters == (item.name,):
                yield self._of_one_file(item, found, deliveries)
            elif (key := digest(fs.real_path(os.path.dirname(found.name)), os.path.basename(found.name))) not in seen:
                seen.add(key)
                yield self._with_files(Item(printable(found.name), key, name=found.name), found, found.rasters)

    def _acquisition(self, path: str, deliveries: Callable[[str], Delivery]) -> Acquisition | None:
        layer, delivery = layer_of(path), deliveries(scene_folder(path))
        if layer and layer.kind != "band" and delivery.accompanies(layer):
            return None
        found = delivery.scene_of(layer) if layer and layer.kind == "band" else None
        stem = os.path.splitext(os.path.basename(path))[0]
        found = found or Acquisition(path, (path,), clouds=None if layer else delivery.clouds_of(stem))
        return replace(found, allow_remote=self.allow_remote)

    def _of_one_file(self, item: Item, found: Acquisition, deliveries: Callable[[str], Delivery]) -> Item:
        if not vrt.is_vrt(item.name):
            return self._with_files(item, found, [])
        try:
            sources = vrt.local_sources(item.name, allow_remote=self.allow_remote)
            bands = vrt.band_sources(item.name)
        except ItemError as error:
            return replace(item, problem=printable(str(error)))
        layers = [layer for layer in map(layer_of, bands) if layer and layer.kind == "band"]
        if layers and len(layers) == len(bands):
            found = replace(found, labels=tuple(layer.name for layer in layers))
            if len({(layer.prefix, layer.suffix) for layer in layers}) == 1:
                product = self._acquisition(bands[0], deliveries) or found
                found = replace(found, name=product.name, clouds=found.clouds or product.clouds)
        return self._with_files(item, found, sources)

    def _with_files(self, item: Item, found: Acquisition, more: Iterable[str]) -> Item:
        return with_files(item, found, [*more, found.clouds if self.tracks_clouds else None])

    def _in_archive(self, item: Item, deliveries: Callable[[str], Delivery], skipped: Counter[str]) -> Iterator[Item]:
        try:
            names = archived.member_names(item.name)
        except OSError as error:
            yield replace(item, problem=f"cannot read the file: {describe(error)}")
            return
        shown = (name for name in names if not any(map(is_hidden, name.split("/"))))
        paths = [os.path.join(item.name, name) for name in shown if extension_of(name) in RASTERS.extensions]
        found = (self._acquisition(path, deliveries) for path in paths if not self.skip_reason(path))
        scenes = list(dict.fromkeys(filter(None, found)))
        if not scenes and item.name in self.named:
            yield replace(item, problem="the archive holds no scene in GeoTIFF or JPEG 2000")
        elif not scenes:
            skipped["archive without a scene"] += 1
        for scene in scenes:
            inner = scene.name[len(item.name) + 1 :]
            one_of_many = replace(item, path=f"{item.path}#{printable(inner)}", key=digest(item.key, inner))
            yield replace(item if len(scenes) == 1 else one_of_many, fields={"acquisitions": (scene,)})


def with_files(item: Item, found: Acquisition, more: Iterable[str | None]) -> Item:
    """With further files among its parts, so that a change to any is noticed."""
    paths = (inside[0] if (inside := archived.split(path)) else path for path in more if path)
    files = [*([item] if item.parts else []), *map(file_item, dict.fromkeys(paths))]
    real = {file.name: file.parts[0].path for file in files if file.parts}
    rasters = tuple(path_to_open(path, real.get(path, path)) for path in found.rasters)
    return replace(
        item,
        stamp=item.stamp if files == [item] else digest(*(file.key + file.stamp for file in files)),
        parts=tuple(part for file in files for part in file.parts),
        fields={"acquisitions": (replace(found, rasters=rasters),)},
        problem=next((f"{file.path}: {file.problem}" for file in files if file.problem), None),
    )

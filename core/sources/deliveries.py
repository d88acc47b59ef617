"""Scenes that come as one file per band, as Sentinel-2, HLS and Landsat are delivered."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from mmtool.core.rasters.acquisition import Acquisition
from mmtool.core.rasters.file_names import Layer, is_resolution_folder, layer_of
from mmtool.core.rasters.quality_codes import KINDS, kind_named
from mmtool.core.rasters.scene import band_count
from mmtool.core.storage import archived

_L1C_CLOUDS = os.path.join("QI_DATA", "MSK_CLASSI_B00.jp2")
_PLANET_SCENE = re.compile(r"^(.+?)_(?:Analytic|Visual|BGRN)", re.IGNORECASE)
"""Planet names a scene `ID_3B_AnalyticMS_SR_clip.tif`, and its quality layer `ID_3B_udm2_clip.tif`."""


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
    return list(KINDS).index(str(kind_named(file.layer.name))), *_finest_first(file)

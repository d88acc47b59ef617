"""A STAC Item's assets as a scene: which are bands, what they are called, and how they are scaled."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from mmtool.core.errors import ItemError
from mmtool.core.rasters.band_names import label_of, polarisation_of
from mmtool.core.rasters.clouds import KINDS, kind_named
from mmtool.core.rasters.scene import Acquisition, Catalogued
from mmtool.core.storage.kinds import RASTERS, extension_of

Json = Mapping[str, Any]

_PICTURES = {"visual", "overview", "thumbnail", "rendered_preview"}
_TAGS = re.compile(r"datetime|.*(processing_baseline|offset_applied)")


def acquisition_of(item: Json, name: str, locate: Callable[[str], str]) -> Acquisition:
    """`locate` turns an asset's href into what can be opened."""
    properties = item.get("properties") or {}
    assets = dict(sorted(filter(_is_raster, item["assets"].items()), key=_best_first))
    quality = next((key for kind in KINDS for key in assets if kind_named(key) == kind), None)
    data = {key: asset for key, asset in assets.items() if not kind_named(key)}
    is_sentinel = any(label_of(key) in ("B8A", "B12") for key in data)
    singles: dict[str, tuple[str, Json]] = {}
    for key, asset in data.items():
        bands = _bands(asset)
        if len(bands) == 1 and (label := _label(key, bands[0], is_sentinel)):
            singles.setdefault(label_of(label) or label, (label, asset))
    if len(singles) > 1:
        labels, chosen = zip(*singles.values(), strict=True)
    elif stacks := [asset for asset in data.values() if len(_bands(asset)) > 1] or list(data.values()):
        if len(stacks) > 1 and len({extension_of(asset["href"]) for asset in stacks}) < len(stacks):
            raise ItemError(f"the STAC item does not show which of its assets is the scene: {', '.join(data)[:200]}")
        chosen, bands = (stacks[0],), _bands(stacks[0])
        labels = tuple(_label("", band, is_sentinel) or str(band.get("name", "")) for band in bands if bands[1:])
    else:
        raise ItemError("the STAC item has no asset in GeoTIFF or JPEG 2000")
    return Acquisition(
        name,
        tuple(locate(asset["href"]) for asset in chosen),
        labels,
        quality and locate(assets[quality]["href"]),
        catalogued=tuple(_catalogued(band, properties) for asset in chosen for band in _bands(asset)),
        clouds_kind=quality and kind_named(quality),
    )


def _is_raster(pair: tuple[str, Json]) -> bool:
    key, asset = pair
    is_picture = _PICTURES & {key, *(asset.get("roles") or ())}
    has_type = re.match(r"image/(tiff|jp2|vnd\.stac\.geotiff)", asset.get("type") or "")
    return bool(not is_picture and (has_type or extension_of(asset["href"]) in RASTERS.extensions))


def _best_first(pair: tuple[str, Json]) -> tuple[float, bool]:
    """A catalogue may have a band twice: in several resolutions, or as JPEG 2000 too."""
    key, asset = pair
    band, in_key = _bands(asset)[0], re.search(r"[_-](\d+)m\b", key)
    # The file's own pixel size takes precedence over `gsd`, which may be the sensor's.
    sizes = [band.get("spatial_resolution"), in_key and in_key[1], band.get("gsd")]
    metres = float(next(filter(None, sizes), None) or abs((asset.get("proj:transform") or [math.inf])[0]))
    return metres, "jp2" in (asset.get("type") or extension_of(asset["href"]))


def _bands(asset: Json) -> list[Json]:
    """Each band's merged fields.

    STAC 1.0 has a band list per extension. STAC 1.1 has one list, and fields shared by all bands may be on the asset.
    """
    lists = [asset.get(name) or [] for name in ("eo:bands", "raster:bands", "bands")]
    merged = (
        {
            **asset,
            **{
                key: value
                for band_list in lists
                for band in band_list[place : place + 1]
                for key, value in band.items()
            },
        }
        for place in range(max(1, *map(len, lists)))
    )
    return [{re.sub("^(eo|raster):", "", key): value for key, value in band.items()} for band in merged]


def _label(key: str, band: Json, is_sentinel: bool) -> str | None:
    """The band's label.

    A common name is preferred to a band number, which depends on the satellite, except for Sentinel-2, whose common
    names are ambiguous.
    """
    names = [name for name in (key, band.get("name"), band.get("common_name")) if name and label_of(name)]
    words = [name for name in names if not re.fullmatch(r"B\d+A?", label_of(name) or "")]
    return next(iter(names if is_sentinel else words or names), polarisation_of(key))


def _catalogued(band: Json, properties: Json) -> Catalogued:
    tags = {name: str(value) for name, value in properties.items() if _TAGS.fullmatch(name)}
    scale, offset, nodata = (
        None if band.get(name) is None else float(band[name]) for name in ("scale", "offset", "nodata")
    )
    if any(name.endswith("offset_applied") and value == "True" for name, value in tags.items()):
        offset = 0.0  # Earth Search goes on stating an offset that it has applied
    return Catalogued(scale, offset, nodata, tuple(tags.items()))

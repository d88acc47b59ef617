"""The files beside a scene that change how it is read: GDAL's own, and the product's metadata."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mmtool.core.storage import archived, fs
from mmtool.core.storage.content import file_sha256
from mmtool.core.storage.names import digest
from mmtool.core.storage.text import decode_text
from mmtool.core.storage.urls import is_url, without_query

LANDSAT_PRODUCT = re.compile(r"(L[COET]0[4-9])_L([12])\w\w_\d{6}_\d{8}_\d{8}_02_\w\w")
_STATISTICS = re.compile(rb'<MDI key="STATISTICS_\w+">[^<]*</MDI>|<Histograms>.*?</Histograms>', re.DOTALL)
_EMPTY_ELEMENT = re.compile(rb"<(PAMDataset|PAMRasterBand|Metadata)\b[^>]*>\s*</\1>\s*")


def landsat_metadata(path: str) -> str | None:
    product = LANDSAT_PRODUCT.search(os.path.basename(path))
    return os.path.join(os.path.dirname(path), f"{product[0]}_MTL.txt") if product else None


def sentinel_metadata(path: str) -> Iterator[str]:
    """The possible paths of a Sentinel-2 product's metadata file, nearest first."""
    for folder in _folders_above(path)[:5]:
        yield from (os.path.join(folder, name) for name in ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml"))


def tile_baseline(path: str) -> tuple[str, int] | None:
    """A Sentinel-2 tile's metadata file and its processing baseline. Used when the product's metadata is missing."""
    for folder in _folders_above(path)[:3]:
        for file in os.path.join(folder, "metadata.xml"), os.path.join(folder, "MTD_TL.xml"):
            if match := re.search(r"<TILE_ID[^>]*>\s*S2\w+_N(\d\d)\.\d\d", metadata_text(file)):
                return file, int(match[1])
    return None


def metadata_text(path: str | None) -> str:
    with suppress(OSError):
        return decode_text(archived.read_bytes(path, 1 << 20)) if path else ""
    return ""


def side_files(rasters: Iterable[str], name: str) -> list[str]:
    """The side files that exist. `rasters` are the files that GDAL opens; `name` is the scene as the user names it."""
    if is_url(name):  # looking for each would cost a request on every run
        return []
    product = list(filter(fs.is_file, sentinel_metadata(name)))
    if not product and (tile := tile_baseline(name)):
        product = [tile[0]]
    candidates = [
        landsat_metadata(name),
        *product,
        *(side_file for path in rasters if not is_url(path) for side_file in _of_gdal(path)),
    ]
    return [os.fspath(path) for path in candidates if path and fs.is_file(path)]


def path_to_open(name: str, real: str) -> str:
    """GDAL looks for side files beside the path that it is given. git-annex and DVC keep them beside a link."""
    path = fs.absolute(name)
    is_needed = path != real and (path.lower().endswith(".vrt") or any(map(fs.is_file, _of_gdal(path))))
    return path if is_needed and fs.real_path(path) == real else real


def fingerprint(paths: Iterable[str]) -> str:
    """A hash of the files' content, or "" if no file has content that affects reading."""
    hashes = []
    for path in paths:
        with suppress(OSError):  # an unreadable file cannot affect the result
            hashes.append(_auxiliary_hash(path) if path.endswith(".aux.xml") else file_sha256(path))
    return digest(*filter(None, hashes)) if any(hashes) else ""


def _folders_above(path: str) -> list[str]:
    if not is_url(path):
        return list(map(str, Path(path).absolute().parents))
    parts = without_query(path).split("/")
    return ["/".join(parts[:end]) for end in range(len(parts) - 1, 2, -1)]


def _of_gdal(path: str) -> Iterator[str]:
    """The side files that GDAL looks for: metadata, masks, world files and MapInfo's registration."""
    stem, extension = os.path.splitext(path)
    world = [f".{extension[1:2]}{extension[-1:]}w", f"{extension}w", ".wld", ".tab", ".aux"]
    yield from (path + ending for ending in (".aux.xml", ".aux", ".msk", ".MSK"))
    yield from (stem + spelling for ending in world for spelling in (ending.lower(), ending.upper()))


def _auxiliary_hash(path: str) -> str:
    """Hash an .aux.xml file without the statistics that viewers such as QGIS add, which do not affect reading."""
    text, count = _STATISTICS.sub(b"", fs.read_bytes(path)), 1
    while count:
        text, count = _EMPTY_ELEMENT.subn(b"", text)
    return digest(*text.decode("latin-1").split()) if text.strip() else ""

"""Opening rasters safely, and GDAL's settings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import rasterio
from rasterio.errors import NotGeoreferencedWarning
from rasterio.session import DummySession

from mmtool.core.errors import ItemError, Unreachable, describe
from mmtool.core.rasters import vrt
from mmtool.core.storage import archived, fs
from mmtool.core.storage.block_cache import open_cached
from mmtool.core.storage.urls import is_remote

CACHE_BYTES = 96 << 20
"""GDAL's own default is 5% of the machine's memory."""
_REMOTE_NAME = "remote"
_TAR_NAME_CHARACTERS = 98
"""A longer name may be in a PAX header, which GDAL does not read."""

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@contextmanager
def gdal_settings(**options: str) -> Iterator[None]:
    """Apply mmtool's GDAL settings.

    The dummy session stops rasterio from building a slow boto3 session on each call when AWS keys are set.
    """
    # Listing a folder of a million files for each one's side files would take longer than reading it.
    unlisted = {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE", "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO"}
    with rasterio.Env(DummySession(), GDAL_CACHEMAX=CACHE_BYTES, GDAL_VRT_ENABLE_PYTHON="NO", **unlisted, **options):
        yield


def open_raster(path: str, *, allow_remote: bool = False) -> Any:
    """The path may lead into an archive. The driver is named, so that no other format can pass under a TIFF's name."""
    try:
        driver = _driver(path)
        if is_remote(path):
            return rasterio.open(_REMOTE_NAME, driver=driver, opener=partial(_open_remote, path))
        if driver == "VRT":
            _check_sources(path, allow_remote)
        if inside := archived.split(path):
            return rasterio.open(_in_archive(*inside), driver=driver)
        with fs.utf8_local_path(path) as name:
            return rasterio.open(name, driver=driver)
    except UnicodeEncodeError as error:
        raise ItemError("GDAL cannot read in an archive whose path is not UTF-8; rename it") from error
    except OSError as error:
        action = (
            "read the file"
            if error.errno or isinstance(error, Unreachable)
            else "open the raster, which may be damaged or cut short"
        )
        raise ItemError(f"cannot {action}: {gdal_reason(error)}") from error


def _open_remote(url: str, name: str, mode: str = "rb") -> BinaryIO:
    """Let GDAL read a URL through mmtool's clients, so that their access checks apply. Side files are not served."""
    if name != _REMOTE_NAME:
        raise FileNotFoundError(name)
    return open_cached(url)


def _in_archive(archive: str, member: str) -> str:
    path = fs.local_path(archive)
    if path.lower().endswith(".zip"):
        return f"/vsizip/{path}/{member}"
    if len(member) <= _TAR_NAME_CHARACTERS and member.isascii():
        return f"/vsitar/{path}/{member}"
    start, size = archived.span_in_tar(archive, member)
    return f"/vsisubfile/{start}_{size},{'/vsigzip/' * path.lower().endswith('gz')}{path}"


def _driver(path: str) -> str:
    start = open_cached(path).read(12) if is_remote(path) else archived.read_bytes(path, 12)
    if start[:4] in (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+"):
        return "GTiff"
    if start[4:8] == b"jP  ":
        return "JP2OpenJPEG"
    if start and vrt.is_vrt(path) and not is_remote(path):
        return "VRT"
    raise ItemError("not a GeoTIFF or JPEG 2000 file" if start else "the file is empty")


def _check_sources(path: str, allow_remote: bool) -> None:
    """Check that a VRT's sources have an allowed format: a local file of another format may point to a web service."""
    for source in vrt.local_sources(path, allow_remote=allow_remote):
        try:
            _driver(source)
        except OSError as error:
            raise ItemError(f"cannot read {source}, which the VRT names: {describe(error)}") from error
        except ItemError as error:
            if not allow_remote:
                raise vrt.refusal(f"names {source}, which is not a GeoTIFF or JPEG 2000 file") from error


def gdal_reason(error: BaseException) -> str:
    """GDAL's error message, which rasterio puts at the end of the chain of causes."""
    while error.__cause__:
        error = error.__cause__
    return describe(error)

"""The source files of a VRT. GDAL would open any path or URL in a VRT, so the sources are checked first."""

import os
import re
from xml.etree import ElementTree

from mmtool.core.errors import ItemError, describe
from mmtool.core.storage import archived, fs

_MAX_BYTES = 64 << 20
_MAX_DEPTH = 8
_SOURCE_TAGS = ("sourcefilename", "sourcedataset")
_ARCHIVE_PREFIX = re.compile(r"/vsi(?:zip|tar)/")
_NOT_A_FILE = re.compile(r"/vsi|<|[\w+.-]{2,}:", re.IGNORECASE)
_OPENS_MORE = re.compile(
    r"geoloctransformer|dempath|verticalshiftgrids|pixelfunctioncode|processingsteps|spectralband|openoptions|group"
)
_URL = re.compile(r"\s*(?:/vsi|[\w+.-]+://)|.*\+(?:nadgrids|geoidgrids|grids|init)=\S*://", re.IGNORECASE | re.DOTALL)
_OPTIONS_THAT_MOVE_PATHS = "root_path"


def is_vrt(path: str) -> bool:
    return path.lower().endswith(".vrt")


def local_sources(path: str, *, allow_remote: bool, depth: int = 0) -> list[str]:
    """Every local file that the VRT reads, including through nested VRTs."""
    if depth > _MAX_DEPTH:
        raise ItemError(f"the VRT names itself, or others more than {_MAX_DEPTH} deep")
    sources, root = [], _parsed(path)
    if not allow_remote:
        _refuse_hidden_sources(root)
    for element in root.iter():
        if element.tag.lower() not in _SOURCE_TAGS:
            continue
        if (source := _local_path(element, path)) is not None:
            inner = local_sources(source, allow_remote=allow_remote, depth=depth + 1) if is_vrt(source) else []
            sources += [source, *inner]
        elif not allow_remote:
            raise refusal(f"names {(element.text or '').partition('?')[0][:200]}, which is not a local file")
    return list(dict.fromkeys(sources))


def band_sources(path: str) -> list[str]:
    """Each band's file, where each has exactly one, as `gdalbuildvrt -separate` makes it."""
    elements_by_band = [band.findall("*/SourceFilename") for band in _parsed(path).findall("VRTRasterBand")]
    sources = [_local_path(elements[0], path) if len(elements) == 1 else None for elements in elements_by_band]
    return list(filter(None, sources)) if all(sources) else []


def refusal(reason: str) -> ItemError:
    return ItemError(f"the VRT {reason}. If you trust it, add --allow-remote-vrt")


def _parsed(path: str) -> ElementTree.Element:
    try:
        if len(data := archived.read_bytes(path, _MAX_BYTES + 1)) > _MAX_BYTES:
            raise ItemError(f"the VRT is larger than the limit of {_MAX_BYTES >> 20} MiB")
        if b"<!DOCTYPE" in data or b"xmlns" in data:  # GDAL's parser would read these otherwise than this one does
            raise ItemError("the VRT has a DOCTYPE or a namespace, which GDAL does not write")
        return ElementTree.fromstring(data)
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise ItemError(f"cannot read the VRT {os.path.basename(path)}: {describe(error)}") from error


def _refuse_hidden_sources(root: ElementTree.Element) -> None:
    """Refuse indirect sources: GDAL accepts an attribute in place of a child element, and a URL as a CRS."""
    for element in root.iter():
        tag, attributes = element.tag.lower(), [name.lower() for name in element.attrib]
        if tag == "openoptions" and _OPTIONS_THAT_MOVE_PATHS not in ElementTree.tostring(element).decode().lower():
            continue
        if _OPENS_MORE.fullmatch(tag) or any(
            name in _SOURCE_TAGS or _OPENS_MORE.fullmatch(name) for name in attributes
        ):
            raise refusal(f"uses {element.tag} in a way that can open other files")
        is_free_text = tag in (*_SOURCE_TAGS, "mdi", "description")
        if any(map(_URL.match, [*element.attrib.values(), "" if is_free_text else element.text or ""])):
            raise refusal(f"has a URL in {element.tag}")


def _local_path(element: ElementTree.Element, vrt: str) -> str | None:
    text = (element.text or "").lstrip()
    name = _ARCHIVE_PREFIX.sub("", text, count=1) if _ARCHIVE_PREFIX.match(text) else text
    if not name or len(element) or _NOT_A_FILE.match(name) or "<" in name or "://" in name:
        return None
    is_relative = any(key.lower() == "relativetovrt" and value != "0" for key, value in element.attrib.items())
    # GDAL resolves a relative name against a link's target.
    folder = os.path.dirname(vrt if archived.split(vrt) else fs.real_path(vrt))
    return os.path.join(folder, name) if is_relative and name == text else name

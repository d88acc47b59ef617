"""A STAC Item or ItemCollection as a source of scenes."""

import glob
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urljoin

from mmtool.core.errors import ItemError, UsageError, describe, require
from mmtool.core.rasters.stac_assets import acquisition_of
from mmtool.core.sources.folders import Walker
from mmtool.core.sources.items import UNREADABLE_STAMP, Item
from mmtool.core.sources.scenes import with_files
from mmtool.core.sources.source import Files, Source
from mmtool.core.storage import fs
from mmtool.core.storage.kinds import MEDIA, SCENES, FileKind, extension_of, extensions
from mmtool.core.storage.names import digest, printable
from mmtool.core.storage.text import decode_text
from mmtool.core.storage.urls import admit, host_of, is_remote, is_url, is_web, redacted, within_store, without_query

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 20
_JSON = extensions("json geojson")


def open_stac(name: str, *, allow_private: bool) -> list[Source]:
    """Open JSON files, or a URL that returns JSON, as STAC. Returns an empty list for any other name."""
    extension = extension_of(name)
    if extension in _JSON and glob.has_magic(name) and not is_web(name) and not fs.exists(name):
        paths = [item.name for item in Files(name).items(Walker(FileKind("STAC items", _JSON), Counter()))]
    elif extension in _JSON or (is_web(name) and extension not in (SCENES | MEDIA).extensions):
        paths = [name] if fs.is_file(name) else []
    else:
        return []
    documents = ((path, _read(path)) for path in paths)
    return [Stac(path, document, allow_private) for path, document in documents if document is not None]


class Stac(Source):
    def __init__(self, path: str, document: Any, allow_private: bool) -> None:
        require(
            isinstance(document.get("features"), list) and document["features"],
            f"No scenes in {path}: the collection is empty.",
        )
        self.location, self._path, self._document, self._allow_private = path, path, document, allow_private

    def items(self, walker: Walker) -> Iterator[Item]:
        page, document, seen_pages = self._path, self._document, {self._path}
        while document:
            yield from (self._item(page, feature, number) for number, feature in enumerate(document["features"]))
            links = [
                link for link in document.get("links") or () if isinstance(link, dict) and link.get("rel") == "next"
            ]
            if not links or not document["features"]:
                return
            try:
                if links[0].get("method", "GET") != "GET":
                    raise ItemError("it would have to be asked for by POST")
                page = self._located(page, str(links[0].get("href")))
            except ItemError as error:
                log.warning("%s has a next page, which is not read: %s.", self._path, error)
                return
            document = None if page in seen_pages else _read(page)
            seen_pages.add(page)

    def _item(self, page: str, feature: Any, number: int) -> Item:
        item_id = str(feature.get("id", number) if isinstance(feature, dict) else number)
        real = fs.real_path(self._path)
        name = os.path.join(
            os.path.dirname(without_query(self._path)), item_id.replace("/", "_").replace("\0", "_") + ".json"
        )
        if isinstance(feature, dict) and feature.get("collection"):  # ids are unique only within a collection
            item_id = f"{feature['collection']}/{item_id}"
        item = Item(printable(f"{self._path}#{item_id}"), digest(real, item_id), name=name, source=real)
        try:
            scene = acquisition_of(feature, name, partial(self._located, page))
        except ItemError as error:
            return replace(item, stamp=UNREADABLE_STAMP, problem=printable(str(error)))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"the STAC item is not well formed: {type(error).__name__} {redacted(describe(error))}"
            return replace(item, stamp=UNREADABLE_STAMP, problem=printable(problem))
        item = with_files(item, scene, [*scene.rasters, scene.clouds])
        metadata = digest(repr((scene.labels, scene.catalogued, scene.clouds_kind)))
        return replace(item, stamp=digest(item.stamp, metadata), fields={**item.fields, "catalogued": metadata})

    def _located(self, page: str, href: str) -> str:
        """Resolve a link. A catalogue is untrusted, so the address guard covers every host but the catalogue's."""
        if is_web(url := urljoin(page, href) if is_web(page) else href):
            is_same_host = is_web(self._path) and host_of(url) == host_of(self._path)
            return admit(url, public_only=not (is_same_host or self._allow_private))
        if "://" not in url and not is_url(page):
            return os.path.join(os.path.dirname(page), url)
        url = url if "://" in url else within_store(os.path.dirname(page), url)
        if not (is_remote(url) and url.split("/")[:3] == self._path.split("/")[:3]):
            raise ItemError(f"it names {redacted(url)[:200]}, and only http and https are fetched from other hosts")
        return url


def _read(path: str) -> dict[str, Any] | None:
    """Read a STAC document as an ItemCollection. None for a URL without JSON, or a local file that is not STAC."""
    try:
        with fs.open_file(path) as file:
            if extension_of(path) not in _JSON and b"{" not in file.read(8):
                return None
            file.seek(0)
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {describe(error)}.") from error
    require(len(data) <= MAX_BYTES, f"{path} is over the limit of 256 MiB for a STAC document.")
    text, cause = decode_text(data), 'it needs a "type" of "Feature", and "assets"'
    try:
        document = json.loads(text)
        features = document["features"] if document.get("type") == "FeatureCollection" else [document]
        if all(feature.get("type") == "Feature" and "assets" in feature for feature in features[:1]):
            return {"features": features, "links": document.get("links") if "features" in document else ()}
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON ({describe(error)})"
    except (AttributeError, KeyError, TypeError):
        pass
    problem = f"{path} is not a STAC Item or ItemCollection: {cause}."
    require(extension_of(path) in _JSON and not is_url(path), problem)
    if '"assets"' in text:  # other JSON is unrelated to STAC, and the listing skips or reports it
        log.warning("%s", problem)
    return None

"""An on-disk cache of small JSON documents. Losing an entry costs only time."""

import json
import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from mmtool.core.errors import describe
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import replacing
from mmtool.core.storage.names import digest

log = logging.getLogger(__name__)


def read_cached(topic: str, key: str) -> Any:
    """The cached document, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(fs.read_bytes(_path(topic, key)))
    return None


def write_cached(topic: str, key: str, document: object) -> None:
    path = _path(topic, key)
    try:
        fs.make_folder(path.parent)
        with replacing(path, path.with_suffix(f".{uuid.uuid4().hex}.tmp")) as draft:  # other runs may write it too
            fs.write_bytes(draft, json.dumps(document).encode())
    except OSError as error:
        log.debug("Cannot write the cache in %s: %s.", path.parent, describe(error))


def cache_folder(topic: str) -> Path:
    return Path(os.environ.get("MMTOOL_CACHE") or user_cache_path("mmtool"), topic)


def _path(topic: str, key: str) -> Path:
    return cache_folder(topic) / f"{digest(key)}.json"

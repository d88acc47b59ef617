"""Fetching an image that a dataset's row names by its URL."""

import re

import httpx2

from mmtool.core.errors import Unreachable
from mmtool.core.storage import web
from mmtool.core.storage.kinds import MEDIA, SIGNATURE_BYTES
from mmtool.core.storage.urls import Access

MAX_BYTES = 64 << 20
_OPT_OUTS = {"noai", "noimageai"}
_WITH_A_VALUE = ("unavailable_after", "max-snippet", "max-image-preview", "max-video-preview")


def fetch(access: Access) -> bytes:
    return web.request(access, _image)


def opt_out(headers: list[str]) -> str | None:
    """The X-Robots-Tag directive that forbids this use, if any. A header may be for one named agent."""
    for header in headers:
        match = re.match(r"\s*([\w-]+)\s*:(.*)", header := header.lower())
        agent, directives = match.groups() if match and match[1] not in _WITH_A_VALUE else ("mmtool", header)
        if agent == "mmtool" and (opt_outs := _OPT_OUTS & {word.strip() for word in directives.split(",")}):
            return min(opt_outs)
    return None


def _image(response: httpx2.Response) -> bytes:
    if directive := opt_out(response.headers.get_list("X-Robots-Tag")):
        raise Unreachable(f"its site forbids this use (X-Robots-Tag: {directive})")
    data, kind = web.body(response, MAX_BYTES), response.headers.get("Content-Type", "").partition(";")[0][:60]
    is_text = kind.startswith("text/") or kind.endswith(("json", "xml")) or data[:256].lstrip().startswith(b"<")
    if is_text and not MEDIA.matches(data[:SIGNATURE_BYTES]):
        raise Unreachable(f"it is a page ({kind or 'of no stated type'}), not an image")
    return data

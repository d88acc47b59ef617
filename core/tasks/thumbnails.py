"""A report's thumbnails. The first ones are embedded in the page, and the rest in scripts that load on demand.

Image files would be simpler, but a report may lie in a source folder, where the next run would caption them.
"""

import base64
import io
import json
import os
import uuid
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from mmtool.core.errors import WriteFailure, describe
from mmtool.core.storage import fs

EMBEDDED_BYTES = 64 << 20
_BUNDLE = 50
_PREFIX = "mmtool-thumbnails-"


class Thumbnails:
    def __init__(self, page: Path, side: int) -> None:
        self._folder, self._side = page.with_name(f"{page.stem}_files"), side
        self._embedded = 0
        self._waiting: list[str] = []
        self._bundles: list[str] = []
        """Script names; the last is for `_waiting`. Names are unique, so an older page works until it is replaced."""

    def element(self, image: Image.Image | None) -> str:
        if image is None:
            return ""
        url = _data_url(image, self._side)
        if self._embedded < EMBEDDED_BYTES:
            self._embedded += len(url)
            return f'<img alt="" src="{url}">'
        if len(self._waiting) == _BUNDLE:
            self.finish()
        if not self._waiting:
            self._bundles.append(f"{_PREFIX}{uuid.uuid4().hex[:12]}.js")
        self._waiting.append(url)
        bundle = quote(os.fsencode(f"{self._folder.name}/{self._bundles[-1]}"))
        return f'<img alt="" data-bundle="{bundle}" data-number="{len(self._waiting) - 1}">'

    def finish(self) -> None:
        if self._waiting:
            try:
                fs.make_folder(self._folder)
                script = f"document.currentScript.thumbnails = {json.dumps(self._waiting)};"
                fs.write_bytes(self._folder / self._bundles[-1], script.encode())
            except OSError as error:
                raise WriteFailure(f"Cannot write in {self._folder}: {describe(error)}.") from error
        self._waiting = []

    def remove_others(self) -> None:
        current = set(self._bundles)
        if older := [path for path in fs.matching(self._folder, f"{_PREFIX}*.js") if path.name not in current]:
            for path in older:
                fs.remove(path)
            fs.remove_if_empty(self._folder)


def _data_url(image: Image.Image, side: int) -> str:
    small, data = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.info = {}
    small.save(data, kind := "WEBP" if small.has_transparency_data else "JPEG", quality=75)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"

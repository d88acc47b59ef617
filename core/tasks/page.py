"""`--report`: one self-contained page with a card for each item."""

import base64
import io
import threading
from collections.abc import Callable
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from PIL import Image

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.run.summary import Summary
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable

MAX_ITEMS = 1000
MAX_ERRORS = 1000
_MARK = b'<meta name="generator" content="mmtool">'


class Page:
    title: str
    verb: str
    """What was done to an item, such as "captioned"."""

    def __init__(self, path: AnyPath, overwrite: bool) -> None:
        self._path = Path(path).expanduser()
        require(self._path.suffix.lower() in (".html", ".htm"), f"--report must end in .html, unlike {path}.")
        if fs.exists(self._path) and not overwrite:
            ours = fs.is_file(self._path) and _MARK in fs.read_bytes(self._path, 400)
            require(ours, f"mmtool did not write {path}. Choose another --report, or replace it with --overwrite.")
        nearest = fs.nearest_existing(self._path.absolute().parent)
        require(fs.is_folder(nearest) and fs.is_writable(nearest), f"Cannot write the report in {nearest}.")
        self.model = ""
        self._errors: list[tuple[str, str]] = []
        self._results: list[tuple[str, str]] = []
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return len(self._results) >= MAX_ITEMS

    def add_card(self, path: str, failed: bool, content: Callable[[], str]) -> None:
        """`content` gives HTML, and is called only if the page has room."""
        cards = self._errors if failed else self._results
        with self._lock:
            if len(cards) < (MAX_ERRORS if failed else MAX_ITEMS):
                cards.append((path, f'<article class="{"failed" if failed else "done"}">{content()}</article>'))

    def write(self, summary: Summary) -> None:
        good = summary.processed + summary.reused + summary.already_done
        counts = [(len(self._results), good, self.verb), (len(self._errors), summary.failed, "failed")]
        facts = [
            f"{total:,} {verb}" + (f" (showing {shown:,})" if shown < total else "") for shown, total, verb in counts
        ]
        page = Template(files(__package__).joinpath("page.html").read_text()).substitute(
            title=self.title,
            facts=escape(printable(f"{', '.join(facts)}. Model: {self.model}")),
            cards="\n".join(card for cards in (self._errors, self._results) for _, card in sorted(cards)),
        )
        try:
            fs.make_folder(self._path.parent)
            write_atomically(self._path, page.encode())
        except OSError as error:
            raise MmtoolError(f"Cannot write {self._path}: {describe(error)}. The results are saved.") from error


def thumbnail(image: Image.Image, side: int) -> str:
    small, data = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.info = {}
    small.save(data, kind := "WEBP" if small.has_transparency_data else "JPEG", quality=75)
    return f'<img alt="" src="data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}">'

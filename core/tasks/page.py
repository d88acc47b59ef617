"""`--report`: a page with a card for each image, which a script sorts, filters and pages.

Thumbnails are no image files, since a report may lie in a source folder, where the next run would caption those.
"""

import base64
import io
import json
import os
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from urllib.parse import quote

from PIL import Image

from mmtool.core.errors import MmtoolError, WriteFailure, describe, require
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable

MAX_ITEMS = 100_000
MAX_ERRORS = 10_000
PAGE_CARDS = 1000
_MARK = b'<meta name="generator" content="mmtool">'

Measures = Mapping[str, float | None]

EMBEDDED_BYTES = 64 << 20
_BUNDLE = 50
_PREFIX = "mmtool-thumbnails-"


@dataclass
class _Card:
    head: str
    body: list[str] = field(default_factory=list)
    measures: dict[str, float] = field(default_factory=dict)
    failed: bool = False

    def html(self) -> str:
        kind, measures = "failed" if self.failed else "done", escape(json.dumps(self.measures))
        return f'<article class="{kind}" data-measures="{measures}">{self.head}{"".join(sorted(self.body))}</article>'


class Page:
    title: str
    verb: str
    """What was done to an item, such as "captioned"."""
    side: int
    """A thumbnail's longest side, in pixels."""
    worst: Mapping[str, Callable[[float, float], float]]
    """The columns to sort by, each with the `min` or `max` that picks a card's worst row."""

    def __init__(self, path: AnyPath, overwrite: bool) -> None:
        self._path = Path(path).expanduser()
        require(self._path.suffix.lower() in (".html", ".htm"), f"--report must end in .html, unlike {path}.")
        if fs.exists(self._path) and not overwrite:
            ours = fs.is_file(self._path) and _MARK in fs.read_bytes(self._path, 400)
            require(ours, f"mmtool did not write {path}. Choose another --report, or replace it with --overwrite.")
        nearest = fs.nearest_existing(self._path.absolute().parent)
        require(fs.is_folder(nearest) and fs.is_writable(nearest), f"Cannot write the report in {nearest}.")
        self.model = ""
        self._cards: dict[tuple[int, str, str, float], _Card] = {}
        self._shown = {False: 0, True: 0}
        """How many items are shown, keyed by whether they failed."""
        self._thumbnails = Thumbnails(self._path, self.side)
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return self._shown[False] >= MAX_ITEMS

    def add_card(
        self,
        path: str,
        picture: Callable[[], Image.Image | None],
        body: str,
        measures: list[Measures],
        *,
        failed: bool,
        content: str = "",
        start: float = 0,
        rank: int = 0,
    ) -> None:
        """`body` is HTML. Items with one path and `content` share a card, unless they `start` at different times.

        Cards are in the order of their `rank`, and then of their path.
        """
        with self._lock:
            if self._shown[failed] >= (MAX_ERRORS if failed else MAX_ITEMS):
                return
            self._shown[failed] += 1
            if (card := self._cards.get(key := (rank, path, content, start))) is None:
                head = f"{self._thumbnails.element(picture())}<h2>{escape(path)}</h2>"
                card = self._cards[key] = _Card(head)
            card.body.append(body)
            card.failed |= failed
            for name, value in (pair for row in measures for pair in row.items()):
                if value is not None and abs(value) < 1e30:
                    card.measures[name] = self.worst[name](value, card.measures.get(name, value))

    def write(self, good: int, failed: int, opening: str = "") -> None:
        """`good` and `failed` count all the job's items, shown or not. `opening` is HTML that precedes the cards."""
        counts = [(self._shown[False], good, self.verb), (self._shown[True], failed, "failed")]
        facts = [
            f"{total:,} {verb}" + (f" (showing {shown:,})" if shown < total else "") for shown, total, verb in counts
        ]
        cards = [self._cards[key] for key in sorted(self._cards, key=lambda key: (not self._cards[key].failed, key))]
        sortable = [name for name in self.worst if any(name in card.measures for card in cards)]
        try:
            fs.make_folder(self._path.parent)
            self._thumbnails.finish()
            page = Template(asset("page.html")).substitute(
                style=asset("page.css"),
                title=self.title,
                opening=printable(opening),
                facts=escape(printable(f"{', '.join(facts)}. Model: {self.model}")),
                orders="".join(sort_option(name, self.worst[name] is min) for name in sortable),
                page_cards=PAGE_CARDS,
                first="\n".join(card.html() for card in cards[:PAGE_CARDS]),
                rest="\n".join(card.html() for card in cards[PAGE_CARDS:]),
            )
            write_atomically(self._path, page.encode())
            self._thumbnails.remove_others()
        except OSError as error:
            raise MmtoolError(f"Cannot write {self._path}: {describe(error)}. The results are saved.") from error


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def sort_option(name: str, is_rising: bool) -> str:
    sign, first = (1, "lowest") if is_rising else (-1, "highest")
    return f'<option value="{name}" data-sign="{sign}">{name}, {first} first</option>'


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


def thumbnail(image: Image.Image, side: int) -> tuple[bytes, str]:
    """A small copy with no metadata, and its media type."""
    small, data = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.info = {}
    small.save(data, kind := "WEBP" if small.has_transparency_data else "JPEG", quality=75)
    return data.getvalue(), f"image/{kind.lower()}"


def _data_url(image: Image.Image, side: int) -> str:
    data, media_type = thumbnail(image, side)
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"

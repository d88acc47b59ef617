"""One self-contained page of thumbnails and captions."""

import base64
import io
import threading
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from PIL import Image

from mmtool.core.errors import MmtoolError, describe, require
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.run.summary import Summary
from mmtool.core.sources.items import Item
from mmtool.core.storage import fs
from mmtool.core.storage.atomic import write_atomically
from mmtool.core.storage.fs import AnyPath
from mmtool.core.storage.names import printable
from mmtool.core.table.spec import Row

MAX_ITEMS = 1000
MAX_ERRORS = 1000
_SIDE = 240
_MARK = b'<meta name="generator" content="mmtool">'


class Report:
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
        self._captions: list[tuple[str, str]] = []
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return len(self._captions) >= MAX_ITEMS

    def add(self, item: Item, rows: list[Row]) -> None:
        failed = any(row.get("error") is not None for row in rows)
        cards = self._errors if failed else self._captions
        with self._lock:
            if len(cards) < (MAX_ERRORS if failed else MAX_ITEMS):
                cards.append((item.path, _card(item, rows, failed)))

    def write(self, summary: Summary) -> None:
        good = summary.processed + summary.reused + summary.already_done
        counts = [(len(self._captions), good, "captioned"), (len(self._errors), summary.failed, "failed")]
        facts = [
            f"{total:,} {verb}" + (f" (showing {shown:,})" if shown < total else "") for shown, total, verb in counts
        ]
        page = Template(files(__package__).joinpath("report.html").read_text()).substitute(
            facts=escape(printable(f"{', '.join(facts)}. Model: {self.model}")),
            cards="\n".join(card for cards in (self._errors, self._captions) for _, card in sorted(cards)),
        )
        try:
            fs.make_folder(self._path.parent)
            write_atomically(self._path, page.encode())
        except OSError as error:
            raise MmtoolError(f"Cannot write {self._path}: {describe(error)}. The captions are saved.") from error


def _card(item: Item, rows: list[Row], failed: bool) -> str:
    lines = [f"<h2>{escape(item.path)}</h2>"]
    for row in rows:
        if len(rows) > 1:
            lines.append(f"<h3>{escape(row['prompt'])}</h3>")
        cut = ' class="cut"' if row.get("finish") == "length" else ""
        lines.append(f'<p dir="auto"{cut}>{escape(row.get("error") or row["caption"])}</p>')
    return f'<article class="{"failed" if failed else "done"}">{_thumbnail(item)}{"".join(lines)}</article>'


def _thumbnail(item: Item) -> str:
    try:
        image = registry.as_images(decode(item, DecodeOptions(1, _SIDE)).inputs)[0]
    except Exception:  # the error row beside it says why
        return ""
    if not isinstance(image, Image.Image):
        return ""
    small, data = image.copy(), io.BytesIO()
    small.thumbnail((_SIDE, _SIDE))
    small.info = {}
    small.save(data, "JPEG", quality=75)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'

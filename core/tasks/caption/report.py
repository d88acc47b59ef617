"""The report's cards for `caption`: a thumbnail and its captions."""

from functools import partial
from html import escape

from PIL import Image

from mmtool.core.registry.decoding import decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import Item
from mmtool.core.table.spec import Row
from mmtool.core.tasks.page import Page, thumbnail

_SIDE = 240


class Report(Page):
    title, verb = "Captions", "captioned"

    def add(self, item: Item, rows: list[Row]) -> None:
        self.add_card(item.path, any(row.get("error") is not None for row in rows), partial(_card, item, rows))


def _card(item: Item, rows: list[Row]) -> str:
    lines = [_thumbnail(item), f"<h2>{escape(item.path)}</h2>"]
    for row in rows:
        if len(rows) > 1:
            lines.append(f"<h3>{escape(row['prompt'])}</h3>")
        cut = ' class="cut"' if row.get("finish") == "length" else ""
        lines.append(f'<p dir="auto"{cut}>{escape(row.get("error") or row["caption"])}</p>')
    return "".join(lines)


def _thumbnail(item: Item) -> str:
    try:
        image = registry.as_images(decode(item, DecodeOptions(1, _SIDE)).inputs)[0]
    except Exception:  # the error row beside it says why
        return ""
    return thumbnail(image, _SIDE) if isinstance(image, Image.Image) else ""

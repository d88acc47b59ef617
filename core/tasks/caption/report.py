"""The report's cards for `caption`: a thumbnail, with every prompt and answer for the image."""

import json
from collections.abc import Callable
from functools import partial
from html import escape
from types import MappingProxyType

from PIL import Image

from mmtool.core.registry.decoding import decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import Item
from mmtool.core.table.spec import Row
from mmtool.core.tasks.page import Measures, Page

_FINISH_CLASSES = {"length": ' class="cut"', "loop": ' class="loop"'}


class Report(Page):
    title, verb, side = "Captions", "captioned", 240
    worst = MappingProxyType({"probability": min, "coverage": min, "logprob": min, "repetition": max, "tokens": max})
    name_of: Callable[[str], str] = str
    """Maps a standard column name to its name in this table."""
    has_choices = False

    def add(self, item: Item, rows: list[Row]) -> None:
        names = [name for name in self.worst if self.has_choices or name not in ("probability", "coverage")]
        measures: list[Measures] = [{name: row.get(self.name_of(name)) for name in names} for row in rows]
        names_prompts = len(rows) > 1 or bool(item.variant)
        body = "".join(
            _answer(row, row_measures, names_prompts) + self._redo_note(row)
            for row, row_measures in zip(rows, measures, strict=True)
        )
        body = f"<h3>{item.clip.start:g} to {item.clip.end:g} s</h3>{body}" if item.clip else body
        failed, start = any(row.get("error") is not None for row in rows), item.clip.start if item.clip else 0
        picture, content = partial(self._picture, item), rows[0].get("sha256") or ""
        self.add_card(item.path, picture, body, measures, failed=failed, content=content, start=start)

    def _redo_note(self, row: Row) -> str:
        made_with = row.get(self.name_of("made_with"))
        return f"<small>Redone by {escape(json.loads(made_with)['model'])}</small>" if made_with else ""

    def _picture(self, item: Item) -> Image.Image | None:
        try:
            image = registry.as_images(decode(item, DecodeOptions(1, self.side)).inputs)[0]
        except Exception:  # the card's error row gives the reason
            return None
        return image if isinstance(image, Image.Image) else None


def _answer(row: Row, measures: Measures, names_prompt: bool) -> str:
    prompt = f"<h3>{escape(row['prompt'])}</h3>" if names_prompt else ""
    summary = ", ".join(f"{name} {round(value, 2) + 0:g}" for name, value in measures.items() if value is not None)
    text, marked = escape(row.get("error") or row["caption"]), _FINISH_CLASSES.get(row.get("finish") or "", "")
    return f'{prompt}<p dir="auto"{marked}>{text}</p>' + (f"<small>{summary}</small>" if summary else "")

"""Cards for captions and embeddings: a thumbnail, with every prompt and answer for the image."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from types import MappingProxyType

from PIL import Image

from mmtool.core.media.doctags import without_doctags
from mmtool.core.media.pieces import Page as DocumentPage
from mmtool.core.media.pieces import Piece
from mmtool.core.registry.decoding import decode
from mmtool.core.registry.modalities import DecodeOptions
from mmtool.core.registry.registry import registry
from mmtool.core.sources.items import Item
from mmtool.core.sources.stored import StoredItem, located
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.snapshot import Snapshot, kind_of, own_column
from mmtool.core.table.spec import Footer, Row
from mmtool.core.table.values import as_text
from mmtool.core.tasks.caption.columns import ExtraColumns, kept_columns, text_column
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.inputs import InputSettings
from mmtool.core.tasks.page import Measures, Page

WORST = MappingProxyType(
    {"probability": min, "coverage": min, "logprob": min, "repetition": max, "tokens": max, "score": min}
)
_OF_ANSWERS, _OF_CHOICES = ("logprob", "repetition", "tokens"), ("probability", "coverage")
_FINISH_CLASSES = {"length": "cut", "loop": "loop"}
_LONGEST_VALUE = 300


@dataclass(frozen=True)
class Cards:
    """What a card says of an item's rows, in the report and on the review page."""

    name_of: Callable[[str], str] = str
    """Maps a standard column name to its name in this table."""
    measures: Sequence[str] = ()
    kept: Sequence[str] = ()
    """A dataset's columns."""

    @classmethod
    def for_run(cls, columns: ExtraColumns, has_choices: bool) -> "Cards":
        return cls(columns.name_of, _OF_CHOICES * has_choices + _OF_ANSWERS, list(columns.kept_types))

    @classmethod
    def of(cls, table: Snapshot) -> "Cards":
        names = {name: own_column(table, name) or "" for name in (*WORST, "made_with")} | Curation.of(table).names
        measures = _OF_CHOICES * bool(table.footer.get("choices")) + _OF_ANSWERS
        measures += ("score",) * bool(table.footer.get("score"))
        kept = [name for name in kept_columns(table).values() if name != text_column(table)]
        return cls(names.__getitem__, [name for name in measures if names[name]], kept)

    def measures_of(self, row: Row) -> Measures:
        """They describe the model's words, so an edited row has none."""
        is_edited = row.get(self.name_of("model_caption")) is not None
        return {name: None if is_edited else row.get(self.name_of(name)) for name in self.measures}

    def body(self, rows: list[Row], piece: Piece | None, *, names_prompts: bool) -> str:
        where = f"<h3>{piece.label}</h3>" if piece else ""
        values = ((name, rows[0].get(name)) for name in self.kept)
        kept = (f"{name}: {as_text(value)[:_LONGEST_VALUE]}" for name, value in values if value is not None)
        return where + "".join(self._answer(row, names_prompts or len(rows) > 1) for row in rows) + notes(kept)

    def _answer(self, row: Row, names_prompt: bool) -> str:
        prompt = f"<h3>{escape(row['prompt'])}</h3>" if names_prompt and row["prompt"] else ""
        measures = (
            f"{name} {round(value, 2) + 0:g}" for name, value in self.measures_of(row).items() if value is not None
        )
        remarks, kind = [", ".join(measures)], _FINISH_CLASSES.get(row.get("finish") or "")
        if (original := row.get(self.name_of("model_caption"))) is not None:
            remarks, kind = [f"Edited. The model wrote: {without_doctags(original)}"], "edited"
        if made_with := row.get(self.name_of("made_with")):
            remarks.append(f"Redone by {json.loads(made_with)['model']}")
        marked = f' class="{kind}"' if kind else ""
        text = f'<p dir="auto"{marked}>{escape(row.get("error") or without_doctags(row["caption"] or ""))}</p>'
        return prompt + text + notes(remarks)


def notes(texts: Iterable[str]) -> str:
    return "".join(f"<small>{escape(text)}</small>" for text in texts if text)


class Report(Page):
    title, verb, side, worst = "Captions", "captioned", 240, WORST
    cards = Cards()

    @classmethod
    def of_table(cls, path: AnyPath, overwrite: bool, table: Snapshot) -> "Report":
        report = cls(path, overwrite)
        report.model, report.cards = table.footer["model"], Cards.of(table)
        if kind_of(table.footer) == "embeddings":
            report.title, report.verb = "Embeddings", "embedded"
        return report

    def add(self, item: Item, rows: list[Row]) -> None:
        body, measures = (
            self.cards.body(
                rows, item.piece, names_prompts=bool(item.variant) and not isinstance(item.piece, DocumentPage)
            ),
            list(map(self.cards.measures_of, rows)),
        )
        failed, start = any(row.get("error") is not None for row in rows), item.piece.position if item.piece else 0
        picture, content = partial(picture_of, item, self.side), rows[0].get("sha256") or ""
        self.add_card(item.path, picture, body, measures, failed=failed, content=content, start=start)


def picture_of(item: Item, side: int) -> Image.Image | None:
    """The image, or a video's frame. It may be reduced, but its shorter side not below `side`."""
    try:
        image = registry.as_images(decode(item, DecodeOptions(1, side)).inputs)[0]
    except Exception:  # the card's error row gives the reason
        return None
    return image if isinstance(image, Image.Image) else None


def stored_picture(stored: StoredItem, footer: Footer, side: int) -> Image.Image | None:
    """No URL is fetched, since a table's rows may name any."""
    if "://" in stored.place:
        return None
    _, item = next(located([stored], InputSettings(image_column=tuple(footer.get("image_column") or ())).selection()))
    return None if item.problem else picture_of(item, side)

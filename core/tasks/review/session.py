"""What the review page asks of a table: a page of cards, a picture, a change or an undo. Nothing here knows HTTP."""

import threading
from collections import OrderedDict, deque
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

from mmtool.core.errors import require
from mmtool.core.sources.stored import StoredItem, clip_of, located
from mmtool.core.storage.atomic import is_locked
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import Layout
from mmtool.core.table.places import Places
from mmtool.core.table.query import quoted
from mmtool.core.table.snapshot import Snapshot, kind_of, snapshot
from mmtool.core.table.spec import Row
from mmtool.core.table.writers import Writers
from mmtool.core.tasks import edit
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.report import WORST, Cards, picture_of
from mmtool.core.tasks.caption.selection import selected_captions
from mmtool.core.tasks.caption.sidecar_edits import take_sidecar_edits
from mmtool.core.tasks.inputs import InputSettings
from mmtool.core.tasks.page import thumbnail

PAGE_CARDS = 120
_REMEMBERED_CARDS, _UNDO_STEPS = 20 * PAGE_CARDS, 200
_STATES = {
    "kept": "NOT {gone} AND NOT {rejected}",
    "edited": "NOT {gone} AND {model_caption} IS NOT NULL",
    "failed": "NOT {gone} AND error IS NOT NULL",
    "rejected": "{rejected}",
    "gone": "{gone}",
    "all": "true",
}


@dataclass(frozen=True)
class Filter:
    words: str = ""
    """Each must be in the path, the caption or the error."""
    where: str = ""
    state: str = "kept"
    order: str = ""
    """A measure, whose worst rows come first."""
    page: int = 1


class Session:
    """It holds no rows and no lock, so a run may write the table at any time."""

    def __init__(self, name: AnyPath) -> None:
        with snapshot(name) as table:
            kind = kind_of(table.footer)
            require(kind == "captions", f"`review` is for a table of captions, and this one holds {kind}.")
            require(isinstance(table.output, Layout), "`review` needs a table on a disk. Download it, or use `edit`.")
            self.name, self.model, self.measures = name, table.footer["model"], _measures(table)
            self._selection = InputSettings(image_column=tuple(table.footer.get("image_column") or ())).selection()
        self._shown: OrderedDict[str, StoredItem] = OrderedDict()
        """The items of the latest cards. No other picture is served."""
        self._done: deque[edit.Edited] = deque(maxlen=_UNDO_STEPS)
        self._lock = threading.RLock()

    def take_sidecar_edits(self) -> None:
        with self._lock:
            take_sidecar_edits(self.name)

    def page(self, chosen: Filter) -> dict[str, Any]:
        require(chosen.order in ("", *self.measures), f"There is no measure {chosen.order!r}.")
        with self._lock, snapshot(self.name) as table:
            with selected_captions(table, chosen.where or None, with_hidden=True, edits={}) as rows:
                query, values = _matching(table, chosen)
                total = rows.all(f"SELECT count(*) AS items FROM ({query})", *values)[0]["items"]
                number = max(1, min(chosen.page, -(-total // PAGE_CARDS)))
                limits = f"LIMIT {PAGE_CARDS} OFFSET {(number - 1) * PAGE_CARDS}"
                ids = [
                    row["item_id"] for row in rows.all(f"{query} ORDER BY {_order(table, chosen)} {limits}", *values)
                ]
            facts = {"total": total, "page": number, "pages": max(1, -(-total // PAGE_CARDS))}
            return facts | {"cards": self._cards(table, ids), **self._abilities(table)}

    def change(self, action: edit.Action, items: list[str] | Filter, shown: list[str]) -> dict[str, Any]:
        """Change these items, or all that match a filter. Returns the new cards of those that are `shown`."""
        with self._lock:
            ids = self._ids(items) if isinstance(items, Filter) else items
            done = edit.apply(self.name, action, ids=set(ids), with_hidden=True)
            self._done.extend([done] if done.changed else [])
            return self._outcome(done, shown)

    def undo(self, shown: list[str]) -> dict[str, Any]:
        with self._lock:
            require(self._done, "There is nothing to undo.")
            ids = {key for key, _ in self._done[-1].new_values}
            done = edit.apply(self.name, edit.undoing(self._done[-1]), ids=ids, with_hidden=True)
            self._done.pop()
            return self._outcome(done, shown)

    def picture(self, key: str, side: int) -> tuple[bytes, str] | None:
        """No URL is fetched, since a table's rows may name any."""
        if (stored := self._shown.get(key)) is None or "://" in stored.place:
            return None
        _, item = next(located([stored], self._selection))
        image = None if item.problem else picture_of(item, side)
        return None if image is None else thumbnail(image, side)

    def _ids(self, chosen: Filter) -> list[str]:
        with (
            snapshot(self.name) as table,
            selected_captions(table, chosen.where or None, with_hidden=True, edits={}) as rows,
        ):
            query, values = _matching(table, chosen)
            return [row["item_id"] for row in rows.stream(query, *values)]

    def _outcome(self, done: edit.Edited, shown: list[str]) -> dict[str, Any]:
        changed = {key for key, _ in done.new_values}
        with snapshot(self.name) as table:
            cards = self._cards(table, [key for key in shown if key in changed])
            return {"changed": done.changed, "cards": cards, **self._abilities(table)}

    def _abilities(self, table: Snapshot) -> dict[str, bool]:
        assert isinstance(table.output, Layout)
        is_busy = any(map(is_locked, Writers(table.output, "").side_files("lock")))
        return {"readOnly": is_busy, "canUndo": bool(self._done)}

    def _cards(self, table: Snapshot, ids: list[str]) -> list[dict[str, Any]]:
        places, cards, curation = Places(table.folder), Cards.of(table), Curation.of(table)
        by_id = {key: list(rows) for key, rows in groupby(table.rows_of(ids), lambda row: row["item_id"])}
        is_one_prompt = len(table.footer["prompt"]) == 1
        described = []
        for key, rows in ((key, by_id[key]) for key in ids if key in by_id):
            first = rows[0]
            clip = clip_of(first, bool(table.footer.get("clip_seconds")))
            self._shown[key] = StoredItem(places.from_here(first["path"], first["item_stamp"]), rows, clip)
            self._shown.move_to_end(key)
            states = [state for state, column in curation.marks._asdict().items() if first.get(column)]
            states += ["failed"] if any(row["error"] is not None for row in rows) else []
            is_usual = is_one_prompt and first["prompt"] == table.footer["prompt"][0]
            body = f"<h2>{escape(first['path'])}</h2>{cards.body(rows, clip, names_prompts=not is_usual)}"
            described.append({"id": key, "states": states, "html": body, "answers": list(map(_answer, rows))})
        while len(self._shown) > _REMEMBERED_CARDS:
            self._shown.popitem(last=False)
        return described


def _answer(row: Row) -> Row:
    return {"prompt": row["prompt"], "caption": row["caption"]}


def _measures(table: Snapshot) -> list[str]:
    cards = Cards.of(table)
    return [name for name in cards.measures if cards.name_of(name)]


def _matching(table: Snapshot, chosen: Filter) -> tuple[str, list[str]]:
    """A query of the ids of the items that have a matching row, and its parameters."""
    require(chosen.state in _STATES, f"There is no state {chosen.state!r}.")
    columns = {name: quoted(column) for name, column in Curation.of(table).names.items()}
    words, text = chosen.words.lower().split(), "lower(concat_ws(' ', path, caption, error))"
    conditions = [_STATES[chosen.state].format(**columns), *(f"contains({text}, ?)" for _ in words)]
    return f"SELECT item_id FROM t WHERE {' AND '.join(conditions)} GROUP BY item_id", words


def _order(table: Snapshot, chosen: Filter) -> str:
    by_name = f"min(path), {'min(start), ' * bool(table.footer.get('clip_seconds'))}item_id"
    if not chosen.order:
        return by_name
    cards = Cards.of(table)
    measure = f"if({quoted(cards.name_of('model_caption'))} IS NULL, {quoted(cards.name_of(chosen.order))}, NULL)"
    return f"min({measure}), {by_name}" if WORST[chosen.order] is min else f"max({measure}) DESC, {by_name}"

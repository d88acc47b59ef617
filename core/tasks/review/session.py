"""What the review page asks of a table: a page of cards, a picture, a change or an undo. Nothing here knows HTTP."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

from mmtool.core.errors import require
from mmtool.core.sources.stored import StoredItem, piece_columns
from mmtool.core.storage.atomic import is_locked
from mmtool.core.storage.fs import AnyPath
from mmtool.core.table.layout import Layout, layout_of
from mmtool.core.table.places import Places
from mmtool.core.table.query import SelectedRows, quoted
from mmtool.core.table.snapshot import Snapshot, resumed_footer, snapshot
from mmtool.core.table.spec import Row
from mmtool.core.table.writers import Writers
from mmtool.core.tasks import edit
from mmtool.core.tasks.caption.curation import Curation
from mmtool.core.tasks.caption.report import WORST, Cards, notes, stored_picture
from mmtool.core.tasks.caption.selection import alias_of, check_kind, item_order, selected_rows
from mmtool.core.tasks.caption.sidecar_edits import take_sidecar_edits
from mmtool.core.tasks.page import thumbnail
from mmtool.core.tasks.review.ranking import SIMILARITY, Ranking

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
    search: str = ""
    like: str = ""
    """Words, or an item's id. The images that are most like it come first."""
    page: int = 1


class Session:
    """It holds no rows and no lock, so a run may write the table at any time."""

    def __init__(
        self, name: AnyPath, join: Sequence[AnyPath] = (), match: str | None = None, trust_remote_code: bool = False
    ) -> None:
        self.name, self._join, self._match = name, join, match
        with self._selected(Filter()) as (table, _):
            require(isinstance(table.output, Layout), "`review` needs a table on a disk. Download it, or use `edit`.")
            self.measures, self._footer = Cards.of(table).measures, table.footer
        footers = ((path, resumed_footer(layout_of(path), "embeddings")) for path in (name, *join))
        self.ranking = next((Ranking(path, footer, trust_remote_code) for path, footer in footers if footer), None)
        self._shown: OrderedDict[str, StoredItem] = OrderedDict()
        """The items of the latest cards. No other picture is served."""
        self._done: deque[edit.Edited] = deque(maxlen=_UNDO_STEPS)
        self._lock = threading.RLock()

    def take_sidecar_edits(self) -> None:
        with self._lock:
            take_sidecar_edits(self.name)

    def page(self, chosen: Filter) -> dict[str, Any]:
        require(chosen.order in ("", *self.measures), f"There is no measure {chosen.order!r}.")
        with self._lock, self._selected(chosen) as (table, rows):
            condition, values = _matching(table, chosen)
            source, order = "t", _order(table, chosen)
            if self.ranking and (chosen.search.strip() or chosen.like):
                examples = rows.all("FROM whole WHERE item_id = ?", chosen.like)
                source = f"t LEFT JOIN {self.ranking.add_to(table, rows, chosen.search, next(iter(examples), None))}"
                order = f"max({SIMILARITY}) DESC, {order}"
            total = rows.all(f"SELECT count(DISTINCT item_id) AS items FROM t WHERE {condition}", *values)[0]["items"]
            pages = max(1, -(-total // PAGE_CARDS))
            number = max(1, min(chosen.page, pages))
            limits = f"LIMIT {PAGE_CARDS} OFFSET {(number - 1) * PAGE_CARDS}"
            query = f"SELECT item_id FROM {source} WHERE {condition} GROUP BY item_id ORDER BY {order} {limits}"
            cards = self._cards(table, rows, [row["item_id"] for row in rows.all(query, *values)])
            return {"total": total, "page": number, "pages": pages, "cards": cards, **self._abilities(table)}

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
        image = stored_picture(stored, self._footer, side) if (stored := self._shown.get(key)) else None
        return None if image is None else thumbnail(image, side)

    @contextmanager
    def _selected(self, chosen: Filter) -> Iterator[tuple[Snapshot, SelectedRows]]:
        where, match = (chosen.where, self._match) if chosen.where else (None, None)
        with snapshot(self.name) as table:
            check_kind(table, "`review`")
            with selected_rows(table, where, join=self._join, match=match, with_hidden=True, edits={}) as rows:
                yield table, rows

    def _ids(self, chosen: Filter) -> list[str]:
        with self._selected(chosen) as (table, rows):
            condition, values = _matching(table, chosen)
            return [row["item_id"] for row in rows.stream(f"SELECT DISTINCT item_id FROM t WHERE {condition}", *values)]

    def _outcome(self, done: edit.Edited, shown: list[str]) -> dict[str, Any]:
        changed = {key for key, _ in done.new_values}
        with self._selected(Filter()) as (table, rows):
            cards = self._cards(table, rows, [key for key in shown if key in changed])
            return {"changed": done.changed, "cards": cards, **self._abilities(table)}

    def _abilities(self, table: Snapshot) -> dict[str, bool]:
        assert isinstance(table.output, Layout)
        is_busy = any(map(is_locked, Writers(table.output, "").side_files("lock")))
        return {"readOnly": is_busy, "canUndo": bool(self._done)}

    def _cards(self, table: Snapshot, selected: SelectedRows, ids: list[str]) -> list[dict[str, Any]]:
        places, cards, curation = Places(table.folder), Cards.of(table), Curation.of(table)
        joined = selected.all(
            "FROM joined WHERE item_id IN (SELECT unnest(?::VARCHAR[])) ORDER BY item_id, prompt", ids
        )
        by_id = {key: list(rows) for key, rows in groupby(joined, lambda row: row["item_id"])}
        described = []
        for key in filter(by_id.__contains__, ids):
            rows = list({row["prompt"]: row for row in by_id[key]}.values())
            first = rows[0]
            piece = piece_columns(table).piece(first)
            self._shown[key] = StoredItem(places.from_here(first["path"], first["item_stamp"]), rows, piece)
            self._shown.move_to_end(key)
            states = [state for state, column in curation.marks._asdict().items() if first.get(column)]
            states += ["failed"] if any(row["error"] is not None for row in rows) else []
            is_usual = table.footer.get("prompt") == [first["prompt"]]
            body = f"<h2>{escape(first['path'])}</h2>{cards.body(rows, piece, names_prompts=not is_usual)}"
            body += notes(sorted({_label(row[alias]) for row in by_id[key] for alias in map(alias_of, self._join)}))
            described.append({"id": key, "states": states, "html": body, "answers": list(map(_answer, rows))})
        while len(self._shown) > _REMEMBERED_CARDS:
            self._shown.popitem(last=False)
        return described


def _label(joined: Row | None) -> str:
    """A joined table's answer, after its question."""
    if not joined or not joined["caption"]:
        return ""
    return " ".join(dict.fromkeys([joined["prompt"], joined["caption"]]))


def _answer(row: Row) -> Row:
    return {"prompt": row["prompt"], "caption": row["caption"]}


def _matching(table: Snapshot, chosen: Filter) -> tuple[str, list[str]]:
    """A condition on the rows of `t`, and its parameters."""
    require(chosen.state in _STATES, f"There is no state {chosen.state!r}.")
    columns = {name: quoted(column) for name, column in Curation.of(table).names.items()}
    words, text = chosen.words.lower().split(), "lower(concat_ws(' ', path, caption, error))"
    conditions = [_STATES[chosen.state].format(**columns), *(f"contains({text}, ?)" for _ in words)]
    return " AND ".join(conditions), words


def _order(table: Snapshot, chosen: Filter) -> str:
    by_name = f"min(({item_order(table)})), item_id"
    if not chosen.order:
        return by_name
    cards = Cards.of(table)
    measure = f"if({quoted(cards.name_of('model_caption'))} IS NULL, {quoted(cards.name_of(chosen.order))}, NULL)"
    return f"min({measure}), {by_name}" if WORST[chosen.order] is min else f"max({measure}) DESC, {by_name}"
